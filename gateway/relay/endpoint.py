"""A client's request as one upstream's, and the plan for its reply."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace
from yarl import URL

from gateway.config.upstreams import UpstreamConfig
from gateway.conversation import Dialogue, Json, ReplyPlan
from gateway.errors import GatewayError
from gateway.protocols import read_conversation, upstream_apis
from gateway.protocols.common.json_slices import dump_in_slices
from gateway.protocols.common.protocol import Operation
from gateway.protocols.common.wire import to_json
from gateway.protocols.upstream.format import Call, ReplyOptions
from gateway.protocols.upstream.plan import RelayPlan
from gateway.protocols.upstream.redaction import Redactor
from gateway.protocols.upstream.request import Target, refuse_local_options
from gateway.relay.formats import relay_format
from gateway.relay.multipart import Form
from gateway.sse.payloads import object_at

_SECRET_PARAMETERS = ("key", "token", "secret", "sig", "code", "pass", "auth")
# A compressor on the way would hold events back.
_HEADERS = {"content-type": "application/json", "accept-encoding": "identity", "user-agent": "raygate"}


@dataclass(frozen=True, slots=True)
class Incoming:
    """What a client has sent to a route that runs a model."""

    operation: Operation
    fields: Json
    headers: Mapping[str, str] = field(default_factory=dict)
    form: Form | None = None
    is_large: bool = False

    def encode(self, body: Json) -> bytes:
        """`body` is made from its fields."""
        return dump_in_slices(body) if self.is_large else to_json(body)


@dataclass(frozen=True, slots=True, repr=False)
class Outgoing:
    url: URL
    headers: dict[str, str]
    body: bytes


class Endpoint:
    def __init__(self, name: str, config: UpstreamConfig, key: str | None) -> None:
        self.base = URL(config.base_url)
        self._api = upstream_apis()[config.protocol]
        self._config = config
        self._key = key
        model = (config.model or name).removeprefix(self._api.model_prefix)
        self._target = Target(model, self.base.host or "", config.max_output_tokens)
        in_url = [value for name, value in self.base.query.items() if any(map(name.lower().count, _SECRET_PARAMETERS))]
        self._secrets = [secret for secret in [key, *in_url] if secret]

    def passes_through(self, operation: Operation) -> bool:
        """Whether the upstream serves it as it is, with no translation."""
        return operation.name == self._api.operation or operation.name in self._api.also_serves

    def prepare(self, incoming: Incoming, reply: ReplyPlan, has_fallbacks: bool) -> tuple[Outgoing, RelayPlan]:
        """`reply` has the client's name for the model, and lacks all that the request's other fields decide.

        `has_fallbacks` says that other models answer to that name too.
        """
        plan = RelayPlan(reply, self._api.operation, self._redactor(reply.model), max_bytes=self._config.max_bytes)
        write = self._passed_through if self.passes_through(incoming.operation) else self._translated
        body, plan = write(incoming, plan, has_fallbacks)
        format = relay_format(plan.operation)
        url = format.url(self.base, Call(self._target.model, streams=plan.reply.delivery.stream))
        headers = self._headers(incoming)
        if incoming.form:
            headers["content-type"] = incoming.form.content_type
            return Outgoing(url, headers, incoming.form.with_model(self._target.model)), plan
        patched = _patched(body, self._config.patch) if plan.operation == self._api.operation else body
        return Outgoing(url, headers, incoming.encode(patched)), plan

    def prepare_count(self, incoming: Incoming, reply: ReplyPlan) -> tuple[Outgoing, RelayPlan]:
        if not self.passes_through(incoming.operation):
            message = f"The model '{reply.model}' is relayed to another protocol, so its tokens cannot be counted."
            raise GatewayError(message, code="unsupported_parameter", param="model")
        format = relay_format(incoming.operation.name)
        body = incoming.encode(format.pass_through(incoming.fields, self._target, False))
        url = format.url(self.base, Call(self._target.model, counts_tokens=True))
        plan = RelayPlan(reply, incoming.operation.name, self._redactor(reply.model), counts_tokens=True)
        return Outgoing(url, self._headers(incoming), body), plan

    def _passed_through(self, incoming: Incoming, plan: RelayPlan, has_fallbacks: bool) -> tuple[Json, RelayPlan]:
        """With every field that we do not know."""
        name, options = incoming.operation.name, ReplyOptions.read(incoming.fields)
        format = relay_format(name)
        if not format.can_stream:
            options = options.model_copy(update={"stream": False})
        reply = format.plan_reply(plan.reply, options, incoming.fields)
        body = format.limit_output(format.pass_through(incoming.fields, self._target, has_fallbacks), self._target)
        return body, replace(plan, reply=reply, operation=name, encoding_format=options.encoding_format)

    def _translated(self, incoming: Incoming, plan: RelayPlan, has_fallbacks: bool) -> tuple[Json, RelayPlan]:
        operation, write = incoming.operation, relay_format(self._api.operation).write_request
        is_translatable = operation.relay and operation.relay.write_request
        conversation = read_conversation(operation, incoming.fields) if is_translatable else None
        if not (write and conversation and isinstance(dialogue := conversation.input, Dialogue)):
            message = f"The model '{plan.reply.model}' is relayed to an upstream that does not have this route."
            raise GatewayError(message, 400, "unsupported_route", "model")
        refuse_local_options(conversation, dialogue)
        if has_fallbacks and self._api.refuses_foreign_reasoning:
            dialogue = replace(dialogue, messages=[replace(each, reasoning=None) for each in dialogue.messages])
        return write(conversation, dialogue, self._target), replace(
            plan,
            reply=replace(plan.reply, delivery=replace(conversation.delivery, running_usage=False), n=conversation.n),
            translates=True,
            tools=[replace(tool, description=None, parameters=None, text_grammar=None) for tool in dialogue.tools],
            used_call_ids=[call.id for message in dialogue.messages for call in message.tool_calls],
        )

    def _redactor(self, alias: str) -> Redactor:
        return Redactor(alias, self._target.model, self._secrets)

    def _headers(self, incoming: Incoming) -> dict[str, str]:
        operation = incoming.operation
        names = operation.relay.client_headers if operation.relay and self.passes_through(operation) else ()
        passed = {name: incoming.headers[name] for name in names if name in incoming.headers}
        return _HEADERS | self._api.headers(self._key) | passed


def _patched(body: Json, patch: Mapping[str, Any]) -> Json:
    """JSON Merge Patch: an object is merged, null removes, and anything else replaces."""
    patched = dict(body)
    for name, value in patch.items():
        if isinstance(value, dict):
            value = _patched(object_at(body, name), value) or None
        if value is None:
            patched.pop(name, None)
        else:
            patched[name] = value
    return patched
