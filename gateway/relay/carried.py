"""Settings that mean nothing to a local model, so that no `Conversation` has them, but that an upstream can take."""

from collections.abc import Iterator
from typing import Any

from gateway.conversation import Json
from gateway.preprocess.history import id_within
from gateway.protocols.upstream.draft import Draft, values_at

_OPENAI = ("chat", "responses")
_IN_BOTH = ("user", "metadata", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options")
_TIER = {"chat": "service_tier", "responses": "service_tier", "anthropic": "service_tier", "gemini": "serviceTier"}
_END_USER = {"chat": "safety_identifier", "responses": "safety_identifier", "anthropic": "metadata.user_id"}
# Each row is one setting, with its path in the operations that have it.
_SETTINGS: list[dict[str, str]] = [
    _TIER,
    _END_USER,
    *(dict.fromkeys(_OPENAI, name) for name in _IN_BOTH),
    {"chat": "verbosity", "responses": "text.verbosity"},
    {"chat": "response_format.json_schema.name", "responses": "text.format.name"},
    {"chat": "response_format.json_schema.description", "responses": "text.format.description"},
    {"anthropic": "speed"},
    {"gemini": "labels"},
]
# Each row is one tier. OpenAI's two APIs have the same words.
_TIERS = [
    {"openai": "auto", "anthropic": "auto", "gemini": "unspecified"},
    {"openai": "default", "anthropic": "standard_only", "gemini": "standard"},
    {"openai": "flex", "gemini": "flex"},
    {"openai": "priority", "gemini": "priority"},
]
_LONGEST_END_USER = 64  # at OpenAI


def carry(fields: Json, client: str, draft: Draft, upstream: str) -> None:
    """Puts each setting of the client's `fields` into the upstream's request, or else notes that it was left out."""
    for paths, given in _given(fields, client):
        value = _translated(paths, given, client, upstream)
        path = paths.get(upstream)
        if path and value is not None and _has_place(draft, path):
            draft.put(path, value)
            draft.changes.dropped.discard(paths[client])
        else:
            draft.changes.dropped.add(paths[client])


def _given(fields: Json, client: str) -> Iterator[tuple[dict[str, str], Any]]:
    for paths in _SETTINGS:
        if client in paths and (value := next(values_at(fields, paths[client]), None)):
            yield paths, value


def _translated(paths: dict[str, str], given: Any, client: str, upstream: str) -> Any:
    if client in _OPENAI and upstream in _OPENAI:
        return given
    if paths is _END_USER:
        return id_within(_LONGEST_END_USER, str(given))
    if paths is _TIER:
        for tier in _TIERS:
            if tier.get(_family(client)) == str(given).lower():
                return tier.get(_family(upstream))
        return None
    return given


def _family(operation: str) -> str:
    return "openai" if operation in _OPENAI else operation


def _has_place(draft: Draft, path: str) -> bool:
    """A schema's name has none in plain JSON mode."""
    holder, _, name = path.rpartition(".")
    return name not in ("name", "description") or draft.has(f"{holder}.schema")
