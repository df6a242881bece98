"""Runs native code on a client's input in a process of its own, since a thread can be neither stopped nor bounded.

A helper loads its libraries once, and forks for each call. A Ray worker cannot: gRPC aborts in its child.
"""

import os
import resource
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
from msgspec import msgpack

MEMORY_BYTES = 2 << 30
_WALL_FACTOR = 20  # ends a call that hangs without using CPU
_FROZEN_S = 15
_BEGUN = b"."
_MAX_SETUP_BYTES = 200 << 10


class OverLimit(Exception):
    pass


class Sandbox:
    def __init__(self, module: str) -> None:
        """`module` is a program that calls `serve`. Calls wait until it has loaded."""
        self._command = [sys.executable, "-m", module]
        self._setup = b""
        self._sending = threading.Lock()
        self._start()

    def set_up(self, *arguments: Any) -> None:
        """The helper itself runs its `set_up` with these, so that later calls find the result loaded."""
        with self._sending, suppress(ConnectionError):  # a helper that has died gets them when it is started again
            self._setup = msgpack.encode(arguments)
            self._control.send(self._setup)

    def run(self, cpu_s: float, *arguments: Any) -> Any:
        """It blocks."""
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("rb") as reader:
            with theirs, self._sending:
                if self._helper.poll() is not None:
                    self._start()
                socket.send_fds(self._control, [_BEGUN], [theirs.fileno()])
            self._wait_for_helper(ours)
            ours.settimeout(_WALL_FACTOR * cpu_s + _FROZEN_S)  # a frozen fork would not hear its own timer
            if reader.read(1) != _BEGUN:
                raise RuntimeError("the process that checks grammars has died")
            with suppress(ConnectionError, TimeoutError):
                ours.sendall(msgpack.encode([cpu_s, arguments]))
                ours.shutdown(socket.SHUT_WR)
                if result := reader.read():
                    return msgpack.decode(result)
        raise OverLimit

    def _wait_for_helper(self, connection: socket.socket) -> None:
        """It may be loading for any length of time. One that uses no CPU is frozen, and is killed."""
        helper, used = self._helper, None
        with selectors.DefaultSelector() as selector, suppress(psutil.NoSuchProcess):
            selector.register(connection, selectors.EVENT_READ)
            while True:
                before, used = used, psutil.Process(helper.pid).cpu_times()[:2]
                if used == before:
                    helper.kill()
                    helper.wait()
                if selector.select(_FROZEN_S):
                    return

    def _start(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._helper = subprocess.Popen(self._command, stdin=theirs.fileno())
            if self._setup:
                self._control.send(self._setup)


def serve(function: Callable[..., Any], set_up: Callable[..., Any]) -> None:
    """The helper's side. It returns when its owner is gone."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control = socket.socket(fileno=sys.stdin.fileno())
    while True:
        message, descriptors, *_ = socket.recv_fds(control, _MAX_SETUP_BYTES, 1)
        if not message:
            return
        if not descriptors:
            set_up(*msgpack.decode(message))
            continue
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    _call(function, connection)
                finally:
                    os._exit(0)


def _call(function: Callable[..., Any], connection: socket.socket) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a crash report may quote the input
    memory = psutil.Process().memory_info().vms + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    connection.sendall(_BEGUN)
    cpu_s, arguments = msgpack.decode(connection.makefile("rb").read())
    signal.setitimer(signal.ITIMER_PROF, cpu_s)
    signal.setitimer(signal.ITIMER_REAL, _WALL_FACTOR * cpu_s)
    connection.sendall(msgpack.encode(function(*arguments)))
    connection.shutdown(socket.SHUT_WR)  # exiting takes longer than most calls
