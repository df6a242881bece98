"""This script becomes a program that the kernel kills when its parent ends, however the parent ends.

Its arguments are the parent's process id and the program's command line. It imports nothing of raygate's.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def tied_to_this_thread(command: tuple[str, ...]) -> list[str]:
    """Return a command that runs the given one, and ends when the calling thread does."""
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), *command]


def _become(parent_id: int, command: list[str]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent_id:  # it ended before the kernel was told
        sys.exit(1)
    os.execvp(command[0], command)


if __name__ == "__main__":
    _become(int(sys.argv[1]), sys.argv[2:])
