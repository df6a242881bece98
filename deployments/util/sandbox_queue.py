"""A `SandboxQueue` lets the event loop call a sandbox, a few calls at a time."""

import asyncio
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any
from weakref import WeakValueDictionary

from deployments.util.sandbox import Sandbox

_AT_ONCE = 4
_AT_ONCE_FOR_A_KEY = 3  # so that one key's files cannot make every other's wait


class SandboxQueue:
    """The sandbox starts with the first call, since many gateways never get a file."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._sandbox: Sandbox | None = None
        self._starting = threading.Lock()
        self._threads = ThreadPoolExecutor(_AT_ONCE)
        self._places: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, key_id: str, cpu_s: float, *arguments: Any, files: Sequence[IO[bytes]] = ()) -> Any:
        """Return the result of the sandbox's function, or raise OverLimit."""
        places = self._places.setdefault(key_id, asyncio.Semaphore(_AT_ONCE_FOR_A_KEY))
        await places.acquire()
        copies = [os.dup(file.fileno()) for file in files]  # the request may end, and close its own
        call = asyncio.get_running_loop().run_in_executor(self._threads, self._run, cpu_s, arguments, copies)

        def end(call: asyncio.Future[Any]) -> None:
            places.release()  # only now, since a call whose client has left runs on
            for descriptor in copies:
                os.close(descriptor)
            if not call.cancelled():
                call.exception()  # or asyncio would log one that nobody has waited for

        call.add_done_callback(end)
        return await asyncio.shield(call)

    def _run(self, cpu_s: float, arguments: tuple[Any, ...], files: list[int]) -> Any:
        with self._starting:
            if self._sandbox is None:
                self._sandbox = Sandbox(self._module)
        return self._sandbox.run(cpu_s, *arguments, files=files)
