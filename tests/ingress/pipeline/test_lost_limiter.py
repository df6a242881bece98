"""A key's limits while the rate limiter does not answer."""

import asyncio
import contextlib

import pytest

from deployments.limits import shared
from tests.support.keys import bearer, key
from tests.support.mock_upstream import HANG
from tests.support.replies import user
from tests.support.server import eventually
from tests.support.upstream_replies import chunk, sse


class Gated:
    """This passes an actor's calls on, in order, while its gate is open."""

    def __init__(self, target):
        self._target = target
        self.gate = asyncio.Event()

    def __getattr__(self, name):
        async def call(*arguments):
            await self.gate.wait()
            return getattr(self._target, name)(*arguments)

        return call


@pytest.fixture
def limits(server, monkeypatch):
    monkeypatch.setattr(shared, "_ANSWER_S", 0.2)
    server.configure(keys=[key("narrow", concurrent_requests=3)])
    limits = server.service.accounting.limits
    eventually(lambda: limits._shared._node is not None)
    return limits


def test_an_ingress_counts_by_itself_and_then_tells_the_limiter(server, http, mock, limits):
    mock.answer("cloud", sse(chunk({"content": "a"})), HANG)
    request = {"model": "cloud", "messages": user("Hi"), "stream": True}
    handle = limits._shared._actor
    limiter = handle.target

    with contextlib.ExitStack() as streams:

        def status():
            stream = http.stream("POST", "/v1/chat/completions", json=request, headers=bearer("narrow"))
            return streams.enter_context(stream).status_code

        assert status() == 200
        handle.target = Gated(limiter)
        assert [status() for _ in range(3)] == [200, 200, 429]
        assert "has not answered" in limits.problem

        server._loop.call_soon_threadsafe(handle.target.gate.set)
        eventually(lambda: limits.problem is None and limiter.open_requests() == 3)
        assert limits._shared._actor is handle
        assert status() == 429
    eventually(lambda: limiter.open_requests() == 0)
