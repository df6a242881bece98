"""A client's request as one upstream's, and the plan for its reply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace
from pydantic import Field
from yarl import URL

from gateway.config.upstreams import UpstreamConfig
from gateway.conversation import Conversation, Delivery, Dialogue, Json, ReplyPlan
from gateway.errors import GatewayError, invalid, unsupported
from gateway.protocols import PROTOCOLS
from gateway.protocols.anthropic import upstream_request as anthropic
from gateway.protocols.common.wire import WireModel, to_json
from gateway.protocols.gemini import upstream_request as gemini
from gateway.protocols.openai import upstream_request as chat
from gateway.protocols.openai.options import MAX_CHOICES
from gateway.protocols.responses import upstream_request as responses
from gateway.protocols.upstream.plan import RelayPlan
from gateway.protocols.upstream.redaction import Redactor
from gateway.protocols.upstream.request import Target
from gateway.relay import passthrough_request as same
from gateway.relay.multipart import Form
from gateway.sse.payloads import object_at

# What an `openai-*` upstream serves, under its base URL.
_OPENAI_PATHS = {
    "chat": "chat/completions",
    "responses": "responses",
    "completions": "completions",
    "embeddings": "embeddings",
    "rerank": "rerank",
    "images": "images/generations",
    "image_edits": "images/edits",
}
_WRITERS: dict[str, Callable[[Conversation, Dialogue, Target], Json]] = {
    "chat": chat.write,
    "responses": responses.write,
    "anthropic": anthropic.write,
    "gemini": gemini.write,
}
# The only headers of a client's that go upstream.
_CLIENT_HEADERS = {"anthropic": ("anthropic-version", "anthropic-beta"), "responses": ("openai-beta",)}
_SECRET_PARAMETERS = ("key", "token", "secret", "sig", "code", "pass", "auth")


@dataclass(frozen=True, slots=True)
class Incoming:
    kind: str  # of one of MODEL_ROUTES
    fields: Json
    headers: Mapping[str, str] = field(default_factory=dict)
    form: Form | None = None


@dataclass(frozen=True, slots=True, repr=False)
class Outgoing:
    url: URL
    headers: dict[str, str]
    body: bytes


class _Options(WireModel):
    """All that is read of a request that stays in its protocol."""

    stream: bool = False
    alt: Literal["sse", "json"] = "sse"
    n: int = Field(1, ge=1, le=128)
    encoding_format: str = "float"
    background: bool = False


class Endpoint:
    def __init__(self, name: str, config: UpstreamConfig, key: str | None) -> None:
        self.protocol = config.protocol.removeprefix("openai-")
        self.base = URL(config.base_url)
        self._config = config
        self._key = key
        model = config.model or name
        model = model.removeprefix("models/") if self.protocol == "gemini" else model
        self._target = Target(model, self.base.host or "", config.max_output_tokens)
        in_url = [value for name, value in self.base.query.items() if any(map(name.lower().count, _SECRET_PARAMETERS))]
        self._secrets = [secret for secret in [key, *in_url] if secret]

    def keeps(self, kind: str) -> bool:
        """Whether such a request goes up in its own protocol."""
        is_plain = kind in _OPENAI_PATHS and kind not in _WRITERS
        return kind == self.protocol or (is_plain and self._config.protocol.startswith("openai-"))

    def prepare(self, incoming: Incoming, reply: ReplyPlan, is_mixed: bool) -> tuple[Outgoing, RelayPlan]:
        """`reply` has the client's name for the model, and lacks all that the request's other fields decide."""
        plan = RelayPlan(reply, self.protocol, self._redactor(reply.model), max_bytes=self._config.max_bytes)
        body, plan = (
            self._kept(incoming, plan, is_mixed)
            if self.keeps(incoming.kind)
            else self._across(incoming, plan, is_mixed)
        )
        url, headers = self._url(plan.dialect, plan.reply.delivery.stream), self._headers(incoming)
        if incoming.form:
            headers["content-type"] = incoming.form.content_type
            return Outgoing(url, headers, incoming.form.with_model(self._target.model)), plan
        patched = _patched(body, self._config.patch) if plan.dialect in _WRITERS else body
        return Outgoing(url, headers, to_json(patched)), plan

    def prepare_count(self, incoming: Incoming, reply: ReplyPlan) -> tuple[Outgoing, RelayPlan]:
        if incoming.kind != self.protocol:
            message = f"The model '{reply.model}' is relayed to another protocol, so its tokens cannot be counted."
            raise GatewayError(message, code="unsupported_parameter", param="model")
        body = to_json(same.write(incoming.kind, incoming.fields, self._target, is_mixed=False))
        url = self._url(incoming.kind, counts=True)
        return Outgoing(url, self._headers(incoming), body), RelayPlan(reply, "count", self._redactor(reply.model))

    def _kept(self, incoming: Incoming, plan: RelayPlan, is_mixed: bool) -> tuple[Json, RelayPlan]:
        kind, manner = incoming.kind, _Options.read(incoming.fields)
        if kind == "responses" and manner.background:
            raise unsupported("background")
        streams = manner.stream and kind not in ("embeddings", "rerank")
        delivery = Delivery(
            streams, stream_usage=True, as_json_array=streams and kind == "gemini" and manner.alt == "json"
        )
        prompt = incoming.fields.get("prompt") if kind == "completions" else None
        prompts = len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1
        n = manner.n if kind in ("chat", "completions") else 1
        if prompts * n > MAX_CHOICES:
            raise invalid("prompt", f"the number of prompts times 'n' may be at most {MAX_CHOICES}")
        reply = replace(plan.reply, delivery=delivery, n=n, prompt_lengths=[0] * prompts)
        body = same.limited(kind, same.write(kind, incoming.fields, self._target, is_mixed), self._target)
        return body, replace(plan, reply=reply, dialect=kind, encoding_format=manner.encoding_format)

    def _across(self, incoming: Incoming, plan: RelayPlan, is_mixed: bool) -> tuple[Json, RelayPlan]:
        conversation = PROTOCOLS[incoming.kind].read(incoming.fields) if incoming.kind in _WRITERS else None
        if conversation is None or not isinstance(dialogue := conversation.input, Dialogue):
            message = (
                f"The model '{plan.reply.model}' is relayed to the protocol {self.protocol}, which lacks this route."
            )
            raise GatewayError(message, 400, "unsupported_route", "model")
        if is_mixed and self.protocol == "responses":  # OpenAI refuses reasoning that is not its own
            dialogue = replace(dialogue, messages=[replace(each, reasoning=None) for each in dialogue.messages])
        return _WRITERS[self.protocol](conversation, dialogue, self._target), replace(
            plan,
            reply=replace(plan.reply, delivery=conversation.delivery, n=conversation.n),
            translates=True,
            tools=[replace(tool, description=None, parameters=None) for tool in dialogue.tools],
            used_call_ids=[call.id for message in dialogue.messages for call in message.tool_calls],
        )

    def _redactor(self, alias: str) -> Redactor:
        return Redactor(alias, self._target.model, self._secrets)

    def _url(self, dialect: str, streams: bool = False, counts: bool = False) -> URL:
        root, query = self.base.path.rstrip("/"), self.base.query.copy()
        if dialect == "anthropic":
            path = f"{root.removesuffix('/v1')}/v1/messages{'/count_tokens' * counts}"
        elif dialect == "gemini":
            method = "countTokens" if counts else "streamGenerateContent" if streams else "generateContent"
            root = root if root.endswith(("/v1", "/v1beta", "/v1alpha")) else f"{root}/v1beta"
            path = f"{root}/models/{self._target.model}:{method}"
            query.update({"alt": "sse"} if streams else {})
        else:
            path = f"{root}/{_OPENAI_PATHS[dialect]}{'/input_tokens' * counts}"
        return self.base.with_path(path).with_query(query)

    def _headers(self, incoming: Incoming) -> dict[str, str]:
        # A compressor on the way would hold events back.
        headers = {"content-type": "application/json", "accept-encoding": "identity", "user-agent": "raygate"}
        if self.protocol == "anthropic":
            headers["anthropic-version"] = "2023-06-01"
        if self._key and self.protocol == "gemini":
            headers["x-goog-api-key"] = self._key
        elif self._key:
            # Anthropic reads either, and its imitators only one or the other.
            headers |= {"authorization": f"Bearer {self._key}"} | (
                {"x-api-key": self._key} if self.protocol == "anthropic" else {}
            )
        names = _CLIENT_HEADERS.get(incoming.kind, ()) if incoming.kind == self.protocol else ()
        return headers | {name: incoming.headers[name] for name in names if name in incoming.headers}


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
