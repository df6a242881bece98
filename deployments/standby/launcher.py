"""Ray runs this script in place of a replica's Python. It has the node's standby fork the worker, if there is one.

Its arguments are the worker's script and that script's arguments. It must start at once, so it imports nothing of
raygate's.
"""

import json
import os
import shlex
import socket
import struct
import sys
from contextlib import suppress

FORKED = b"+"
STREAMS = (0, 1, 2)
# This variable names a standby that `raygate serve` runs for its first replicas alone.
HEAD_START = "RAYGATE_HEAD_START"
_NODE_FLAG = "--node-id="
_CREDENTIALS = struct.Struct("iII")  # a process's id, user and group
# A standby that has just started answers when it has done its imports, which the worker would otherwise do itself.
# Ray gives a worker a minute to appear.
_ANSWER_S = 40


def command() -> str:
    return shlex.join([sys.executable, "-I", "-S", __file__])


def address_of(standby: str) -> str:
    return f"\0raygate-standby-{standby}"


def is_own_user(connection: socket.socket) -> bool:
    """Say whether this user is at the other end. Any user can reach an address that is not a file, or take it."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return bool(user == os.getuid())


def _run_in_fork(name: str, arguments: list[str]) -> bool:
    """Return True when the forked worker has ended, or False if none has begun."""
    request = {"arguments": arguments, "environment": dict(os.environ), "folder": os.getcwd()}
    with socket.socket(socket.AF_UNIX) as standby:
        try:
            standby.settimeout(_ANSWER_S)
            standby.connect(address_of(name))
            if not is_own_user(standby):
                return False
            socket.send_fds(standby, [b" "], STREAMS)
            standby.sendall(json.dumps(request).encode() + b"\n")
            if standby.recv(1) != FORKED:
                return False
        except OSError:
            return False

        # Ray takes the end of the process that it has started for the end of the worker.
        standby.settimeout(None)
        with suppress(OSError):
            standby.recv(1)
        return True


def main(arguments: list[str]) -> None:
    node = next(word.removeprefix(_NODE_FLAG) for word in arguments if word.startswith(_NODE_FLAG))
    for name in (os.environ.get(HEAD_START), node):
        if name and _run_in_fork(name, arguments):
            return
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
