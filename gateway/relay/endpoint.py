"""An endpoint turns a client's request into one upstream's, and makes the plan for its reply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace
from yarl import URL

from gateway.access.keys import ANYONE, Key
from gateway.access.token_estimate import estimate_tokens
from gateway.config.upstreams import UpstreamConfig
from gateway.conversation import Conversation, Dialogue, Json, ReplyPlan
from gateway.errors import GatewayError
from gateway.protocols import operation_named, upstream_apis
from gateway.protocols.common.fields import ANY_OBJECT
from gateway.protocols.common.json_slices import dump_in_slices
from gateway.protocols.common.protocol import Operation
from gateway.protocols.common.signed_reasoning import NOBODY, UNSIGNED, Signer
from gateway.protocols.common.wire import json_text, to_json
from gateway.protocols.upstream.draft import Changes, Draft, values_at
from gateway.protocols.upstream.format import Call, ReplyOptions, UpstreamApi
from gateway.protocols.upstream.media import without_media
from gateway.protocols.upstream.plan import RelayPlan
from gateway.protocols.upstream.redaction import Redactor
from gateway.protocols.upstream.request import Target
from gateway.relay import counting, translation
from gateway.relay.carried import carry
from gateway.relay.formats import relay_format
from gateway.relay.headers import headers_for, secrets_in
from gateway.relay.multipart import Form
from gateway.relay.output import Output, hold_to, output_of
from gateway.relay.privacy import Reach, reach_of, reach_of_form, separate_cache
from gateway.relay.refusals import PDF, REASONING, Offer, Refusal, Refusals, offers_in, refusal_in
from gateway.relay.rules import Rules
from gateway.sse.payloads import object_at

_CACHE_KEY = "prompt_cache_key"

# This has the path of each setting that an upstream has refused. An output limit has the value to lower it to, and
# any other setting has None.
Refused = Mapping[str, int | None]
_NOTHING: Refused = {}


@dataclass(frozen=True, slots=True)
class Incoming:
    """This is what a client has sent to a route that runs a model."""

    operation: Operation
    fields: Json
    headers: Mapping[str, str] = field(default_factory=dict)
    form: Form | None = None
    is_large: bool = False
    dropped: frozenset[str] = frozenset()  # the places of what has been left out of it already
    key: Key = ANYONE
    keeps_no_copy: bool = False  # the gateway has the history, so the upstream is told to store nothing
    is_for_other_maker: bool = False  # the upstream is a fallback, and did not write the history

    def encode(self, body: Json) -> bytes:
        """Encode a body that is made from these fields."""
        if self.is_large:
            return dump_in_slices(body)
        return to_json(body)


@dataclass(frozen=True, slots=True, repr=False)
class Outgoing:
    """This is a request that is ready for any of an upstream's backends. It has no repr, since it holds the key."""

    url_at: Callable[[URL], URL]  # it gives the full URL for a backend's base URL
    headers: dict[str, str]
    body: bytes
    changes: Changes
    reach: Reach = field(default_factory=Reach, kw_only=True)
    refusal_in: Callable[[GatewayError], Refusal | None] = lambda _: None
    output: Output = field(default_factory=Output)


