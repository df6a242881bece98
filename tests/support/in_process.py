"""The ingress, the stream adapter and scripted replicas in one event loop, behind a real port. No Ray runs.

Only Ray's part is replaced: a call to a handle is a call to the object.
"""

import asyncio
import inspect
import json
import threading
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock, Mock, patch

import uvicorn

from deployments.cluster.placement import Nodes, place
from deployments.cluster.replica_status import Replicas
from deployments.cluster.survey import Survey
from deployments.engine import replica
from deployments.ingress.http.connection import Connection
from deployments.ingress.runtime import Runtime
from deployments.ingress.service import Service
from gateway.config.models import read_chat_template, read_models
from tests.support.scripted import ScriptedReplica
from tests.support.server import eventually, free_port

_NODES = Nodes([{"CPU": 8}])


class LocalHandle:
    """`handle.method.remote(...)` calls the target's method, unless `failures` has an exception for it."""

    def __init__(self, target):
        self.target = target
        self.failures = []
        self._loop = asyncio.get_event_loop()

    def options(self, **_):
        return self

    def __getattr__(self, name):
        return SimpleNamespace(remote=lambda *args: self._loop.create_task(self._call(name, args)))

    async def _call(self, name, args):
        if self.failures and name != "describe":
            raise self.failures.pop(0)
        result = getattr(self.target, name)(*args)
        return await result if inspect.isawaitable(result) else result


class _LocalActors:
    def __init__(self):
        self._loop = asyncio.get_running_loop()

    def start_on_this_node(self, actor_class, *arguments):
        return LocalHandle(actor_class(*arguments))

    def find_or_start(self, actor_class, name):
        asyncio.set_event_loop(self._loop)  # this runs in a thread
        return LocalHandle(actor_class())

    def kill(self, actor):
        pass  # an adapter ends when its socket does

    def node_id(self):
        return ""

    def node_address(self):
        return "127.0.0.1"


class _OneReplicaEach:
    http_host = "127.0.0.1"

    def __init__(self):
        self.last = defaultdict(lambda: Replicas(ready=1, wanted=True, nodes=1, is_changing=False))

    def forget(self, model):
        pass

    def unreachable(self):
        return set()

    async def read(self, timeout_s=None):
        return self.last

    def recent(self):
        return self.last


class InProcessGateway:
    def __init__(self, models, user_config, folder):
        self._log = folder / "requests_only.jsonl"
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._models = read_models({"models": models})
        self.user_config = {
            "store": {"url": f"sqlite:///{folder}/responses.db"},
            "request_log": {"folder": str(folder / "kept")},
        } | user_config
        self.apps = {}  # the handles of other Serve applications
        self._loop = asyncio.new_event_loop()

    def __enter__(self):
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.run(self._start())
        eventually(lambda: self._server.started)
        return self

    def __exit__(self, *_):
        self.run(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(300)

    def freeze(self):
        """Nothing of it runs until the result is set."""
        self._loop.call_soon_threadsafe((thaw := threading.Event()).wait, 60)
        return thaw

    def configure(self, **changes):
        self.run(self.service.configure(self.user_config | changes))
        assert self.service.catalog.config_error is None

    def start_replica(self, model):
        """It takes the calls of that model from now on, as the successor of any replica before it."""

        async def start():
            (spec,) = read_models({"models": [model]})
            made = await _scripted_replica(place([spec], [read_chat_template(spec)], _NODES)[0])
            self.handles.setdefault(spec.name, LocalHandle(made)).target = made

        self.run(start())

    def logged(self, request_id):
        """The request's line in the log, once it has been accounted for."""

        def found():
            # A read can see the first part of a line that is being written.
            lines = self._log.read_text().split("\n")[:-1] if self._log.exists() else []
            return [entry for entry in map(json.loads, lines) if entry["id"] == request_id]

        (entry,) = eventually(found)
        return entry

    async def _start(self):
        templates = [read_chat_template(model) for model in self._models]
        plans = place(self._models, templates, _NODES)
        self.handles = {plan.model.name: LocalHandle(await _scripted_replica(plan)) for plan in plans}
        self.replicas = _OneReplicaEach()
        runtime = Runtime(
            app_name="raygate",
            replica_id="only",
            replicas=self.replicas,
            surveyor=Mock(survey=AsyncMock(return_value=Survey())),
            actors=_LocalActors(),
            nodes=lambda: _NODES,
            handle_of=self.handles.__getitem__,
            app_handle=self.apps.__getitem__,
            ask_ingresses=None,
            read_exporters=None,
            log_folder=self._log.parent,
            fast_path=False,
        )
        self.service = Service(runtime)
        await self.service.start(plans, list(self.handles.values()))
        await self.service.configure(self.user_config)
        if store := self.service.store.get():  # a migration makes loggers in a thread, while pytest goes through them
            await store.get(())
        app = _cancelled_on_disconnect(self.service.http_app)
        self._server = uvicorn.Server(
            uvicorn.Config(app, port=self.port, http=Connection, lifespan="off", log_config=None)
        )
        self._serving = asyncio.create_task(self._server.serve())

    async def _stop(self):
        self._server.should_exit = True
        await self._serving
        await self.service.stop()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)


async def _scripted_replica(plan):
    class Replica(ScriptedReplica):
        def __del__(self):
            pass  # the real one is a coroutine, which only Serve awaits

    made = object.__new__(Replica)
    with patch.multiple(
        replica, prepare_process=Mock(), own_cards=list, ReplicaNotes=Mock(), reporting_progress=MagicMock()
    ):
        await made.__init__(plan)
    return made


def _cancelled_on_disconnect(app):
    """As Serve does, and uvicorn does not."""

    async def wrapped(scope, receive, send):
        if scope["type"] == "websocket":
            await app(scope, receive, send)
            return
        messages, is_answered = asyncio.Queue(), False

        async def send_and_note(message):
            nonlocal is_answered
            is_answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        work = asyncio.create_task(app(scope, messages.get, send_and_note))
        while (message := await receive())["type"] != "http.disconnect":
            messages.put_nowait(message)
        if not is_answered:
            work.cancel()
        await asyncio.wait([work])

    return wrapped
