"""An upstream that does as each test tells it, well or badly. The first step of a path says which upstream it is."""

import asyncio
import contextlib
import json
import threading
from collections import defaultdict
from dataclasses import dataclass, field

from aiohttp import web

from tests.support.server import free_port

HANG = 3600
RESET = object()


@dataclass
class Received:
    path: str
    headers: dict
    body: bytes
    peer: tuple
    is_open: bool = True

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class _Script:
    steps: tuple = ()
    status: int = 500
    headers: dict = field(default_factory=dict)


class MockUpstream:
    def __init__(self):
        self._port = free_port()
        self._scripts = defaultdict(_Script)
        self.received = defaultdict(list)
        self.models = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def url(self, name):
        return f"http://127.0.0.1:{self._port}/{name}/base"

    def answer(self, name, *steps, status=200, headers=None):
        """A step is bytes to send, a body to send as JSON, seconds to wait, or RESET."""
        self._scripts[name] = _Script(steps, status, headers or {})

    def answer_with(self, name, choose):
        """`choose` takes what was received, and returns the steps and the status."""
        self._scripts[name] = choose

    def forget(self):
        self._scripts.clear()
        self.received.clear()

    async def _start(self):
        app = web.Application(client_max_size=64 << 20)
        app.router.add_post("/{name}/base/{path:.*}", self._serve)
        app.router.add_get("/{name}/base/v1/models", self._list_models)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port, backlog=4096).start()

    async def _list_models(self, _):
        return web.json_response({"object": "list", "data": [{"id": id, "object": "model"} for id in self.models]})

    async def _serve(self, request):
        name = request.match_info["name"]
        headers = {key.lower(): value for key, value in request.headers.items()}
        path, peer = request.path_qs.removeprefix(f"/{name}/base"), request.transport.get_extra_info("peername")
        self.received[name].append(received := Received(path, headers, await request.read(), peer))
        script = self._scripts[name]
        script = _Script(*script(received)) if callable(script) else script
        response = web.StreamResponse(status=script.status, headers=script.headers)
        try:
            with contextlib.suppress(ConnectionError):
                await _play(script.steps, request, response)
        finally:
            received.is_open = False
        return response


async def _play(steps, request, response):
    for step in steps:
        if step is RESET:
            request.transport.close()
        elif isinstance(step, int | float):
            await asyncio.sleep(step)
        else:
            await response.prepare(request)
            await response.write(step if isinstance(step, bytes) else json.dumps(step).encode())
