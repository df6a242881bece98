"""A client's request as one upstream's, and the plan for its reply."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace
from yarl import URL

from gateway.config.upstreams import UpstreamConfig
from gateway.conversation import Dialogue, Json, ReplyPlan
from gateway.errors import GatewayError
from gateway.protocols import read_conversation, upstream_apis
from gateway.protocols.common.fields import ANY_OBJECT
from gateway.protocols.common.json_slices import dump_in_slices
from gateway.protocols.common.protocol import Operation
from gateway.protocols.common.signed_reasoning import NOBODY, Signer
from gateway.protocols.common.wire import to_json
from gateway.protocols.upstream.draft import Changes, Draft
from gateway.protocols.upstream.format import Call, ReplyOptions, UpstreamApi, bearer
from gateway.protocols.upstream.plan import RelayPlan
from gateway.protocols.upstream.redaction import Redactor
from gateway.protocols.upstream.request import Target, refuse_local_options
from gateway.relay.dialogues import with_plain_tool_names, without_media
from gateway.relay.formats import relay_format
from gateway.relay.multipart import Form
from gateway.relay.refusals import PDF, REASONING, Offer, Refusal, Refusals, offers_in, refusal_in
from gateway.relay.rules import Rules
from gateway.sse.payloads import object_at, objects_at, text_at

_SECRET_PARAMETERS = ("key", "token", "secret", "sig", "code", "pass", "auth")
_UNTRANSLATED = ("user", "safety_identifier", "service_tier", "prompt_cache_key", "metadata")
_HOSTED_TOOL = re.compile(
    r"(?i)web_|file_?search|code_?(interpreter|execution)|image_generation|mcp|google|url_?context"
)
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
    url_at: Callable[[URL], URL]  # from a backend's base URL
    headers: dict[str, str]
    body: bytes
    changes: Changes
    refusal_in: Callable[[GatewayError], Refusal | None] = lambda _: None


class Endpoint:
    def __init__(self, name: str, config: UpstreamConfig, key: str | None, signer: Signer) -> None:
        self.key = key
        self.signer = signer
        self.refusals = Refusals()
        self._config, self._provider, self._known = config, config.provider_name, config.known
        self._apis = [upstream_apis()[each] for each in config.protocols]
        self._model = (config.model or name).removeprefix(self._apis[0].model_prefix)
        self._host = config.urls[0].host or ""
        self._rules = {each: Rules(self._provider, each, self._model) for each in self._direct_operations()}
        named = [*(each for url in config.urls for each in url.query.items()), *config.headers.items()]
        self._secrets = [
            value.removeprefix("Bearer ") for name, value in named if any(map(name.lower().count, _SECRET_PARAMETERS))
        ]

    def passes_through(self, operation: Operation) -> bool:
        """Whether the upstream serves it as it is, with no translation."""
        return operation.name in self._rules

    def prepare(
        self, incoming: Incoming, reply: ReplyPlan, is_shared: bool, without: Collection[str] = ()
    ) -> tuple[Outgoing, RelayPlan]:
        """`reply` has the client's name for the model, and lacks all that the request's other fields decide.

        If that name `is_shared`, other models answer to it too. `without` is what the upstream has just refused.
        """
        api = self._api_for(incoming.operation)
        signer = replace(self.signer, takes_unsigned=False, signs_text=True) if is_shared else self.signer
        target = self._target(NOBODY if REASONING in without else signer)
        plan = RelayPlan(
            reply, api.operation, self._redactor(reply.model), max_bytes=self._config.max_bytes, signer=signer
        )
        if self.passes_through(incoming.operation):
            body, plan = _passed_through(incoming, plan, target)
        else:
            body, plan = self._translated(incoming, plan, target, without)
        url_at = _url_maker(plan.operation, Call(self._model, streams=plan.reply.delivery.stream))
        headers = self._headers(incoming)
        if incoming.form:
            headers["content-type"] = incoming.form.content_type
            return Outgoing(url_at, headers, incoming.form.with_model(self._model), target.changes), plan
        patch = self._config.patch if plan.operation == api.operation else {}
        draft = Draft(body, target.changes, plan.translates, patch)
        offers = self._fit(draft, rules := self._rules[plan.operation], without)
        data = incoming.encode(_patched(draft.body, patch))
        outgoing = Outgoing(
            url_at, headers, data, target.changes, lambda each: refusal_in(each, offers, rules.settings)
        )
        if draft.answer_tool:  # which not every model can be forced to call, so the reply is checked
            plan = replace(plan, answer_tool=draft.answer_tool, reply=replace(plan.reply, schema=ANY_OBJECT.value))
        return outgoing, plan

    def prepare_count(self, incoming: Incoming, reply: ReplyPlan) -> tuple[Outgoing, RelayPlan]:
        if not self.passes_through(incoming.operation):
            message = f"The model '{reply.model}' is relayed to another protocol, so its tokens cannot be counted."
            raise GatewayError(message, code="unsupported_parameter", param="model")
        name, target = incoming.operation.name, self._target(self.signer)
        draft = Draft(relay_format(name).pass_through(incoming.fields, target), target.changes, False, {})
        self._rules[name].apply(draft, refuses=False)
        url_at = _url_maker(name, Call(self._model, counts_tokens=True))
        plan = RelayPlan(reply, name, self._redactor(reply.model), counts_tokens=True)
        return Outgoing(url_at, self._headers(incoming), incoming.encode(draft.body), target.changes), plan

    def _translated(
        self, incoming: Incoming, plan: RelayPlan, target: Target, without: Collection[str]
    ) -> tuple[Json, RelayPlan]:
        operation, write = incoming.operation, relay_format(plan.operation).write_request
        is_translatable = operation.relay and operation.relay.write_request
        conversation = read_conversation(operation, incoming.fields, keeps_pdfs=True) if is_translatable else None
        if not (write and conversation and isinstance(dialogue := conversation.input, Dialogue)):
            message = f"The model '{plan.reply.model}' is relayed to an upstream that does not have this route."
            raise GatewayError(message, 400, "unsupported_route", "model")
        refuse_local_options(conversation, dialogue)
        target.changes.dropped.update(dialogue.template_kwargs.keys() & {"verbosity"})
        sent = without_media(dialogue, self._rules[plan.operation].lacks | ({PDF} & {*without}), target.changes)
        body = write(conversation, with_plain_tool_names(sent) if self._provider else sent, target)
        target.changes.dropped.update(_left_behind(incoming.fields, body))
        return body, replace(
            plan,
            reply=replace(plan.reply, delivery=replace(conversation.delivery, running_usage=False), n=conversation.n),
            translates=True,
            tools=[replace(tool, description=None, parameters=None, text_grammar=None) for tool in dialogue.tools],
            used_call_ids=[call.id for message in dialogue.messages for call in message.tool_calls],
        )

    def _fit(self, draft: Draft, rules: Rules, without: Collection[str]) -> list[Offer]:
        """Returns the optional settings that are left."""
        rules.apply(draft, refuses=draft.is_translated or self._config.provider is not None)
        kept = rules.settings.limits if self._config.max_output_tokens else ()  # they hold the operator's cap
        offers = [each for each in offers_in(draft, rules.settings) if each.path not in kept]
        if refused := self.refusals.among(offers) | {each.path for each in offers if each.path in without}:
            for path in refused:
                draft.drop(path)
            rules.apply(draft, refuses=False)  # other settings may depend on those
            for path in refused:
                draft.drop(path)
        return [each for each in offers if draft.has(each.path)]

    def _direct_operations(self) -> set[str]:
        return {name for api in self._apis for name in (api.operation, *api.also_serves)}

    def _api_for(self, operation: Operation) -> UpstreamApi:
        return next((each for each in self._apis if each.operation == operation.name), self._apis[0])

    def _target(self, signer: Signer) -> Target:
        return Target(self._model, self._host, self._config.max_output_tokens, self._known.usual_output_tokens, signer)

    def _redactor(self, alias: str) -> Redactor:
        return Redactor(alias, self._model, [each for each in [self.key, *self._secrets] if each])

    def _headers(self, incoming: Incoming) -> dict[str, str]:
        operation, configured = incoming.operation, self._config.headers
        names = operation.relay.client_headers if operation.relay and self.passes_through(operation) else ()
        passed = {name: incoming.headers[name] for name in names if name in incoming.headers}
        betas = {name: f"{configured[name]},{passed[name]}" for name in passed.keys() & configured if "beta" in name}
        return _HEADERS | self._key_headers(self._api_for(operation)) | passed | configured | betas

    def _key_headers(self, api: UpstreamApi) -> dict[str, str]:
        """Azure and Google take either a key or an access token, in different headers."""
        key, kind = self.key or "", self._known.credentials
        if kind == "azure" and api.headers is bearer and key and not key.startswith("eyJ"):
            return {"api-key": key}
        return bearer(key) if kind == "google" and key.startswith("ya29.") else api.headers(self.key)


def _left_behind(fields: Json, body: Json) -> list[str]:
    """What a translation has no place for. A hosted tool is one that the client's own provider would run."""
    kinds = (text_at(each, "type") or next(iter(each), "") for each in objects_at(fields, "tools"))
    hosted = ["hosted tools"] * any(_HOSTED_TOOL.match(kind) for kind in kinds)
    return [name for name in _UNTRANSLATED if fields.get(name) and name not in body] + hosted


def _url_maker(operation: str, call: Call) -> Callable[[URL], URL]:
    return lambda base: relay_format(operation).url(base, call)


def _passed_through(incoming: Incoming, plan: RelayPlan, target: Target) -> tuple[Json, RelayPlan]:
    """With every field that we do not know."""
    name, options = incoming.operation.name, ReplyOptions.read(incoming.fields)
    format = relay_format(name)
    if not format.can_stream:
        options = options.model_copy(update={"stream": False})
    reply = format.plan_reply(plan.reply, options, incoming.fields)
    body = format.limit_output(format.pass_through(incoming.fields, target), target)
    hides_usage = format.hides_usage(incoming.fields)
    return body, replace(
        plan, reply=reply, operation=name, encoding_format=options.encoding_format, hides_usage=hides_usage
    )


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
