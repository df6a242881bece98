"""This stage admits a request, reads its body into fields, and finds the models that may answer it."""

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from msgspec import structs

from deployments.ingress.catalog.catalog import Catalog
from deployments.ingress.catalog.registry import Model
from deployments.ingress.catalog.upstream import Upstream
from deployments.ingress.pipeline.request import OpenRequest
from deployments.speech.recordings import Upload
from deployments.util.threads import INLINE_BODY_BYTES, compute
from gateway.access.caller import Caller
from gateway.access.keys import Key
from gateway.config.live import LiveConfig
from gateway.conversation import Json, Opened, ReplyPlan
from gateway.protocols.common.fields import ModelName
from gateway.protocols.common.json_slices import SLICE
from gateway.protocols.common.protocol import Operation
from gateway.protocols.common.wire import WireModel, parse_body
from gateway.protocols.responses.stored import Record
from gateway.relay.endpoint import Incoming
from gateway.relay.multipart import Form, is_form


@dataclass(frozen=True, slots=True)
class Continuation:
    """A caller inside the gateway gives this, to have a request go on from earlier work."""

    reply_id: str | None = None  # which a client has been told already
    journal_inputs: Sequence[bytes] = ()  # the tokens that another ingress had got
    known_responses: Mapping[str, Record] = field(default_factory=dict)  # besides those in the store


@dataclass(frozen=True, slots=True)
class RawRequest:
    """This is a request for a model as it has arrived, with its body not yet parsed."""

    operation: Operation
    body: bytes
    implied: Json = field(default_factory=dict)  # the fields that its route stands for, such as Gemini's `model`
    headers: Mapping[str, str] = field(default_factory=dict)
    continuation: Continuation = field(default_factory=Continuation)
    upload: Upload | None = None  # a recording, whose form's other fields are the body

    @property
    def is_small(self) -> bool:
        return len(self.body) <= INLINE_BODY_BYTES


@dataclass(frozen=True, slots=True)
class RoutedRequest:
    """This is an admitted request with its fields and its models. Each attempt is prepared from it."""

    request: OpenRequest
    incoming: Incoming
    is_small: bool  # so small that handing work on it to a thread costs more than the work
    continuation: Continuation
    asked: str  # the model's name, as the client wrote it
    models: Mapping[str, Model]  # the one that was asked for, and then its fallbacks
    is_split: bool  # its name is an alias with weights
    trace_context: Mapping[str, str]  # the headers for an upstream
    upload: Upload | None = None
    is_read_here: bool = False  # the gateway itself reads the events of its reply, so they need no SSE

    @property
    def caller(self) -> Caller:
        return self.request.caller

    @property
    def key(self) -> Key:
        return self.request.caller.key

    @property
    def config(self) -> LiveConfig:
        return self.request.caller.config

    @property
    def operation(self) -> Operation:
        return self.incoming.operation

    @property
    def first_name(self) -> str:
        return next(iter(self.models))

    @property
    def first_model(self) -> Model:
        return next(iter(self.models.values()))

    @property
    def has_fallbacks(self) -> bool:
        return len(self.models) > 1

    @property
    def is_drafted(self) -> bool:
        """Tell whether its attempts keep what a capture is made from. A replay reads its own reply that way."""
        return self.operation.read is not None and (self.caller.replay is not None or self.caller.is_captured)

    @property
    def scored_tokens(self) -> int:
        if self.caller.replay:
            return self.caller.replay.scored_tokens
        return 0

    def with_fields(self, fields: Json) -> Self:
        """Return the same request with other fields than its caller's."""
        given = {name: value for name, value in fields.items() if value is not None}
        incoming = replace(self.incoming, fields=given, is_large=True)
        return replace(self, incoming=incoming, is_small=False)

    def with_reply_id(self, reply_id: str) -> Self:
        return replace(self, continuation=replace(self.continuation, reply_id=reply_id))

    def read_here(self) -> Self:
        """Return the same Responses request, for a reply that is read with `events_in_lines`."""
        return replace(self, is_read_here=True)

    def framed(self, plan: ReplyPlan) -> ReplyPlan:
        """Return the plan with the framing that the reply's reader needs."""
        if not self.is_read_here:
            return plan
        return structs.replace(plan, delivery=structs.replace(plan.delivery, as_json_lines=True))

    def new_reply_id(self) -> str:
        """Return the id for an attempt's reply, which is a new one unless a client has been told one already."""
        return self.continuation.reply_id or uuid.uuid4().hex

    def bare_plan(self, opened: Opened | None = None) -> ReplyPlan:
        """Return the plan of a reply for which the gateway builds no prompt."""
        return ReplyPlan(self.operation.name, self.new_reply_id(), int(time.time()), self.asked, [0], opened=opened)


class _Named(WireModel):
    model: ModelName


async def read(raw: RawRequest, key: Key, catalog: Catalog) -> Incoming:
    """Parse the body, and add the fields that the route or the gateway's default stands for."""
    operation = raw.operation
    content_type = raw.headers.get("content-type", "")
    form = None
    if operation.takes_form and is_form(content_type):
        form = await compute(raw.is_small, lambda: Form(raw.body, content_type))
        sent = form.fields
    else:
        sent = await compute(raw.is_small, lambda: parse_body(raw.body))

    fields = sent | raw.implied
    names_model = bool(str(fields.get("model") or "").strip())
    if operation.has_default_model and not names_model:
        fields["model"] = catalog.registry.default_for(operation.task, key, fills_code="input_prefix" in fields)
    return Incoming(operation, fields, raw.headers, form, is_large=len(raw.body) > SLICE)


def name_in(fields: Mapping[str, object]) -> str:
    """Return the name of the model that the fields ask for, or raise a 400."""
    return _Named.read({"model": fields.get("model")}).model


def has_upstream(models: Mapping[str, Model]) -> bool:
    return any(isinstance(model, Upstream) for model in models.values())
