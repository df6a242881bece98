"""The `Service` wires the parts of the ingress together, and starts, configures, drains and stops them.

No part imports it. Each is given only the others that it needs.
"""

import asyncio
from contextlib import suppress
from typing import Any

from deployments.captures.reader import CaptureReader
from deployments.engine.settings import EnginePlan
from deployments.explain.comparisons import Comparisons
from deployments.explain.requests import Requests
from deployments.grammar.checker import GrammarChecker
from deployments.ingress.batches.files import Files
from deployments.ingress.batches.lines import BatchTools
from deployments.ingress.batches.message_batches import MessageBatches
from deployments.ingress.batches.openai_batches import OpenAiBatches
from deployments.ingress.batches.turns import Turns
from deployments.ingress.catalog.catalog import Catalog
from deployments.ingress.catalog.key_admin import KeyAdmin
from deployments.ingress.catalog.listing import ModelListing
from deployments.ingress.http.admin_routes import admin_routes
from deployments.ingress.http.app import HttpApp
from deployments.ingress.http.batch_routes import BatchRoutes
from deployments.ingress.http.bodies import Bodies
from deployments.ingress.http.info_routes import info_routes
from deployments.ingress.http.key_routes import key_routes
from deployments.ingress.http.model_routes import model_routes
from deployments.ingress.http.request_routes import request_routes
from deployments.ingress.http.routes import router
from deployments.ingress.http.store_routes import conversation_routes, response_routes
from deployments.ingress.http.websocket import ResponsesSocket
from deployments.ingress.pipeline.accounting import Accounting
from deployments.ingress.pipeline.documents import Documents
from deployments.ingress.pipeline.guarding import Guarding
from deployments.ingress.pipeline.history import ResponseHistory
from deployments.ingress.pipeline.pipeline import Pipeline
from deployments.ingress.pipeline.prepare import Preparer
from deployments.ingress.pipeline.prepare_audio import AudioPreparer
from deployments.ingress.pipeline.prepare_local import LocalPreparer
from deployments.ingress.pipeline.prepare_relay import RelayPreparer
from deployments.ingress.pipeline.tokenizing import Tokenizing
from deployments.ingress.pipeline.upstream_ids import UpstreamIds
from deployments.ingress.replay import Replayer
from deployments.ingress.responses import background_state
from deployments.ingress.responses.background import Background
from deployments.ingress.responses.conversations import Conversations
from deployments.ingress.responses.responses import Responses
from deployments.ingress.responses.stored import StoredResponses
from deployments.ingress.runtime import Runtime
from deployments.ingress.status.admin import Admin
from deployments.ingress.status.health import HealthChecks
from deployments.ingress.streams.adapter_supervisor import AdapterSupervisor
from deployments.store.current import CurrentStore
from deployments.store.workers import Workers
from deployments.util.log import logger
from deployments.util.tasks import spawn, supervise
from gateway.access.exposure import exposure
from gateway.errors import ConfigError, GatewayError, shutting_down
from gateway.memo import GENERATION_S, age_memos
from gateway.protocols.responses.protocol import CREATE_RESPONSE


