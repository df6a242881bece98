"""A sandbox runs native code on a client's input in another process, since a thread cannot be stopped or bounded.

A helper process loads its libraries once, and forks for each call. A Ray worker cannot do that itself, because gRPC
aborts in its child.
"""

import os
import resource
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import psutil
from msgspec import msgpack

MEMORY_BYTES = 2 << 30
_WALL_FACTOR = 20  # a call may last this many times its CPU limit, which ends one that hangs without using CPU
_FROZEN_S = 15
_MOST_FILES = 2
_BEGUN = b"."
_SETUP = b"s"


class OverLimit(Exception):
    """A call has used too much time or memory, or has crashed."""


class Sandbox:
    """This is the owner's side. `module` is a program that calls `serve`, and calls wait until it has loaded."""

    def __init__(self, module: str) -> None:
        self._command = [sys.executable, "-m", module]
        self._setup = b""
        self._is_closed = False
        self._sending = threading.Lock()
        self._start()

    def set_up(self, *arguments: Any) -> None:
        """Have the helper itself run its `set_up` with these arguments, so that later calls find the result loaded."""
        # A helper that has died gets them when it is started again.
        with self._sending, suppress(ConnectionError):
            self._setup = msgpack.encode(arguments)
            self._send_setup()

    def close(self) -> None:
        with self._sending:
            self._is_closed = True
            self._helper.kill()
            self._helper.wait()

    def run(self, cpu_s: float, *arguments: Any, files: Sequence[int] = ()) -> Any:
        """Call the helper's function in a fork, and block until it returns. Raise OverLimit if it does not.

        After the arguments, the function gets a path for each of the open `files`.
        """
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("rb") as reader:
            with theirs:
                self._ask_for_fork(theirs, files)
            self._wait_for_helper(ours)

            ours.settimeout(_WALL_FACTOR * cpu_s + _FROZEN_S)  # a frozen fork would not hear its own timer
            if reader.read(1) != _BEGUN:
                raise RuntimeError("a sandbox's helper has died")

            with suppress(ConnectionError, TimeoutError):
                ours.sendall(msgpack.encode([cpu_s, arguments]))
                ours.shutdown(socket.SHUT_WR)
                result = reader.read()
                if result:
                    return msgpack.decode(result)
        raise OverLimit

    def _ask_for_fork(self, connection: socket.socket, files: Sequence[int]) -> None:
        """Send the helper the socket on which its next fork is to take one call."""
        with self._sending:
            if self._is_closed:
                raise RuntimeError("the sandbox is closed")
            has_died = self._helper.poll() is not None
            if has_died:
                self._start()
            socket.send_fds(self._control, [_BEGUN], [connection.fileno(), *files])

    def _wait_for_helper(self, connection: socket.socket) -> None:
        """Wait until the fork answers or the helper is gone.

        The helper may be loading for any length of time. One that uses no CPU is frozen, and is killed.
        """
        helper = self._helper
        cpu_before = None
        with selectors.DefaultSelector() as selector, suppress(psutil.NoSuchProcess):
            selector.register(connection, selectors.EVENT_READ)
            while True:
                times = psutil.Process(helper.pid).cpu_times()
                cpu_now = (times.user, times.system)
                if cpu_now == cpu_before:
                    helper.kill()
                    helper.wait()
                cpu_before = cpu_now
                if selector.select(_FROZEN_S):
                    return

    def _start(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._helper = subprocess.Popen(self._command, stdin=theirs.fileno())
            if self._setup:
                self._send_setup()

    def _send_setup(self) -> None:
        """Send the setup as a file, since it may be larger than a message."""
        with open(os.memfd_create("setup"), "wb") as file:
            file.write(self._setup)
            file.flush()
            socket.send_fds(self._control, [_SETUP], [file.fileno()])


def serve(function: Callable[..., Any], set_up: Callable[..., Any] = lambda: None) -> None:
    """Run the helper's side until its owner is gone. Each message is a setup or a call."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system then reaps the forks
    control = socket.socket(fileno=sys.stdin.fileno())
    while True:
        message, descriptors, *_ = socket.recv_fds(control, 1, 1 + _MOST_FILES)
        if not message:
            return
        if message == _SETUP:
            set_up(*_setup_in(descriptors[0]))
            continue
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    _call(function, connection, descriptors[1:])
                finally:
                    os._exit(0)
        for descriptor in descriptors[1:]:
            os.close(descriptor)


def _setup_in(descriptor: int) -> list[Any]:
    with open(descriptor, "rb") as file:
        file.seek(0)
        return msgpack.decode(file.read(), type=list[Any])


def _call(function: Callable[..., Any], connection: socket.socket, files: list[int]) -> None:
    """Take one call in a fork. Passing a limit ends the fork, and the owner then reads no result."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a crash report may quote the input
    memory = psutil.Process().memory_info().vms + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    connection.sendall(_BEGUN)

    cpu_s, arguments = msgpack.decode(connection.makefile("rb").read())
    signal.setitimer(signal.ITIMER_PROF, cpu_s)
    signal.setitimer(signal.ITIMER_REAL, _WALL_FACTOR * cpu_s)
    result = function(*arguments, *(f"/proc/self/fd/{file}" for file in files))

    connection.sendall(msgpack.encode(result))
    connection.shutdown(socket.SHUT_WR)  # the owner need not wait for the exit, which takes longer than most calls