class Endpoint:
    """The ingress has one endpoint for each upstream. It computes requests, and sends none."""

    def __init__(self, name: str, config: UpstreamConfig, key: str | None, signer: Signer) -> None:
        self.key = key
        self.signer = signer
        self.refusals = Refusals()
        self._config = config
        self._provider = config.provider_name
        self._known = config.known
        self._secrets = secrets_in(config)
        self._host = config.urls[0].host or ""

        self._apis = [upstream_apis()[protocol] for protocol in config.protocols]
        self._default_api = self._apis[0]
        self._model = (config.model or name).removeprefix(self._default_api.model_prefix)

        self._rules: dict[str, Rules] = {}  # for each operation that the upstream serves
        for api in self._apis:
            for operation in (api.operation, *api.also_serves):
                self._rules[operation] = Rules(self._provider, operation, self._model)

    def passes_through(self, operation: Operation) -> bool:
        """Return whether the upstream serves the operation as it is, with no translation."""
        return operation.name in self._rules

    def takes_pdfs(self, operation: Operation) -> bool:
        rules = self._rules.get(operation.name) or self._rules[self._default_api.operation]
        return PDF not in rules.lacks

    def prepare(
        self,
        incoming: Incoming,
        reply: ReplyPlan,
        is_shared: bool,
        refused: Refused = _NOTHING,
        limit: int | None = None,
    ) -> tuple[Outgoing, RelayPlan]:
        """Return the upstream's request, and the plan for its reply.

        `reply` has the client's name for the model, and lacks all that the request's other fields decide. If that name
        `is_shared`, other models answer to it too. `limit` is the most output that a budget allows.
        """
        signer = self._signer_for(incoming, is_shared)
        plan = self._plan(incoming, reply, signer)
        # With NOBODY as the signer, none of the history's reasoning goes up.
        target = self._target(NOBODY if REASONING in refused else signer, limit)
        target.changes.dropped.update(incoming.dropped)

        conversation = None
        if self.passes_through(incoming.operation):
            draft, plan = self._passed_through(incoming, plan, target, refused)
            thoughts_given = _thoughts_in(incoming.fields, plan.operation)
        else:
            conversation, dialogue = translation.read_for(plan, incoming.operation, incoming.fields)
            draft = self._translated(incoming, conversation, dialogue, plan.operation, target, refused)
            plan = translation.planned(plan, conversation, dialogue)
            thoughts_given = len([message for message in dialogue.messages if message.reasoning])

        if incoming.form:
            return self._outgoing_form(incoming, incoming.form, draft, plan), plan

        offers = self._fit(draft, self._rules[plan.operation], refused, limit)
        separate_cache(draft, self._known.cache_salts.get(plan.operation), incoming.key)
        if thoughts_given and _thoughts_in(draft.body, plan.operation) < thoughts_given:
            draft.changes.dropped.add(REASONING)

        outgoing = self._outgoing_json(incoming, draft, plan, offers)
        plan = replace(plan, tool_names=draft.tool_names, prompt_estimate=estimate_tokens(outgoing.body))
        return outgoing, _with_checks(plan, draft, conversation)

    def prepare_count(
        self, incoming: Incoming, reply: ReplyPlan, refused: Refused = _NOTHING
    ) -> tuple[Outgoing, RelayPlan]:
        """Return the request for a count of tokens, and the plan for its reply.

        If the upstream's protocol has no such route, the plan's `counts_tokens` is false, and its estimate must do.
        """
        target = self._target(self.signer)
        target.changes.dropped.update(incoming.dropped)
        plan = self._plan(incoming, reply, self.signer)
        format = relay_format(plan.operation)

        if self.passes_through(incoming.operation):
            body = format.pass_through(format.unwrap_count(incoming.fields), target)
            draft = Draft(body, target.changes, is_translated=False, patch=self._config.patch)
            self._leave_out_media(draft, plan.operation, refused)
        else:
            conversation, dialogue = translation.read_for(plan, incoming.operation, incoming.fields)
            draft = self._translated(incoming, conversation, dialogue, plan.operation, target, refused)
        self._rules[plan.operation].apply(draft, refuses=False)

        patch = {name: value for name, value in draft.patch.items() if name not in refused}
        body = _patched(counting.for_counting(draft.body), patch)
        if not self._known.counts_bare:
            body = format.wrap_count(body, self._model)

        outgoing = Outgoing(
            url_at=_url_maker(plan.operation, Call(self._model, counts_tokens=True)),
            headers=self._headers(incoming),
            body=incoming.encode(body),
            changes=draft.changes,
            reach=self._reach(incoming, draft),
            refusal_in=lambda error: counting.refusal_of_patch(error, patch),
        )
        has_route = operation_named(plan.operation).counting is not None
        return outgoing, replace(plan, counts_tokens=has_route, prompt_estimate=estimate_tokens(outgoing.body))

    # What a request starts from

    def _signer_for(self, incoming: Incoming, is_shared: bool) -> Signer:
        signer = replace(self.signer, stands_in=incoming.is_for_other_maker)
        if is_shared:
            return replace(signer, takes_unsigned=False, signs_text=True)
        return signer

    def _plan(self, incoming: Incoming, reply: ReplyPlan, signer: Signer) -> RelayPlan:
        operation = self._default_api.operation
        if self.passes_through(incoming.operation):
            operation = incoming.operation.name
        secrets = [secret for secret in (self.key, *self._secrets) if secret]
        redactor = Redactor(reply.model, self._model, secrets)
        return RelayPlan(reply, operation, redactor, max_bytes=self._config.max_bytes, signer=signer)

    def _target(self, signer: Signer, limit: int | None = None) -> Target:
        caps = [cap for cap in (self._config.max_output_tokens, limit) if cap]
        return Target(self._model, self._host, min(caps, default=None), self._known.usual_output_tokens, signer)

    # The draft of its body

    def _passed_through(
        self, incoming: Incoming, plan: RelayPlan, target: Target, refused: Refused
    ) -> tuple[Draft, RelayPlan]:
        """Draft a request in the client's own protocol. It keeps every field that we do not know."""
        fields = incoming.fields
        format = relay_format(plan.operation)
        options = ReplyOptions.read(fields)
        if not format.can_stream:
            options = options.model_copy(update={"stream": False})
        reply = format.plan_reply(plan.reply, options, fields)

        body = format.limit_output(format.pass_through(fields, target), target)
        draft = Draft(body, target.changes, is_translated=False, patch=self._config.patch)
        self._leave_out_media(draft, plan.operation, refused)

        # A response repeats these two settings, and its client must see its own values there and not ours.
        lineage = dict(plan.lineage)
        if incoming.keeps_no_copy:
            draft.put("store", False)
            lineage["store"] = fields.get("store") is not False
        salts_cache_key = incoming.key.owner and self._known.cache_salts.get(plan.operation) == _CACHE_KEY
        if incoming.operation.is_stored and salts_cache_key:
            lineage[_CACHE_KEY] = fields.get(_CACHE_KEY)

        return draft, replace(
            plan,
            reply=reply,
            lineage=lineage,
            encoding_format=options.encoding_format,
            hides_usage=format.hides_usage(fields),
            used_call_ids=_call_ids_in(body, format.call_id_path),
        )

    def _leave_out_media(self, draft: Draft, operation: str, refused: Refused) -> None:
        lacks = self._rules[operation].lacks & {"image", PDF}
        if lacks or PDF in refused:
            without_media(draft, lacks, refused.keys() & {PDF})

    def _translated(
        self,
        incoming: Incoming,
        conversation: Conversation,
        dialogue: Dialogue,
        operation: str,
        target: Target,
        refused: Refused,
    ) -> Draft:
        """Draft a request in the upstream's protocol, and note all that it loses."""
        write = relay_format(operation).write_request
        assert write, "the conversation was read for an operation that can write it"
        lacks = self._rules[operation].lacks

        target.changes.dropped.update(translation.left_behind(conversation, dialogue))
        if object_at(incoming.fields, "chat_template_kwargs").get("verbosity"):
            target.changes.dropped.add("chat_template_kwargs.verbosity")

        dialogue = translation.with_readable_media(dialogue, lacks, refused.keys() & {PDF}, target.changes)
        if self._provider:
            dialogue = translation.with_plain_tool_names(dialogue)
        if "stop" in lacks:  # the gateway cuts the text instead
            conversation = replace(conversation, delivery=replace(conversation.delivery, stop=[]))

        body = write(conversation, dialogue, target)
        draft = Draft(body, target.changes, is_translated=True, patch=self._config.patch)
        carry(incoming.fields, incoming.operation.name, draft, operation)
        return draft

    def _fit(self, draft: Draft, rules: Rules, refused: Refused, limit: int | None) -> list[Offer]:
        """Fit a draft to a budget's limit, its provider's rules, and what the upstream has refused.

        Return the optional settings that are left in it.
        """
        if limit is not None:
            hold_to(limit, draft, rules.settings)
        rules.apply(draft, refuses=draft.is_translated or self._config.provider is not None)

        offers = offers_in(draft, rules.settings)
        remembered = self.refusals.among(offers)
        just_refused = {offer.path: refused[offer.path] for offer in offers if offer.path in refused}
        changes = remembered | just_refused
        if changes:
            _give_way(draft, changes)
            rules.apply(draft, refuses=False)  # other settings may depend on those
            _give_way(draft, changes)  # the rules may have put some back
            draft.changes.dropped.difference_update(rules.settings.stops)  # the gateway cuts the text instead

        left = []
        for offer in offers:
            if not draft.has(offer.path):
                continue
            if offer.path in rules.settings.limits:
                left.append(_with_limit(offer, draft))
            else:
                left.append(offer)
        return left

    # The finished request

    def _outgoing_json(self, incoming: Incoming, draft: Draft, plan: RelayPlan, offers: list[Offer]) -> Outgoing:
        settings = self._rules[plan.operation].settings
        is_capped = self._config.max_output_tokens is not None
        body = _patched(draft.body, draft.patch)
        return Outgoing(
            url_at=_url_maker(plan.operation, Call(self._model, streams=plan.reply.delivery.stream)),
            headers=self._headers(incoming),
            body=incoming.encode(body),
            changes=draft.changes,
            reach=self._reach(incoming, draft),
            refusal_in=lambda error: refusal_in(error, offers, settings, is_capped),
            output=output_of(body, settings),
        )

    def _outgoing_form(self, incoming: Incoming, form: Form, draft: Draft, plan: RelayPlan) -> Outgoing:
        return Outgoing(
            url_at=_url_maker(plan.operation, Call(self._model, streams=plan.reply.delivery.stream)),
            headers=self._headers(incoming) | {"content-type": form.content_type},
            body=form.with_model(self._model, draft.patch),
            changes=draft.changes,
            reach=reach_of_form(form),
        )

    def _headers(self, incoming: Incoming) -> dict[str, str]:
        operation = incoming.operation
        from_client = {}
        if operation.relay and self.passes_through(operation):
            names = operation.relay.client_headers
            from_client = {name: incoming.headers[name] for name in names if name in incoming.headers}
        return headers_for(self._config, self._api_for(operation), self.key, from_client)

    def _api_for(self, operation: Operation) -> UpstreamApi:
        for api in self._apis:
            if api.operation == operation.name:
                return api
        return self._default_api

    def _reach(self, incoming: Incoming, draft: Draft) -> Reach:
        has_inputs_only = incoming.operation.task in ("embed", "rerank")
        if incoming.key.owner is None or self._config.shared_account or has_inputs_only:
            return Reach()
        return reach_of(draft.body, _patched(draft.body, draft.patch))


