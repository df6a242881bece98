"""Where each request is taken in and accounted for."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING

from deployments.cluster.replica_status import ReplicaStatus
from deployments.ingress.request import RequestState
from deployments.limits.client import LimitsClient
from deployments.telemetry.metrics import Metrics
from deployments.telemetry.request_log import log_request
from deployments.util.log import logger
from deployments.util.tasks import spawn
from gateway.access.exposure import exposure
from gateway.access.keys import Key, Keyring
from gateway.config.live import LiveConfig, TracingConfig
from gateway.errors import GatewayError

if TYPE_CHECKING:
    from deployments.telemetry.tracing import Tracing


class Accounting:
    def __init__(self, app_name: str, replicas: ReplicaStatus) -> None:
        self._replicas = replicas
        self.keyring = Keyring([])
        self.limits = LimitsClient(app_name)
        self._metrics = Metrics()
        self._tracing: Tracing | None = None
        self.open_requests = 0
        self.body_bytes: Counter[str] = Counter()  # being read or prepared, by key

    async def configure(self, config: LiveConfig) -> None:
        self.keyring = Keyring(config.keys)
        self.limits.configure(config.keys or [])
        if config.tracing != (self._tracing and self._tracing.config):
            await self._trace_to(config.tracing)
        spawn(self._warn_if_exposed(config), detached=True)

    async def stop(self) -> None:
        self.limits.stop()
        await self._trace_to(None)

    def visit(self, id: str, key: Key, traceparent: dict[str, str] | None = None) -> RequestState:
        self.open_requests += 1
        return RequestState(id, key, traceparent or {}, self._account)

    def _account(self, visit: RequestState) -> None:
        now = time.monotonic()
        self.open_requests -= 1
        self.limits.settle(visit)
        self._metrics.record(visit, now)
        trace_id = self._tracing.record(visit, visit.kind, now) if self._tracing and visit.kind else None
        log_request(visit, now, trace_id)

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
        if warning := exposure(self._replicas.http_host, config.keys):
            logger.warning(warning)
