"""Accounting opens each request, holds it to its key's limits, and records its outcome when it has ended."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import TYPE_CHECKING

from deployments.captures.writer import CaptureWriter
from deployments.ingress.pipeline.request import OpenRequest
from deployments.ingress.runtime import Runtime
from deployments.limits.client import LimitsClient
from deployments.link.messages import Progress
from deployments.store.current import CurrentStore
from deployments.telemetry.metrics import Metrics
from deployments.telemetry.request_log import RequestLog
from deployments.telemetry.traffic import OpenStream, Snapshot, Traffic
from deployments.usage.bill import Bill
from deployments.usage.budgets import Budgets
from deployments.usage.recorder import Recorder
from deployments.usage.reports import Reports
from gateway.access.caller import Caller
from gateway.access.keys import Holder, Key
from gateway.config.live import LiveConfig, TracingConfig
from gateway.usage.outcome import RequestOutcome

if TYPE_CHECKING:
    from deployments.telemetry.tracing import Tracing

_EXPECTED_AT_ONCE = 1000


class Accounting:
    def __init__(self, runtime: Runtime, store: CurrentStore) -> None:
        self.store = store
        self.limits = LimitsClient(runtime.app_name, runtime.actors)
        self.recorder = Recorder(store.get)
        self.budgets = Budgets(self.recorder)
        self.reports = Reports(self.recorder)
        self.captures = CaptureWriter(store)
        self.traffic = Traffic()
        self.running: set[OpenRequest] = set()
        self._log = RequestLog(runtime.replica_id, runtime.log_folder)
        self._metrics = Metrics()
        self._tracing: Tracing | None = None

    async def configure(self, config: LiveConfig) -> None:
        holders: list[Holder] = [*(config.keys or ()), *config.teams]
        self.limits.expect(holders)
        self._log.configure(config.request_log)
        self.recorder.configure(config.usage)
        self.budgets.configure(holders)
        self.captures.configure(config.captures)
        current_tracing = self._tracing and self._tracing.config
        if config.tracing != current_tracing:
            await self._trace_to(config.tracing)

    def expect(self, stored: Iterable[Key]) -> None:
        """Get ready for the first requests of some stored keys. Any others are got ready for when they ask."""
        for key in islice(stored, _EXPECTED_AT_ONCE):
            self.limits.expect([key])
            self.budgets.expect(key)

    async def stop(self) -> None:
        self.limits.stop()
        await self.recorder.stop()
        await self.budgets.stop()
        await self.captures.stop()
        await self._trace_to(None)

    @property
    def open_requests(self) -> int:
        return len(self.running)

    def begin(self, caller: Caller, route: str) -> OpenRequest:
        request = OpenRequest(caller, Bill(self.budgets, caller.key), route, self._account)
        self.running.add(request)
        return request

    def detach(self, request: OpenRequest) -> OpenRequest:
        """Return a request that takes over the limits and the bill of this one, for work that outlives its caller."""
        successor = request.successor()
        self.running.add(successor)
        return successor

    async def admit(self, request: OpenRequest, body: bytes) -> None:
        """Raise if the key has expired, has spent its budget or is at a limit."""
        caller = request.caller
        if not caller.is_resumed:  # a reply that has begun is never refused for these
            expiry = caller.key.expiry_error()
            if expiry:
                raise expiry
            if request.runs_model and caller.key.has_budget:  # counting tokens uses none
                self.budgets.admit(caller.key)
        with request.limits_wait:
            await self.limits.admit(caller, body)

    def trace_context(self, request: OpenRequest) -> Mapping[str, str]:
        """Return the headers that continue the request's trace at an upstream."""
        if self._tracing and request.runs_model:
            return self._tracing.context_of(request.caller)
        given = request.caller.traceparent
        return {name: value for name, value in given.items() if value.isascii() and value.isprintable()}

    def traffic_snapshot(self, progress: Mapping[int, Progress]) -> Snapshot:
        """Return the recent traffic. `progress` is the stream adapter's, for each stream that is open."""
        streams = []
        for request in self.running:
            attempt = request.last_attempt
            if attempt.stream is not None and attempt.stream in progress:
                began_at = request.caller.began_at
                streams.append(OpenStream(attempt.model, attempt.is_relayed, began_at, progress[attempt.stream]))
        return self.traffic.snapshot(streams)

    def _account(self, request: OpenRequest) -> None:
        self.running.remove(request)
        outcome = request.outcome()
        if outcome is None:
            return
        self._settle(request.bill, outcome)
        self.traffic.record(outcome)
        self._metrics.record(outcome)
        trace_id = None
        if self._tracing and outcome.operation:
            trace_id = self._tracing.record(outcome, outcome.operation)
        self._log.record(outcome, trace_id)
        if request.draft and outcome.caller.is_captured:
            self.captures.add(request.draft, outcome)
        request.draft = None

    def _settle(self, bill: Bill, outcome: RequestOutcome) -> None:
        records = []
        try:
            if outcome.operation and outcome.caller.config.store:
                records = outcome.usage_records(time.time())
        finally:  # what the request has reserved comes back in any case
            bill.end(records)
            self.limits.settle(outcome.caller, outcome.usage)

    async def _trace_to(self, config: TracingConfig | None) -> None:
        new = None
        if config:
            new = await asyncio.to_thread(_start_tracing, config)
        old = self._tracing
        self._tracing = new
        if old:
            await asyncio.to_thread(old.stop)


def _start_tracing(config: TracingConfig) -> "Tracing":
    from deployments.telemetry.tracing import Tracing  # here, so that a gateway with no tracing does not pay for it

    return Tracing(config)
