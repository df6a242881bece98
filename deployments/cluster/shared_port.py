"""The gateway's port, when no proxy has it.

A proxy costs a second socket write for every token. So on one machine, `raygate serve` opens the port and lends it to
the ingress. The port outlives any ingress, and connections wait in it while one is replaced. If Serve comes to need its
proxy after all, HAProxy opens the same port, and this one is closed.
"""

import asyncio
import os
import socket
import struct
import time
from array import array
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

SOCKET_VARIABLE, APP_VARIABLE = "RAYGATE_PORT_SOCKET", "RAYGATE_PORT_APP"
BACKLOG = 8192
_BORROW, _GIVE_UP = b"b", b"g"
_LAST_CONNECTIONS_S = 1  # for the ingress to accept them, since closing the port would reset them
_SO_ATTACH_REUSEPORT_CBPF, _BPF_RETURN = 51, 6


def _send_connections_to(port: socket.socket, place: int) -> None:
    """Of the sockets that listen on its address, by their order. Linux would otherwise spread connections over all."""
    program = array("B", struct.pack("HBBI", _BPF_RETURN, 0, 0, place))
    with suppress(OSError):  # some sandboxes lack the option
        port.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, struct.pack("HP", 1, program.buffer_info()[0]))


class Lender:
    def __init__(self, host: str, port: int, path: str) -> None:
        """`path` is for a Unix socket, in a private folder."""
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        self._port = socket.socket(family)
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        _send_connections_to(self._port, 0)  # HAProxy listens before it has any route
        self._port.bind(address)  # it refuses connections until the first ingress listens
        self._requests = socket.create_server(path, family=socket.AF_UNIX)

    def run(self) -> None:
        """It blocks until the port is given up."""
        borrowers = []
        with self._port, self._requests:
            while True:
                borrowers.append(borrower := self._requests.accept()[0])
                with suppress(ConnectionError):
                    if borrower.recv(1) == _GIVE_UP:
                        break
                    socket.send_fds(borrower, [_BORROW], [self._port.fileno()])
            _send_connections_to(self._port, 1)
            time.sleep(_LAST_CONNECTIONS_S)
        for each in borrowers:
            each.close()


@asynccontextmanager
async def borrowed() -> AsyncIterator[tuple[socket.socket, asyncio.StreamReader] | None]:
    """The port, and a stream that ends when the port must be closed. None if there is none to borrow."""
    with socket.socket(socket.AF_UNIX) as lender:
        descriptors: list[int] = []
        with suppress(KeyError, OSError):
            lender.connect(os.environ[SOCKET_VARIABLE])
            lender.sendall(_BORROW)
            descriptors = (await asyncio.to_thread(socket.recv_fds, lender, 1, 1))[1]
        if not descriptors:
            yield None
            return
        with socket.socket(fileno=descriptors[0]) as port:
            port.set_inheritable(False)
            reader, writer = await asyncio.open_unix_connection(sock=lender)
            try:
                yield port, reader
            finally:
                writer.close()


def give_up() -> None:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as lender:
        lender.connect(os.environ[SOCKET_VARIABLE])
        lender.sendall(_GIVE_UP)
