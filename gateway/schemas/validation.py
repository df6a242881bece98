"""Whether finished JSON keeps to its schema. A grammar is not enough: a stop string or a parser can still spoil it."""

import json
import sys
import time
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import jsonschema_rs
import orjson

from gateway.errors import UnusableSchema
from gateway.validation import dotted

PATTERN_OPTIONS = jsonschema_rs.FancyRegexOptions(backtrack_limit=1_000_000)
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
    """With `$schema` naming the draft that it declares, or else the newest in which it is valid."""
    if not isinstance(schema, dict):
        return schema
    declared = str(schema.get("$schema")).partition("://")[2].rstrip("#")
    drafts = [each for each in _DRAFTS + _OTHER_DRAFTS if each.partition("://")[2].rstrip("#") == declared] + _DRAFTS
    for draft in drafts:
        if jsonschema_rs.meta.is_valid(versioned := schema | {"$schema": draft}):
            return versioned
    try:
        jsonschema_rs.meta.validate(schema | {"$schema": drafts[0]})
    except jsonschema_rs.ValidationError as error:
        raise UnusableSchema(f"`{dotted(tuple(error.instance_path))[:200]}` is not valid JSON Schema") from None
    return schema


def violation(text: str, schema: str) -> str | None:
    """What is wrong with the JSON in `text`. It quotes nothing of that."""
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
        return f"it breaks `{next(each for each in ['schema', *error.schema_path][::-1] if isinstance(each, str))}`"
    except ValueError:  # half a surrogate pair, or nesting beyond the library's limit
        return "it cannot be checked"
    return None


def _finite(number: str) -> float:
    return max(min(float(number), sys.float_info.max), -sys.float_info.max)


class _Timer:
    """A keyword that fails once time is up. Through `$ref`, a small schema can take exponential time."""

    def __init__(self, *_: Any) -> None:
        pass

    def validate(self, instance: Any) -> None:
        if time.thread_time() > _deadline.get():
            raise ValueError


@lru_cache(64)
def _validator(text: str) -> Any:
    schema = _timed(in_its_draft(orjson.loads(text))) if '"$ref"' in text else in_its_draft(orjson.loads(text))
    return jsonschema_rs.validator_for(
        schema, validate_formats=False, pattern_options=PATTERN_OPTIONS, keywords={_TIMER: _Timer}, offline=True
    )


def _timed(schema: Any) -> Any:
    """Only a choice or a combination visits one value twice, so each of its parts starts with the timer."""
    if isinstance(schema, list):
        return [*map(_timed, schema)]
    if not isinstance(schema, dict):
        return schema
    timed = {name: value if name in ("const", "enum") else _timed(value) for name, value in schema.items()}
    for name in timed.keys() & {"anyOf", "oneOf", "allOf"}:
        if isinstance(timed[name], list):
            timed[name] = [_after_timer(each) for each in timed[name]]
    return timed


def _after_timer(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    return (
        {"allOf": [{_TIMER: True}, part]}
        if "$ref" in part
        else part | {"allOf": [{_TIMER: True}, *part.get("allOf", ())]}
    )
