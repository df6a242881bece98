"""`Admin` does the work of the routes under `/admin/` and of `/metrics`, which report on the whole gateway."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from deployments.ingress.catalog.catalog import Catalog
from deployments.ingress.catalog.local import LocalModel, UnloadedModel
from deployments.ingress.catalog.upstream import Upstream
from deployments.ingress.pipeline.accounting import Accounting
from deployments.ingress.pipeline.pipeline import Pipeline
from deployments.ingress.runtime import Runtime
from deployments.ingress.status.gateway import gateway_status
from deployments.ingress.status.report import IngressReport, ModelReport, UpstreamReport
from deployments.ingress.streams.adapter_supervisor import AdapterSupervisor
from deployments.telemetry.traffic import Snapshot, traffic_report
from gateway.access.exposure import is_loopback
from gateway.access.keys import ANYONE, Key
from gateway.config.models import INGRESS
from gateway.conversation import Json
from gateway.errors import GatewayError, unavailable
from gateway.protocols.vllm.metrics import as_vllm_writes
from gateway.results import UsageReport


@dataclass(frozen=True)
class Admin:
    runtime: Runtime
    catalog: Catalog
    pipeline: Pipeline
    accounting: Accounting
    adapter: AdapterSupervisor

    async def check(self, key: Key) -> None:
        """Raise a 403 unless this caller may see the whole gateway."""
        if key is not ANYONE:
            key.check_admin()
            return
        replicas = self.runtime.replicas
        if replicas.http_host is None:
            await replicas.read()
        if not is_loopback(replicas.http_host or ""):
            problem = "With no keys, /admin/ is served only on a loopback address. Add a key with `admin: true`."
            raise GatewayError(problem, 403, "permission_denied")

    async def status(self) -> Json:
        return await gateway_status(self.runtime.replicas, self.runtime.surveyor, self._reports(), {})

    async def traffic(self) -> Json:
        snapshots = await self._from_several_ingresses("_traffic") or [await self.own_traffic()]
        return traffic_report(snapshots, time.time())

    async def usage(self, query: Mapping[str, Any]) -> UsageReport:
        config = self.catalog.config
        access = self.catalog.access
        stored = access.stored_with_limits(access.stored.index.keys())
        return await self.accounting.reports.report(query, chain(config.teams, config.keys or (), stored))

    async def usage_of(self, key: Key, query: Mapping[str, Any]) -> UsageReport:
        return await self.accounting.reports.report(query, key.holders, only=key)

    async def engine_metrics(self, key: Key) -> str:
        exports = await self.runtime.read_exporters()
        if not exports:
            raise unavailable("No node's metrics exporter answers.", "metrics_unavailable")
        return await asyncio.to_thread(as_vllm_writes, exports, key.may_use)

    async def own_traffic(self) -> Snapshot:
        return self.accounting.traffic_snapshot(await self.adapter.progress())

    async def own_report(self) -> IngressReport:
        await self.catalog.local.learn_facts()
        upstreams = self.catalog.upstreams.named
        return IngressReport(
            replica=self.runtime.replica_id,
            models={name: self._model_report(name, model) for name, model in self.catalog.local.in_use.items()},
            upstreams={name: self._upstream_report(upstream) for name, upstream in upstreams.items()},
            requests=self.accounting.open_requests,
            is_draining=self.pipeline.is_draining,
            config_error=self.catalog.config_error,
            unreachable=sorted(self.runtime.replicas.unreachable()),
            troubles=self._troubles(),
        )

    async def _reports(self) -> list[IngressReport]:
        own = await self.own_report()
        reports = await self._from_several_ingresses("_report")
        return [own, *(report for report in reports if report["replica"] != own["replica"])]

    def _troubles(self) -> dict[str, str]:
        troubles = {}
        if self.accounting.store.warning:
            troubles["store"] = self.accounting.store.warning
        if self.accounting.limits.problem:
            troubles["limiter"] = f"The rate limiter is out of reach: {self.accounting.limits.problem}."
        if self.catalog.guards.warning:
            troubles["guards"] = self.catalog.guards.warning
        if self.accounting.captures.warning:
            troubles["captures"] = self.accounting.captures.warning
        issuer = self.catalog.access.issuer
        if issuer and issuer.problem:
            troubles["issuer"] = issuer.problem
        return troubles

    def _model_report(self, name: str, model: LocalModel | UnloadedModel) -> ModelReport:
        activities = self.catalog.activities
        requests = activities[name].requests
        for lora_name, lora in self.catalog.config.adapters.items():
            if lora.model == name:  # a LoRA's requests run on its model's replicas
                requests += activities[lora_name].requests
        report = ModelReport(
            source=model.spec.source,
            task=None,
            requests=requests,
            slots=None,
            replicas=self.runtime.replicas.last[name].ready,
            is_changing=self.catalog.local.is_changing(name),
            problem=self.catalog.local.problem_of(name),
            vllm_warning=None,
            last_failure=activities[name].last_failure,
        )
        if isinstance(model, LocalModel):
            report["task"] = model.spec.task
            report["vllm_warning"] = model.vllm_warning
            if model.last_facts:
                report["slots"] = model.last_facts.slots
        return report

    def _upstream_report(self, upstream: Upstream) -> UpstreamReport:
        activity = self.catalog.activities[upstream.name]
        return UpstreamReport(
            backends=upstream.pool.experiences(),
            requests=activity.requests,
            last_failure=activity.last_failure,
        )

    async def _from_several_ingresses(self, method: str) -> list[Any]:
        """Call that method of every ingress replica, or return nothing if no other can be reached."""
        replicas = self.runtime.replicas
        with suppress(GatewayError):  # the ingresses reach each other without the controller
            await replicas.read()
        if not replicas.last[INGRESS].node_ids.keys() - {self.runtime.replica_id}:
            return []
        return await self.runtime.ask_ingresses(method)
