"""The engine's processes, which hold the GPUs and must not outlive their replica."""

import os
from contextlib import suppress
from typing import NoReturn

import psutil


class EngineProcesses:
    def __init__(self) -> None:
        """They are noted now, since workers whose engine has died are nobody's children."""
        self._processes = []
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                # That one frees their shared memory, and then ends by itself.
                if "resource_tracker" not in " ".join(child.cmdline()):
                    self._processes.append(child)

    def kill_and_exit(self) -> NoReturn:
        for process in self._processes:
            with suppress(psutil.Error):
                process.kill()
        os._exit(1)
