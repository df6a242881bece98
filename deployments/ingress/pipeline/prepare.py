"""This stage makes a request ready for one model. It runs again for each fallback."""

from deployments.ingress.catalog.local import (
    GenerativeModel,
    Loaded,
    LoraModel,
    PoolingModel,
    SpeechModel,
    UnloadedModel,
)
from deployments.ingress.catalog.registry import Model
from deployments.ingress.catalog.upstream import Upstream
from deployments.ingress.pipeline.attempt import Attempt
from deployments.ingress.pipeline.prepare_audio import AudioPreparer
from deployments.ingress.pipeline.prepare_local import LocalPreparer
from deployments.ingress.pipeline.prepare_relay import RelayPreparer
from deployments.ingress.pipeline.reply import JsonReply
from deployments.ingress.pipeline.route import RoutedRequest
from gateway.conversation import Opened, Task
from gateway.errors import GatewayError
from gateway.protocols import operations
from gateway.routing.pool import Backend


class Preparer:
    def __init__(self, local: LocalPreparer, relay: RelayPreparer, audio: AudioPreparer) -> None:
        self._local = local
        self._relay = relay
        self._audio = audio

    async def attempt(
        self, routed: RoutedRequest, name: str, named: Model, opened: Opened | None, tried: frozenset[Backend]
    ) -> Attempt:
        """Prepare an attempt. `opened` is what an earlier one has sent to the client, and `tried` where it has been."""
        model = _serving(routed, named)
        if isinstance(model, Upstream) and routed.operation.has_audio:
            return await self._audio.relaying(routed, model, tried)
        if isinstance(model, SpeechModel):
            return await self._audio.transcribing(routed, model)
        if isinstance(model, Upstream):
            return await self._relay.relaying(routed, model, opened, tried)
        if isinstance(model, PoolingModel):
            return await self._local.pooling(routed, model)
        lora = None
        if isinstance(named, LoraModel):
            lora = await model.loras.pinned(named.source)
        return await self._local.generation(routed, name, model, lora, opened)

    async def count_tokens(self, routed: RoutedRequest) -> JsonReply:
        model = _serving(routed, routed.first_model)
        assert isinstance(model, GenerativeModel | Upstream), "only an operation that generates is counted"
        if isinstance(model, Upstream):
            return await self._relay.count_tokens(routed, model)
        return await self._local.count_tokens(routed, model)


def _serving(routed: RoutedRequest, model: Model) -> Loaded | Upstream:
    """Return the model that does the work, or raise if it cannot serve the request's route."""
    if isinstance(model, Upstream):
        return model
    if isinstance(model, UnloadedModel):
        raise model.refusal()
    if isinstance(model, LoraModel):
        model = model.base
    if model.spec.task != routed.operation.task:
        raise _wrong_route(routed.asked, model.spec.task)
    return model


def _wrong_route(alias: str, task: Task) -> GatewayError:
    paths: list[str] = []
    for operation in operations():
        if operation.task == task:
            paths += operation.routes
    listed = ", ".join(paths).replace("{model:path}", alias)
    message = f"The model '{alias}' has `task: {task}`, so it does not serve this route. It serves {listed}."
    return GatewayError(message, 400, "unsupported_route", "model")