class Service:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.is_configured = asyncio.Event()
        self._aging: asyncio.Task[None] | None = None
        self._wire_pipeline()
        self._wire_stored_work()
        self._wire_reports()
        self._wire_http()

    def _wire_pipeline(self) -> None:
        self._grammars = GrammarChecker()
        self.adapter = AdapterSupervisor(self.runtime.actors)
        self.store = CurrentStore(self.runtime.replicas)
        self.catalog = Catalog(self.runtime, self.adapter, self._grammars)
        self.accounting = Accounting(self.runtime, self.store)
        self.catalog.access.on_new_keys = self.accounting.expect
        self.upstream_ids = UpstreamIds(self.store.get)
        history = ResponseHistory(self.store)
        documents = Documents(self.store)
        guarding = Guarding(self.catalog.guards, documents)
        comparisons = Comparisons(self.store, self.runtime.replicas)
        preparer = Preparer(
            LocalPreparer(self.adapter, history, self._grammars, guarding, comparisons),
            RelayPreparer(self.adapter, history, self.upstream_ids, guarding),
            AudioPreparer(guarding, self.upstream_ids),
        )
        self.pipeline = Pipeline(self.catalog, self.accounting, history, preparer)
        self.tokenizing = Tokenizing(self.catalog, self.accounting.limits, documents)

    def _wire_stored_work(self) -> None:
        self.workers = Workers(self.store.get)

        background = Background(self.pipeline, self.catalog, self.store, self.workers)
        self.workers.register(background_state.KIND, background.resume)
        self.responses = Responses(self.pipeline, StoredResponses(self.store), background)
        self.pipeline.register(CREATE_RESPONSE, self.responses.start)
        self.conversations = Conversations(self.pipeline.history, self.store)

        self.files = Files(self.store)
        turns = Turns(self.catalog)
        self.replayer = Replayer(self.pipeline, self.catalog, self.store, self.accounting.captures, turns)
        tools = BatchTools(self.pipeline, self.catalog, turns)
        self.batches = OpenAiBatches(tools, self.store, self.workers)
        self.message_batches = MessageBatches(tools, self.store, self.workers)
        for batches in (self.batches, self.message_batches):
            self.workers.register(batches.format.kind, batches.run)

    def _wire_reports(self) -> None:
        self.keys = KeyAdmin(self.catalog)
        self.requests = Requests(self.store, self.accounting.recorder, self.accounting.captures)
        self.captures = CaptureReader(self.store, self.accounting.captures)
        self.listing = ModelListing(self.catalog)
        self.admin = Admin(self.runtime, self.catalog, self.pipeline, self.accounting, self.adapter)
        self.health = HealthChecks(
            self.catalog, self.pipeline, self.adapter, self.store, self.accounting.recorder, self.runtime.fast_path
        )

    def _wire_http(self) -> None:
        self._bodies = Bodies()
        routes = [
            *model_routes(self.pipeline, self._bodies),
            *response_routes(self.responses, self._bodies),
            *conversation_routes(self.conversations, self._bodies),
            *BatchRoutes(self.files, self.batches, self.message_batches, self._bodies).routes(),
            *info_routes(self.listing, self.tokenizing, self._bodies),
            *admin_routes(self.admin),
            *request_routes(self.admin, self.requests, self.captures),
            *key_routes(self.keys, self._bodies),
        ]
        self.router = router(routes, ResponsesSocket(self.pipeline, self.catalog, self.store))
        self.http_app = HttpApp(self.router, self.pipeline, self.catalog, self.health, self.store)

    async def start(self, plans: list[EnginePlan], handles: list[Any]) -> None:
        """Start with the models that are in the ingress's own application. `configure` brings the others."""
        self._aging = supervise(_forget_ended_conversations(), "the expiry of remembered messages")
        await asyncio.gather(self.adapter.start(), self.catalog.local.load_bundled(plans, handles))

    async def configure(self, user_config: Any) -> None:
        """Take a new config. A running ingress survives a bad one, but a new ingress must not start with it."""
        try:
            await self.store.check_is_shared(user_config)
            self.catalog.configure(user_config)
        except ConfigError as error:
            if not self.is_configured.is_set():
                raise
            self.catalog.refuse(user_config, error)
            await self.accounting.configure(self.catalog.config)
            return

        config = self.catalog.config
        self.is_configured.set()
        self._grammars.limit_s = config.limits.grammar_s
        self.store.configure(config.store)
        self.catalog.access.stored.configure(self.store.get())
        await self.accounting.configure(config)
        spawn(self._warn_if_exposed(), detached=True)
        await self.catalog.local.finish_starting()
        self.workers.start()

    async def drain(self, fail_streams: bool = False) -> int:
        """Refuse new requests from now on, and return how many are open. With none, the process may be killed."""
        self.pipeline.drain()
        self.workers.hand_over()
        if fail_streams:
            self.adapter.fail_streams(shutting_down())
        open_requests = self.accounting.open_requests or len(self.workers)
        if open_requests:
            await self.accounting.recorder.flush()
        else:
            await self.accounting.recorder.save()
            await self.accounting.captures.flush()
            await self.accounting.budgets.stop()  # or its successor would wait for what it holds
        return open_requests

    async def stop(self) -> None:
        self.pipeline.drain()
        await self.workers.stop()
        self.adapter.stop()
        if self._aging:
            self._aging.cancel()
        self._grammars.stop()
        self.store.stop()
        await self.catalog.stop()
        await self.accounting.stop()

    async def open_entries(self) -> dict[str, int]:
        """Return the size of every table that holds something for a request, so that a leak shows."""
        return {
            "requests": self.accounting.open_requests,
            "bodies": self._bodies.held_bytes,
            "reservations": self.accounting.budgets.accounts_in_use(),
            "tickets": len(self.accounting.limits),
            "fair_queues": sum(len(model.fair_queue) for model in self.catalog.local.loaded.values()),
            "workers": len(self.workers),
            "link": len(await self.adapter.link()),
            "adapter": await self.adapter.open_streams(),
        }

    async def _warn_if_exposed(self) -> None:
        replicas = self.runtime.replicas
        with suppress(GatewayError):
            await replicas.read()
        access = self.catalog.access
        await access.stored.first_try()
        warning = exposure(replicas.http_host or "localhost", access.is_closed or not access.stored.is_read)
        if warning:
            logger.warning(warning)


async def _forget_ended_conversations() -> None:
    while True:
        await asyncio.sleep(GENERATION_S)
        age_memos()
