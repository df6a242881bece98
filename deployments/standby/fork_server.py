"""This program imports what a replica needs, and then forks one of Ray's workers for each launcher that connects.

Its argument is its name, such as the id of its node. It ends when its standard input does.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import sys

from deployments.standby.launcher import FORKED, STREAMS, address_of, is_own_user

# With this status the program says that it cannot be of use here, so it is not started again.
UNFIT = 3


def command(name: str) -> list[str]:
    return [sys.executable, "-m", "deployments.standby.fork_server", name]


def main(name: str) -> None:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address_of(name))
        listener.listen()
        _import_ahead()
        launcher = _fork_for_launchers(listener)
    if launcher:
        _become_worker(launcher)


def _import_ahead() -> None:
    gc.disable()
    from deployments.standby.vllm_imports import import_ahead

    obstacle = import_ahead()
    if obstacle:
        print(f"Replicas on this node start with no standby, since {obstacle}.", file=sys.stderr)
        sys.exit(UNFIT)
    # The collector writes to every object that it visits, and each fork would get its own copy of those pages.
    gc.freeze()
    gc.enable()


def _fork_for_launchers(listener: socket.socket) -> socket.socket | None:
    """In each fork, return the connection of its launcher. In this process, return None when it should end."""
    code = _changes_of_code()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps the workers
    while True:
        readable, _, _ = select.select([listener, sys.stdin], [], [])
        # After an upgrade, a fork would mix the old modules with new ones that it imports later.
        if sys.stdin in readable or _changes_of_code() != code:
            return None
        launcher, _ = listener.accept()
        if is_own_user(launcher) and os.fork() == 0:
            return launcher
        launcher.close()


def _changes_of_code() -> dict[str, int | None]:
    """Return when the file of each imported module was last changed, or None for one that is gone."""
    changes: dict[str, int | None] = {}
    for module in list(sys.modules.values()):
        # Some modules make any attribute on demand.
        file = object.__getattribute__(module, "__dict__").get("__file__") if hasattr(module, "__dict__") else None
        if isinstance(file, str):
            try:
                changes[file] = os.stat(file).st_mtime_ns
            except OSError:
                changes[file] = None
    return changes


def _become_worker(launcher: socket.socket) -> None:
    """Go on as the worker that Ray would have started in the launcher's place."""
    from deployments.engine.vllm_spare_process import SpareProcess

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)  # Ray ends a worker's whole group with it

    _, streams, _, _ = socket.recv_fds(launcher, 1, len(STREAMS))
    with launcher.makefile("rb") as received:
        request = json.loads(received.readline())
    for theirs, own in zip(streams, STREAMS, strict=True):
        os.dup2(theirs, own)
        os.close(theirs)
    os.chdir(request["folder"])

    # This fails if the launcher has given up, and has become the worker itself.
    launcher.sendall(FORKED)
    # Once Ray runs threads here, no further fork is safe.
    SpareProcess.fork_ahead()

    os.environ.update(request["environment"])
    sys.argv = request["arguments"]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1])
