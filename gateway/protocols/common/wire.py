"""JSON in and server-sent events out, for every protocol."""

import codecs
import re
from collections.abc import Mapping
from typing import Any, Self

import orjson
from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator

from gateway.conversation import MAX_CHARACTERS, check_characters
from gateway.errors import GatewayError, invalid
from gateway.protocols.common.json_limits import check_shape
from gateway.protocols.common.json_slices import load_in_slices
from gateway.validation import dotted, first_problem

DONE = b"data: [DONE]\n\n"

# Legal in JSON, but line breaks to readers that use `str.splitlines`.
_LINE_BREAKS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]
# JavaScript clients cut an emoji in two when they shorten a tool's output, and resend that half in every turn.
_HALF_PAIR = re.compile(rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|[c-fC-F]\w\w(?<!\\u[dD][89abAB]\w\w\\u\w{4}))")
_MOST_MENDED_BYTES = 8 << 20  # the search cannot be interrupted


def _failing_fast(schema: Any) -> Any:
    """Each list stops at its first bad item: noting a million would hold up every other request."""
    if isinstance(schema, dict) and schema.get("type") == "list":
        schema["fail_fast"] = True
    for part in schema.values() if isinstance(schema, dict) else schema:
        if isinstance(part, dict | list | tuple):
            _failing_fast(part)
    return schema


class WireModel(BaseModel):
    """Part of a request. Unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler, /) -> Any:
        return _failing_fast(handler(source))

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            path, problem = first_problem(error)
            raise invalid(dotted(path) or "body", problem) from None


def _mended(half: re.Match[bytes]) -> bytes:
    before = half.string[max(half.start() - 999, 0) : half.start()]
    is_text = (len(before) - len(before.rstrip(b"\\"))) % 2  # its backslash is itself escaped
    return half[0] if is_text else rb"\ufffd"


def parse_body(data: bytes, mends: bool = True) -> dict[str, Any]:
    check_shape(data)
    try:
        body = load_in_slices(data.removeprefix(codecs.BOM_UTF8), MAX_CHARACTERS)
    except ValueError as error:
        if mends and len(data) <= _MOST_MENDED_BYTES and (mended := _HALF_PAIR.sub(_mended, data, 1000)) != data:
            return parse_body(mended, mends=False)
        raise GatewayError(f"The body is not valid JSON in UTF-8: {error}.", code="invalid_json") from None
    if not isinstance(body, dict):
        raise GatewayError("The body must be a JSON object.", code="invalid_json")
    return body


def to_json(request: Any) -> bytes:
    """What a Python caller would have sent over HTTP."""
    try:
        return orjson.dumps(request, option=orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError as error:
        raise GatewayError(f"The request cannot be written as JSON: {error}.", code="invalid_json") from None


def json_text(value: Any) -> str:
    """A part of a request, as text for its prompt."""
    check_characters(value)
    return to_json(value).decode()


def as_body(request: Mapping[str, Any]) -> dict[str, Any]:
    return parse_body(to_json(request))


def json_line(value: Any) -> bytes:
    data = orjson.dumps(value)
    if not data.isascii():
        for line_break, escape in _LINE_BREAKS:
            data = data.replace(line_break, escape)
    return data


def sse(value: Any) -> bytes:
    return b"data: %b\n\n" % json_line(value)


def typed_sse(value: dict[str, Any]) -> bytes:
    """An event that is named after its `type`."""
    return b"event: %b\ndata: %b\n\n" % (value["type"].encode(), json_line(value))
