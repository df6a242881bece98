"""This module checks whether finished JSON keeps to its schema.

A grammar is not enough for that, since a stop string or a parser can still spoil the JSON.
"""

import json
import sys
import time
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import jsonschema_rs
import orjson

from gateway.errors import UnusableSchema
from gateway.schemas.nullable import without_nullable
from gateway.validation import dotted

PATTERN_OPTIONS = jsonschema_rs.FancyRegexOptions(backtrack_limit=1_000_000)
# A schema is tried in these drafts, newest first. The other drafts are used only for a schema that declares one.
_DRAFTS = [
    "https://json-schema.org/draft/2020-12/schema",
    "http://json-schema.org/draft-07/schema#",
    "http://json-schema.org/draft-04/schema#",
]
_OTHER_DRAFTS = ["https://json-schema.org/draft/2019-09/schema", "http://json-schema.org/draft-06/schema#"]
_LIMIT_S = 0.08  # other streams wait meanwhile
_TIMER = "x-raygate-timer"
_deadline: ContextVar[float] = ContextVar("deadline")


def in_its_draft(schema: Any) -> Any:
    """Return the schema as standard JSON Schema, which is what both the grammar and the validation start from.

    Its `$schema` names the draft that it declares, or else the newest in which it is valid.
    """
    if not isinstance(schema, dict):
        return schema
    schema = without_nullable(schema)

    declared = _bare_address(str(schema.get("$schema")))
    drafts = [draft for draft in _DRAFTS + _OTHER_DRAFTS if _bare_address(draft) == declared]
    drafts += _DRAFTS
    for draft in drafts:
        versioned = schema | {"$schema": draft}
        if jsonschema_rs.meta.is_valid(versioned):
            return versioned

    try:
        jsonschema_rs.meta.validate(schema | {"$schema": drafts[0]})
    except jsonschema_rs.ValidationError as error:
        place = dotted(tuple(error.instance_path))[:200]
        raise UnusableSchema(f"`{place}` is not valid JSON Schema") from None
    return schema


def _bare_address(draft: str) -> str:
    return draft.partition("://")[2].rstrip("#")


def violation(text: str, schema: str) -> str | None:
    """Return what is wrong with the JSON in `text`, in words that quote none of it, or None if nothing is."""
    try:
        value = json.loads(text, parse_float=_finite)
    except (ValueError, RecursionError):
        return "it is not whole JSON"

    validator = _validator(schema)
    _deadline.set(time.thread_time() + _LIMIT_S)
    try:
        validator.validate(value)
    except jsonschema_rs.ValidationError as error:
        if time.thread_time() > _deadline.get():
            return "checking it against the schema's `$ref`s takes too long"
        keywords = [step for step in error.schema_path if isinstance(step, str)]
        broken = keywords[-1] if keywords else "schema"
        return f"it breaks `{broken}`"
    except ValueError:  # it has half a surrogate pair, or is nested beyond the library's limit
        return "it cannot be checked"
    return None


def _finite(number: str) -> float:
    return max(min(float(number), sys.float_info.max), -sys.float_info.max)


class _Timer:
    """This keyword fails once time is up, since through `$ref` a small schema can take exponential time."""

    def __init__(self, *_: Any) -> None:
        pass

    def validate(self, instance: Any) -> None:
        if time.thread_time() > _deadline.get():
            raise ValueError


@lru_cache(64)
def _validator(text: str) -> Any:
    schema = in_its_draft(orjson.loads(text))
    if '"$ref"' in text:
        schema = _with_timers(schema)
    return jsonschema_rs.validator_for(
        schema, validate_formats=False, pattern_options=PATTERN_OPTIONS, keywords={_TIMER: _Timer}, offline=True
    )


def _with_timers(schema: Any) -> Any:
    """Put the timer ahead of each part of a choice or a combination, since only those visit one value twice."""
    if isinstance(schema, list):
        return [_with_timers(part) for part in schema]
    if not isinstance(schema, dict):
        return schema

    timed = {}
    for keyword, value in schema.items():
        if keyword not in ("const", "enum"):
            value = _with_timers(value)
        if keyword in ("anyOf", "oneOf", "allOf") and isinstance(value, list):
            value = [_after_timer(part) for part in value]
        timed[keyword] = value
    return timed


def _after_timer(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    timer = {_TIMER: True}
    if "$ref" in part:
        return {"allOf": [timer, part]}
    return part | {"allOf": [timer, *part.get("allOf", ())]}
