"""This module serves the routes that use a model's tokenizer or template, and run no model."""

import asyncio
from typing import NamedTuple

from deployments.ingress.catalog.catalog import Catalog
from deployments.ingress.catalog.local import GenerativeModel, LocalModel
from deployments.ingress.pipeline.documents import Documents, local_audience
from deployments.ingress.pipeline.fetch_images import expanded, with_loaded_images
from deployments.ingress.pipeline.reply import Headers, JsonReply
from deployments.ingress.pipeline.request import OpenRequest
from deployments.limits.client import LimitsClient
from deployments.util.threads import INLINE_BODY_BYTES, compute
from gateway.access.caller import Caller
from gateway.access.keys import Key
from gateway.conversation import Json, Prompt
from gateway.protocols.common.dropped import dropped_headers
from gateway.protocols.common.old_images import not_shown
from gateway.protocols.common.wire import parse_body
from gateway.protocols.openai import tokens
from gateway.protocols.openai.protocol import CHAT
from gateway.relay.endpoint import Incoming


class _Asked(NamedTuple):
    fields: Json
    model: LocalModel
    is_small: bool
    dropped: frozenset[str] = frozenset()


class Tokenizing:
    def __init__(self, catalog: Catalog, limits: LimitsClient, documents: Documents) -> None:
        self._catalog = catalog
        self._limits = limits
        self._documents = documents

    async def tokenize(self, request: OpenRequest, body: bytes) -> JsonReply:
        asked = await self._read(request, body)
        prompt, headers = await _prompt(request.caller, asked)
        token_ids = await expanded(prompt, asked.model, request.caller.config)
        window = await asked.model.window()
        tokenizer = asked.model.prompts.tokenizer
        result = await compute(asked.is_small, lambda: tokens.tokenize_body(asked.fields, token_ids, tokenizer, window))
        return JsonReply(result, headers)

    async def apply_template(self, request: OpenRequest, body: bytes) -> JsonReply:
        asked = await self._read(request, body)
        prompt, headers = await _prompt(request.caller, asked)
        return JsonReply({"prompt": prompt.text}, headers)

    async def detokenize(self, request: OpenRequest, body: bytes) -> Json:
        fields, model, is_small, _ = await self._read(request, body)
        text = await compute(is_small, lambda: model.prompts.decode(tokens.read_detokenize(fields), "tokens"))
        return tokens.detokenize_body(text)

    async def info(self, key: Key, name: str | None) -> Json:
        prompts = self._catalog.registry.local(name, key).prompts
        source = None
        if prompts.template:
            source = prompts.template.source or None
        return await asyncio.to_thread(tokens.info_body, prompts.tokenizer, source)

    async def _read(self, request: OpenRequest, body: bytes) -> _Asked:
        await self._limits.admit(request.caller, b"")
        is_small = len(body) <= INLINE_BODY_BYTES
        fields = await compute(is_small, lambda: parse_body(body))
        name = tokens.OptionalModel.read(fields).model
        request.note_asked(name)
        model = self._catalog.registry.local(name, request.caller.key)
        request.note_model(model.name)
        incoming = Incoming(CHAT, fields)
        files = await self._documents.find(incoming, is_small)
        if not files:
            return _Asked(fields, model, is_small)
        audience = await local_audience(model, request.caller)
        attached = await self._documents.attach(incoming, files, request.caller, audience)
        incoming = await asyncio.to_thread(attached.for_model, attached.for_guards)
        return _Asked(incoming.fields, model, False, incoming.dropped)


async def _prompt(caller: Caller, asked: _Asked) -> tuple[Prompt, Headers]:
    """Return the prompt, and the headers that name what was left out of it."""
    model = asked.model
    given, dropped = await compute(asked.is_small, lambda: tokens.read_tokenize(asked.fields))
    source = await with_loaded_images(given, model, caller.config.images)
    if isinstance(model, GenerativeModel):
        source = model.chat.with_defaults(source)
    (prompt,) = await compute(asked.is_small, lambda: model.prompts.build(source, salt=caller.key.salted(None)))
    return prompt, dropped_headers(asked.dropped | dropped | not_shown(given, prompt.images))
