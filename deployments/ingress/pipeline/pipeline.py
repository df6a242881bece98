"""The `Pipeline` leads a request through its stages. Start here to follow the way of a request."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from deployments.ingress.catalog.catalog import Catalog
from deployments.ingress.pipeline.accounting import Accounting
from deployments.ingress.pipeline.fallback_chain import FallbackChain
from deployments.ingress.pipeline.history import ResponseHistory
from deployments.ingress.pipeline.prepare import Preparer
from deployments.ingress.pipeline.reply import JsonReply, ModelReply
from deployments.ingress.pipeline.request import OpenRequest
from deployments.ingress.pipeline.route import RawRequest, RoutedRequest, has_upstream, name_in, read
from deployments.util.threads import INLINE_BODY_BYTES, compute
from gateway.access.caller import Caller, Replay
from gateway.access.keys import Key, key_for_replay
from gateway.errors import GatewayError
from gateway.events import Usage
from gateway.protocols import operation_named, read_conversation
from gateway.protocols.common.protocol import Operation
from gateway.protocols.common.wire import parse_body
from gateway.protocols.openai import tokens
from gateway.protocols.vllm.invocations import operation_for
from gateway.relay.endpoint import Incoming
from gateway.routing.split import Opening, Split, opening_of
from gateway.usage.records import user_in

Starter = Callable[[RoutedRequest], Awaitable[ModelReply]]


class Pipeline:
    def __init__(self, catalog: Catalog, accounting: Accounting, history: ResponseHistory, preparer: Preparer) -> None:
        self.history = history
        self._catalog = catalog
        self._accounting = accounting
        self._preparer = preparer
        self._split = Split()
        self._starters: dict[str, Starter] = {}
        self._is_draining = False

    def register(self, operation: Operation, starter: Starter) -> None:
        """Have `starter` take the routed requests of an operation that may need more than one plain call."""
        self._starters[operation.name] = starter

    @property
    def is_draining(self) -> bool:
        """Tell whether new requests are to be refused."""
        return self._is_draining

    def drain(self) -> None:
        self._is_draining = True

    # Begin

    def begin(
        self, id: str, key: Key, route: str = "", user: str = "", traceparent: Mapping[str, str] | None = None
    ) -> OpenRequest:
        """Open a request. Use it in a `with` block, after which it is accounted for."""
        caller = Caller(id, key, self._catalog.config, user, traceparent or {}, self._catalog.access.has_several_keys)
        return self._accounting.begin(caller, route)

    def begin_line(self, id: str, key_id: str, route: str) -> OpenRequest:
        """Open a request for a line of a batch."""
        caller = Caller(id, self._catalog.valid_key(key_id), self._catalog.config, is_batch=True)
        return self._accounting.begin(caller, route)

    def begin_resumed(self, id: str, key_id: str, route: str, user: str, billed_before: Usage) -> OpenRequest:
        """Open a request for work that was admitted before, perhaps by another ingress."""
        key = self._catalog.valid_key(key_id)
        has_rivals = self._catalog.access.has_several_keys
        caller = Caller(
            id, key, self._catalog.config, user, has_rivals=has_rivals, is_resumed=True, billed_before=billed_before
        )
        return self._accounting.begin(caller, route)

    def begin_replay(self, id: str, model: str, replay: Replay) -> OpenRequest:
        """Open a request that uses only spare capacity, and that no key or team pays for."""
        caller = Caller(id, key_for_replay(model), self._catalog.config, is_batch=True, replay=replay)
        return self._accounting.begin(caller, "replay")

    def detach(self, request: OpenRequest) -> OpenRequest:
        """Return a request that takes this one's place, for work that outlives its connection."""
        return self._accounting.detach(request)

    # The whole way

    async def run(self, request: OpenRequest, raw: RawRequest) -> ModelReply:
        """Return the reply, or raise for a request that is refused. Reading the reply makes the model generate."""
        request.note_operation(raw.operation)
        routed = await self.route(request, raw)
        start = self._starters.get(raw.operation.name, self.start)
        return await start(routed)

    async def count_tokens(self, request: OpenRequest, raw: RawRequest) -> JsonReply:
        return await self.count(await self.route(request, raw))

    async def operation_of(self, body: bytes, key: Key) -> Operation:
        """Work out which operation a body is for, on a route that takes any."""
        fields = await compute(len(body) <= INLINE_BODY_BYTES, lambda: parse_body(body))
        registry = self._catalog.registry
        name = tokens.OptionalModel.read(fields).model or registry.first(key)
        model = registry.base_of(name, key)
        task = None
        if model:
            task = model.spec.task
        return operation_named(operation_for(fields, task))

    # Its stages

    async def route(self, request: OpenRequest, raw: RawRequest) -> RoutedRequest:
        """Admit the request, read it, and find its model and that model's fallbacks."""
        caller = request.caller
        await self._accounting.admit(request, raw.body)

        incoming = await read(raw, caller.key, self._catalog)
        request.note_user(user_in(incoming.fields, raw.operation.user_fields))
        asked = name_in(incoming.fields)
        request.note_asked(asked)

        name = asked
        is_split = self._catalog.registry.names.is_weighted(asked)
        if is_split:
            weights = self._catalog.registry.names.weights(asked, caller.key)
            name = self._split.choose(asked, weights, await self._opening(caller, raw, incoming))
        models = await self._catalog.with_fallbacks(name, caller)
        request.note_model(next(iter(models)))

        trace_context: Mapping[str, str] = {}
        if has_upstream(models):
            trace_context = self._accounting.trace_context(request)
        return RoutedRequest(
            request, incoming, raw.is_small, raw.continuation, asked, models, is_split, trace_context, raw.upload
        )

    async def start(self, routed: RoutedRequest) -> FallbackChain:
        """Prepare the first attempt, and reserve its tokens from the key's limit for the minute."""
        chain = await FallbackChain.prepare(routed, self._preparer, self._catalog)
        if any(holder.tokens_per_minute for holder in routed.key.holders):
            demand = await compute(routed.is_small, chain.demand)
            if demand:
                with routed.request.limits_wait:
                    await self._accounting.limits.reserve(routed.caller, demand)
        return chain

    async def count(self, routed: RoutedRequest) -> JsonReply:
        """Count the prompt's tokens, as the model that was asked for would."""
        return await self._preparer.count_tokens(routed)

    async def _opening(self, caller: Caller, raw: RawRequest, incoming: Incoming) -> Opening | None:
        """Return how the conversation opens, so that all of its turns go to the same model of a split.

        The result is None for a request that is no conversation, or that only an upstream can read.
        """
        operation = incoming.operation
        fields = dict(incoming.fields)
        salt = caller.key.salted(None)
        with suppress(GatewayError):
            if operation.is_stored:
                fields = await self.history.filled_in(caller, fields, raw.continuation.known_responses)
            if operation.read:
                is_small = raw.is_small and not operation.is_stored
                return await compute(
                    is_small, lambda: opening_of(read_conversation(operation, fields, refuses=False), salt)
                )
        return None
