"""Keys, limits, metrics, traces and the log of requests."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from deployments.ingress.request import RequestState
from deployments.ingress.runtime import Runtime
from deployments.limits.client import LimitsClient
from deployments.telemetry.metrics import Metrics
from deployments.telemetry.request_log import RequestLog
from deployments.util.log import logger
from deployments.util.tasks import spawn
from gateway.access.exposure import exposure
from gateway.access.keys import Key, Keyring
from gateway.config.live import LiveConfig, TracingConfig
from gateway.errors import GatewayError

if TYPE_CHECKING:
    from deployments.telemetry.tracing import Tracing


class Accounting:
    def __init__(self, runtime: Runtime) -> None:
        self._replicas = runtime.replicas
        self.keyring = Keyring([])
        self.limits = LimitsClient(runtime.app_name, runtime.actors)
        self._log = RequestLog(runtime.replica_id, runtime.log_folder)
        self._metrics = Metrics()
        self._tracing: Tracing | None = None
        self.open_requests = 0
        self.body_bytes: Counter[str] = Counter()  # being read or prepared, by key

    async def configure(self, config: LiveConfig) -> None:
        self.keyring = Keyring(config.keys)
        self.limits.configure(config.keys or [])
        self._log.configure(config.request_log)
        if config.tracing != (self._tracing and self._tracing.config):
            await self._trace_to(config.tracing)
        spawn(self._warn_if_exposed(config), detached=True)

    async def stop(self) -> None:
        self.limits.stop()
        await self._trace_to(None)

    def begin(self, id: str, key: Key, config: LiveConfig, traceparent: Mapping[str, str]) -> RequestState:
        self.open_requests += 1
        return RequestState(id, key, config, traceparent, self._account)

    def trace_context(self, request: RequestState) -> Mapping[str, str]:
        """The headers that continue the request's trace at an upstream."""
        if self._tracing and request.operation:
            return self._tracing.context_of(request)
        return {name: value for name, value in request.traceparent.items() if value.isascii() and value.isprintable()}

    def _account(self, request: RequestState) -> None:
        now = time.monotonic()
        self.open_requests -= 1
        self.limits.settle(request)
        self._metrics.record(request, now)
        trace_id = (
            self._tracing.record(request, request.operation, now) if self._tracing and request.operation else None
        )
        self._log.record(request, now, trace_id)

    async def _trace_to(self, config: TracingConfig | None) -> None:
        def start(config: TracingConfig) -> "Tracing":
            from deployments.telemetry.tracing import Tracing

            return Tracing(config)

        old, self._tracing = self._tracing, await asyncio.to_thread(start, config) if config else None
        if old:
            await asyncio.to_thread(old.stop)

    async def _warn_if_exposed(self, config: LiveConfig) -> None:
        with suppress(GatewayError):
            await self._replicas.read()
        if warning := exposure(self._replicas.http_host or "localhost", config.keys):
            logger.warning(warning)