def _give_way(draft: Draft, changes: Refused) -> None:
    for path, limit in changes.items():
        if limit is None:
            draft.drop(path)
        else:
            draft.change(path, limit)


def _with_limit(offer: Offer, draft: Draft) -> Offer:
    limit = draft.get(offer.path)
    if type(limit) is not int:
        return offer
    return offer._replace(limit=limit)


def _call_ids_in(body: Json, path: str) -> list[str]:
    if not path or body.get("previous_response_id") or body.get("conversation"):
        return []  # an upstream that keeps the history itself would not know a new id
    return [id for id in values_at(body, path) if isinstance(id, str)]


def _thoughts_in(body: Json, operation: str) -> int:
    """Return how many of the history's turns have their reasoning."""
    most = 0
    for path in relay_format(operation).reasoning_paths:
        thoughts = [value for value in values_at(body, path) if value not in (None, "", UNSIGNED)]
        most = max(most, len(thoughts))
    return most


def _with_checks(plan: RelayPlan, draft: Draft, conversation: Conversation | None) -> RelayPlan:
    """Have the reply checked against the schemas that its upstream cannot be held to."""
    reply = plan.reply
    if draft.checks_schemas and conversation and isinstance(conversation.input, Dialogue):
        strict_tools = [tool for tool in conversation.input.tools if tool.strict and tool.parameters]
        call_schemas = {(tool.namespace, tool.name): json_text(tool.parameters) for tool in strict_tools}
        schema = None
        if conversation.constraint:
            schema = conversation.constraint.value
        reply = replace(reply, schema=schema, call_schemas=call_schemas)
    if draft.answer_tool:  # not every model can be forced to call it
        reply = replace(reply, schema=ANY_OBJECT.value)
    return replace(plan, reply=reply, answer_tool=draft.answer_tool)


def _url_maker(operation: str, call: Call) -> Callable[[URL], URL]:
    return lambda base: relay_format(operation).url(base, call)


def _patched(body: Json, patch: Mapping[str, Any]) -> Json:
    """Apply a JSON Merge Patch: an object is merged, null removes, and anything else replaces."""
    patched = dict(body)
    for name, value in patch.items():
        if isinstance(value, dict):
            value = _patched(object_at(body, name), value) or None  # an object that is left empty goes too
        if value is None:
            patched.pop(name, None)
        else:
            patched[name] = value
    return patched
