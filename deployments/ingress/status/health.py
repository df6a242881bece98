"""This module makes the reports of `/health` and `/health/ingress`."""

import time
from dataclasses import dataclass, field

from deployments.cluster.replica_status import Replicas
from deployments.ingress.catalog.catalog import Catalog
from deployments.ingress.catalog.local import GenerativeModel, LocalModel, UnloadedModel
from deployments.ingress.pipeline.pipeline import Pipeline
from deployments.ingress.streams.adapter_supervisor import AdapterSupervisor
from deployments.store.current import CurrentStore
from deployments.usage.recorder import Recorder
from deployments.util.tasks import dead_tasks
from gateway.access.keys import PYTHON, UNKNOWN_KEY, Key
from gateway.config.models import PREFILL
from gateway.conversation import Json
from gateway.errors import GatewayError, shutting_down
from gateway.routing.pool import state_of_backend, state_of_pool
from gateway.usage.days import DAY_S, as_text

_CONTROLLER_WAIT_S = 1
_EXPIRY_NOTICE_S = 7 * DAY_S


@dataclass
class _Findings:
    problems: list[str] = field(default_factory=list)  # which fail the check
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class HealthChecks:
    catalog: Catalog
    pipeline: Pipeline
    adapter: AdapterSupervisor
    store: CurrentStore
    recorder: Recorder
    fast_path: bool

    def of_ingress(self) -> Json:
        """Report whether this ingress could serve any model at all."""
        return _verdict(self._own_problems())

    async def of_gateway(self, key: Key) -> Json:
        """Report on the whole gateway. The details name only the models that the key may use."""
        found = _Findings()
        try:
            counts = await self.catalog.replicas.read(_CONTROLLER_WAIT_S)
        except GatewayError as error:  # requests need no controller, so its last word stands
            counts = self.catalog.replicas.last
            found.warnings.append(f"{error.message} The counts of replicas may be out of date.")

        local = self.catalog.local
        await local.learn_facts()
        for name, model in local.in_use.items():
            if name not in local.being_added:
                _check_model(model, counts, key, found)
        found.problems += self._own_problems()
        found.warnings += self._version_warnings()
        found.warnings += self._template_warnings(key)
        found.warnings += self._key_warnings(key)

        report = _verdict(found.problems) | {
            "ready_replicas": {name: counts[name].ready for name in local.in_use if key.may_use(name)},
            "fast_path": self.fast_path,
            "config_error": self._config_error(key),
            "store": self._store_state(),
            "upstreams": self._upstream_states(key),
        }
        if found.warnings:
            report["warnings"] = found.warnings
        return report

    def _own_problems(self) -> list[str]:
        problems = []
        if self.pipeline.is_draining:
            problems.append(shutting_down().message)
        if self.adapter.problem:
            problems.append(self.adapter.problem)
        for name in dead_tasks():
            problems.append(f"An ingress replica is being replaced, since {name} has died.")
        return problems

    def _config_error(self, reader: Key) -> str | None:
        needs_no_secret = reader.owner is None and reader is not UNKNOWN_KEY  # from Python, or with no keys
        is_operator = reader.admin or needs_no_secret
        if self.catalog.config_error and not is_operator:  # it may name other keys
            return "The config has an error. See the gateway's log."
        return self.catalog.config_error

    def _store_state(self) -> str:
        if self.recorder.is_in_doubt:
            return "down"
        return self.store.state

    def _upstream_states(self, reader: Key) -> dict[str, str]:
        states: dict[str, str] = {}
        for name, upstream in self.catalog.upstreams.named.items():
            if reader.may_use(name):
                state = state_of_pool(state_of_backend([seen]) for seen in upstream.pool.experiences())
                # This is one ingress's view, and another may well have tried it.
                states[name] = "ok" if state == "untried" else state
        return states

    def _version_warnings(self) -> list[str]:
        return sorted({model.vllm_warning for model in self.catalog.local.loaded.values() if model.vllm_warning})

    def _template_warnings(self, reader: Key) -> list[str]:
        warnings = []
        for name, model in self.catalog.local.in_use.items():
            if reader.may_use(name) and isinstance(model, GenerativeModel):
                warnings += [f"Model '{name}': {warning}" for warning in model.chat.warnings]
        return warnings

    def _key_warnings(self, reader: Key) -> list[str]:
        keys = [reader]
        if reader.admin or reader is PYTHON:
            keys += [key for key in self.catalog.config.keys or () if key.id != reader.id]
        warnings = []
        for key in keys:
            if 0 < key.expires_at - time.time() < _EXPIRY_NOTICE_S:
                warnings.append(f"Key '{key.name}' expires at {as_text(key.expires_at)}.")
        return warnings


def _verdict(problems: list[str]) -> Json:
    return {"status": "unavailable" if problems else "ok", "problems": problems}


def _check_model(model: LocalModel | UnloadedModel, counts: dict[str, Replicas], reader: Key, found: _Findings) -> None:
    name = model.spec.name
    if isinstance(model, UnloadedModel):
        found.problems.append(model.refusal().message if reader.may_use(name) else "A model is down.")
        return
    if _is_down(counts[name]):
        found.problems.append(model.why_down(counts[name], reader))
        return
    if not model.spec.prefill:
        return
    prefill_pool = counts[name + PREFILL]
    if not _is_down(prefill_pool):
        return

    subject = f"The model '{name}'" if reader.may_use(name) else "A model"
    if prefill_pool.is_deploying:
        found.problems.append(f"{subject} has no ready prefill replica yet.")
    else:
        found.warnings.append(f"{subject} has no ready prefill replica, so its other replicas read all prompts.")


def _is_down(replicas: Replicas) -> bool:
    if replicas.ready or replicas.is_taking_its_turn:
        return False
    return replicas.wanted or bool(replicas.swap and replicas.swap.failure)
