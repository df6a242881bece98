"""`Ingress` is the replica that Serve runs. Its methods without an underscore are the handle's interface."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from typing import Any

from ray import serve
from starlette.types import ASGIApp

from deployments.cluster.draining import LEAVES_AT_ONCE
from deployments.cluster.notes import earlier_node_of_store
from deployments.cluster.ray_patches import on_http_server, told_to_stop
from deployments.engine.settings import EnginePlan
from deployments.ingress.handle_calls import HandleCalls
from deployments.ingress.http.connection import HttpServer
from deployments.ingress.runtime import Runtime
from deployments.ingress.service import Service
from deployments.ingress.status.report import IngressReport
from deployments.methods.definitions import Methods
from deployments.methods.kinds import install
from deployments.telemetry.traffic import Snapshot
from deployments.util.gc_tuning import tune_garbage_collector
from deployments.util.imports import hide_torch_from_transformers
from deployments.util.log import keep_log_open, logger
from deployments.util.tasks import dead_tasks, spawn, supervise
from deployments.util.threads import favour_event_loop
from gateway.config.upstreams import UpstreamConfig
from gateway.config.variables import environment_errors
from gateway.errors import ConfigError, GatewayError


class Ingress:
    async def __init__(self, plans: list[EnginePlan], handles: list[Any]) -> None:  # type: ignore[misc]
        keep_log_open()
        runtime = Runtime.of_this_replica()
        if runtime.fast_path:
            logger.info("On the fast path, in Serve's throughput mode.")
        else:
            logger.warning(
                "On the slow path. Set RAY_SERVE_THROUGHPUT_OPTIMIZED and RAY_SERVE_ENABLE_HA_PROXY to '1' "
                "under controller_options.runtime_env.env_vars, and start Serve again."
            )
        hide_torch_from_transformers()
        service = Service(runtime)
        self._http = HttpServer(service.is_configured)
        on_http_server(self._http.adapt)
        await service.start(plans, handles)
        self._service = service
        self._calls = HandleCalls(service)
        self._is_tuned = False
        supervise(self._hand_over_when_stopped(), "the watch for this replica's end")
        favour_event_loop()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._service.http_app

    async def reconfigure(self, user_config: Any) -> None:
        await self._service.configure(user_config)
        spawn(self._notice_move(), detached=True)
        if not self._is_tuned:  # the first config has brought the models
            self._is_tuned = True
            tune_garbage_collector()

    async def check_health(self) -> None:
        """Serve calls it, and replaces a replica for which it raises."""
        names = dead_tasks()
        if names:
            raise RuntimeError(f"This ingress replica cannot serve, since {names[0]} has died.")

    async def record_replica_metadata(self) -> dict[str, str]:
        """Serve calls it once, and its controller keeps the result."""
        return LEAVES_AT_ONCE

    async def _notice_move(self) -> None:
        store = self._service.store.get()
        if store and store.file:
            address = await asyncio.to_thread(earlier_node_of_store, store.file)
            if address:
                self._service.store.note_move_from(address)

    async def _hand_over_when_stopped(self) -> None:
        """Leave stored work to the other ingresses, while this one finishes its open requests."""
        await told_to_stop()
        self._service.workers.hand_over()

    async def __del__(self) -> None:
        if hasattr(self, "_service"):
            # Serve has waited only for open connections, and it limits this wait as it does that one.
            await self._service.workers.finish()
            await self._service.stop()

    async def _report(self) -> IngressReport:
        return await self._service.admin.own_report()

    async def _check_upstreams(self, upstreams: Mapping[str, UpstreamConfig]) -> list[ConfigError]:
        """`raygate apply` asks this before it loads a model."""
        return environment_errors(upstreams)

    async def _traffic(self) -> Snapshot:
        return await self._service.admin.own_traffic()

    async def _drain(self) -> int:
        return await self._service.drain() or self._http.unsent_replies

    async def _call_with_key(self, secret: str, method: str, *arguments: Any) -> Any:
        """Run a method for a client that has an `api_key`."""
        return await vars(Methods)[method].work(await self._calls.with_secret(secret), *arguments)

    async def _for_command(self, part: str, method: str, *arguments: Any) -> Any:
        """Commands such as `raygate keys` call a method of a part of the `Service` through this."""
        return await getattr(getattr(self._service, part), method)(*arguments)

    async def _stream_in_groups(
        self, method: str, request: Mapping[str, Any], secret: str | None = None
    ) -> AsyncIterator[list[Any]]:
        """Stream lists of chunks, for the clients. A handle's own streams take a Ray message for each chunk."""
        calls = self._calls
        if secret is not None:
            calls = await calls.with_secret(secret)
        async with aclosing(vars(Methods)[method].work(calls, request)) as groups:
            async for group in groups:
                yield group

    async def _fail_streams(self) -> int:
        return await self._service.drain(fail_streams=True)

    async def _open_entries(self) -> dict[str, int]:
        return await self._service.open_entries()


install(Methods, Ingress, lambda name, method: method.for_ingress(name))


class ServedIngress(serve.ingress()(Ingress)):  # type: ignore[misc]
    """Serve sends HTTP requests to `__call__`, and also the calls of a handle that name no method."""

    async def __call__(self, *args: Any, **kwargs: Any) -> None:
        if len(args) != 3 or not callable(args[2]):
            message = "Name a method on the handle, as in `handle.chat.remote({...})`."
            raise GatewayError(message, code="unsupported_route")
        await super().__call__(*args)
