"""Ray runs this script in place of a replica's Python. It has the node's standby fork the worker, if there is one.

Its arguments are the worker's script and that script's arguments. It must start at once, so it imports nothing of
raygate's.
"""

import json
import os
import socket
import struct
import sys
from contextlib import suppress

FORKED = b"+"
STREAMS = (0, 1, 2)
_NODE_FLAG = "--node-id="
_CREDENTIALS = struct.Struct("iII")  # a process's id, user and group
# A standby that has just started answers when it has done its imports, which the worker would otherwise do itself.
# Ray gives a worker a minute to appear.
_ANSWER_S = 40


def command() -> list[str]:
    return [sys.executable, "-I", "-S", __file__]


def address_on(node: str) -> str:
    return f"\0raygate-standby-{node}"


def is_own_user(connection: socket.socket) -> bool:
    """Say whether this user is at the other end. Any user can reach an address that is not a file, or take it."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return bool(user == os.getuid())


def _run_in_fork(arguments: list[str]) -> bool:
    """Return True when the forked worker has ended, or False if none has begun."""
    node = next(word.removeprefix(_NODE_FLAG) for word in arguments if word.startswith(_NODE_FLAG))
    request = {"arguments": arguments, "environment": dict(os.environ), "folder": os.getcwd()}
    with socket.socket(socket.AF_UNIX) as standby:
        try:
            standby.settimeout(_ANSWER_S)
            standby.connect(address_on(node))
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


if __name__ == "__main__" and not _run_in_fork(sys.argv[1:]):
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
