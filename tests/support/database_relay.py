"""A TCP relay in front of PostgreSQL that goes silent, as a network does when a host vanishes."""

import socket
import threading
from contextlib import suppress

import sqlalchemy as sql

from deployments.store.deadlines import Deadlines
from tests.support.postgres import at_port

SHORT = Deadlines(connect_s=2, lock_s=0.05, idle_s=1, statement_s=1.2, silence_s=1.5, call_s=2.5, doubt_s=1)


class Relay:
    """While it is silent it passes on nothing, not even a close. When it heals, all that waited arrives late."""

    def __init__(self, url):
        self._target = ("127.0.0.1", sql.make_url(url).port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = at_port(url, self._listener.getsockname()[1])
        self._is_open = threading.Event()
        self._is_open.set()
        self._fault = None
        self._marker = None
        self.has_struck = threading.Event()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.heal()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def go_silent(self):
        self._is_open.clear()

    def heal(self):
        self._is_open.set()

    def strike(self, fault, marker):
        """Fail the next transaction that sends these bytes, in one of these ways.

        - "idle": go silent once that statement has run.
        - "mid-statement": go silent after the first message of the statement that follows it.
        - "commit": go silent just before its commit.
        - "answer": go silent just after its commit.
        - "reset": close its connection just after its commit, and serve all others.
        """
        self.has_struck.clear()
        self._fault = fault
        self._marker = marker

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError), socket.create_connection(self._target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answering = threading.Thread(target=self._pass_answers, args=[server, client], daemon=True)
            answering.start()
            with suppress(OSError):
                self._pass_statements(client, server)
            self._is_open.wait()
            server.shutdown(socket.SHUT_WR)
            answering.join()

    def _pass_answers(self, server, client):
        with suppress(OSError):
            while data := server.recv(1 << 16):
                self._is_open.wait()
                client.sendall(data)
        self._is_open.wait()
        with suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)

    def _pass_statements(self, client, server):
        fault = None
        while data := client.recv(1 << 16):
            self._is_open.wait()
            has_marker = self._marker is not None and self._marker in data
            if has_marker:
                self._marker = None
                fault = self._fault
            passed = _bytes_before(fault, data, has_marker)
            if passed is None:
                server.sendall(data)
                continue

            if fault == "reset":
                client.shutdown(socket.SHUT_RDWR)
            else:
                self.go_silent()
            fault = None
            server.sendall(data[:passed])
            self.has_struck.set()
            self._is_open.wait()
            server.sendall(data[passed:])


def _bytes_before(fault, data, has_marker):
    """Return how much of this data gets through before the fault, or None if it is not yet time."""
    if fault == "idle":
        return len(data)
    if fault == "mid-statement" and not has_marker:
        return 1 + int.from_bytes(data[1:5])
    if fault in ("commit", "answer", "reset") and b"COMMIT" in data:
        return 0 if fault == "commit" else len(data)
    return None
