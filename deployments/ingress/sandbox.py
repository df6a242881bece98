"""Runs native code on a client's input in a process of its own, since a thread can be neither stopped nor bounded.

A copy of the ingress is forked at start, with its libraries loaded. It forks again for each call.
"""

import gc
import os
import resource
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import psutil
from msgspec import msgpack
from ray._raylet import setproctitle  # type: ignore[attr-defined]

MEMORY_BYTES = 2 << 30
_CALLS_AT_ONCE = 4
_WALL_FACTOR = 20  # ends a call that hangs without using CPU


class OverLimit(Exception):
    pass


class Sandbox:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._turns = threading.Semaphore(_CALLS_AT_ONCE)
        self._sending = threading.Lock()
        self._control = self._fork()

    def run(self, cpu_s: float, *arguments: Any) -> Any:
        """It blocks."""
        ours, theirs = socket.socketpair()
        with self._turns, ours, ours.makefile("rb") as reader:
            with theirs:
                self._hand_over(theirs)
            with suppress(ConnectionError):
                ours.sendall(msgpack.encode([cpu_s, arguments]))
                ours.shutdown(socket.SHUT_WR)
                if result := reader.read():
                    return msgpack.decode(result)
        raise OverLimit

    def _hand_over(self, connection: socket.socket) -> None:
        with self._sending:
            try:
                socket.send_fds(self._control, [b"."], [connection.fileno()])
            except ConnectionError:  # something has killed it
                self._control = self._fork()
                socket.send_fds(self._control, [b"."], [connection.fileno()])

    def _fork(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        if os.fork() == 0:
            _then_exit(self._serve, theirs)
        theirs.close()
        return ours

    def _serve(self, control: socket.socket) -> None:
        """Until the ingress is gone."""
        gc.disable()  # an inherited socket that is collected would close a number that is in use again
        signal.set_wakeup_fd(-1)
        for each in (signal.SIGTERM, signal.SIGSEGV, signal.SIGABRT, signal.SIGALRM, signal.SIGPROF):
            signal.signal(each, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a crash report may quote the input
        os.closerange(3, control.fileno())
        os.closerange(control.fileno() + 1, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        setproctitle("raygate::Sandbox")
        memory = psutil.Process().memory_info().vms + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as connection:
                if os.fork() == 0:
                    _then_exit(self._call, connection)

    def _call(self, connection: socket.socket) -> None:
        cpu_s, arguments = msgpack.decode(connection.makefile("rb").read())
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        signal.setitimer(signal.ITIMER_REAL, _WALL_FACTOR * cpu_s)
        connection.sendall(msgpack.encode(self._function(*arguments)))
        connection.shutdown(socket.SHUT_WR)  # exiting takes longer than most calls


def _then_exit(work: Callable[[socket.socket], None], connection: socket.socket) -> NoReturn:
    try:
        work(connection)
    finally:
        os._exit(0)
