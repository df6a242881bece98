"""Every protocol uses this module to read JSON and to write server-sent events."""

import codecs
import re
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, Self, get_args

import orjson
from pydantic import AliasChoices, BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator

from gateway.conversation import MAX_CHARACTERS, check_characters
from gateway.errors import GatewayError, invalid
from gateway.protocols.common.json_limits import check_shape
from gateway.protocols.common.json_slices import load_in_slices
from gateway.protocols.common.known_parts import recalled
from gateway.protocols.common.newest import newest_places, said_in
from gateway.protocols.common.unread import OTHER_CONTENT_FIELDS, Unread, place_in
from gateway.sse.payloads import objects_at, text_at
from gateway.validation import dotted, first_problem

DONE = b"data: [DONE]\n\n"

# Legal in JSON, but line breaks to readers that use `str.splitlines`.
_LINE_BREAKS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]
# JavaScript clients cut an emoji in two when they shorten a tool's output, and resend that half in every turn.
_HALF_PAIR = re.compile(rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|[c-fC-F]\w\w(?<!\\u[dD][89abAB]\w\w\\u\w{4}))")
_MOST_MENDED_BYTES = 8 << 20  # the search cannot be interrupted


def _failing_fast(schema: Any) -> Any:
    """Make each list stop at its first bad item, since noting a million would hold up every other request."""
    parts = schema
    if isinstance(schema, dict):
        if schema.get("type") == "list":
            schema["fail_fast"] = True
        parts = schema.values()
    for part in parts:
        if isinstance(part, dict | list | tuple):
            _failing_fast(part)
    return schema


class WireModel(BaseModel):
    """This is the base of every part of a request. It reads null as absent.

    Reading a whole request accounts for each field that no model in it declares, by that model's `unread` rules.
    """

    model_config = ConfigDict(allow_inf_nan=False, extra="allow")
    unread: ClassVar[Unread] = Unread()
    is_message: ClassVar[bool] = False
    is_whole_request: ClassVar[bool] = False  # any other model may be read from a body to look at a few of its fields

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
    def read(cls, body: dict[str, Any], param: str = "") -> Self:
        """Validate a body. `param` is its place, if it is only a part of the request."""
        try:
            model = cls.model_validate(body)
        except ValidationError as error:
            path, problem = first_problem(error)
            raise invalid(dotted((param, *path)) or "body", problem) from None
        if cls.is_whole_request:
            model.account_for(param)
        return model

    def account_for(self, param: str) -> None:
        """Refuse or name what this object and those within it have besides their declared fields."""
        if self.__pydantic_extra__:
            others = {name: value for name, value in self.__pydantic_extra__.items() if not self._repeats(name, value)}
            self.unread.account_for(others, param)
        for name in _nesting_fields(type(self)):
            if name not in self.__pydantic_fields_set__:
                continue
            value = self.__dict__[name]
            place = self._place_of(name, param)
            if isinstance(value, list):
                _leave_out_old_content(value, place)
                for index, item in enumerate(value):
                    recalled(type(item).account_for, item, f"{place}[{index}]")
            elif isinstance(value, WireModel):
                value.account_for(place)

    def account_for_unused(self, param: str, *names: str) -> None:
        """Name declared fields that this one object has no use for, such as those of another type of item."""
        for name in sorted(self.__pydantic_fields_set__.intersection(names)):
            self.unread.account_for({self._place_of(name, ""): self.__dict__[name]}, param)

    def _repeats(self, name: str, value: Any) -> bool:
        """Return whether this is a second spelling of a field that was read, with the same value."""
        field = _fields_by_spelling(type(self)).get(name)
        return field is not None and self.__dict__[field] == value

    def _place_of(self, name: str, param: str) -> str:
        return place_in(param, self.__pydantic_fields__[name].alias or name)


def _leave_out_old_content(items: list[WireModel], param: str) -> None:
    """Take another protocol's content out of each message that must not be refused for it, and tell the caller."""
    extras = [item.__pydantic_extra__ or {} for item in items if item.is_message]
    if not any(name in extra for extra in filter(None, extras) for name in OTHER_CONTENT_FIELDS):
        return
    messages = [item.model_dump(warnings=False) for item in items]
    newest = newest_places([said_in(message) for message in messages])
    for index, extra in enumerate(extras):
        if index not in newest:
            names = OTHER_CONTENT_FIELDS
        elif _parts_repeat_content(messages[index]):
            names = ("parts",)
        else:
            continue
        taken = {name: extra.pop(name, None) for name in names}
        Unread().account_for(taken, f"{param}[{index}]")


def _parts_repeat_content(message: dict[str, Any]) -> bool:
    """Return whether `parts` has just the text of `content`. Some chat clients keep every message's text in both."""
    texts = [text_at(part, "text") for part in objects_at(message, "parts")]
    content = "".join(text_at(part, "text") for part in objects_at(message, "content"))
    return bool(texts) and all(texts) and "".join(texts) == content


@cache
def _nesting_fields(model: type[WireModel]) -> list[str]:
    """Return the fields that can hold other models."""

    def holds_model(kind: Any) -> bool:
        if get_args(kind):
            return any(map(holds_model, get_args(kind)))
        return isinstance(kind, type) and issubclass(kind, WireModel)

    return [name for name, field in model.model_fields.items() if holds_model(field.annotation)]


@cache
def _fields_by_spelling(model: type[WireModel]) -> dict[str, str]:
    fields: dict[str, str] = {}
    for name, field in model.model_fields.items():
        alias = field.validation_alias
        spellings = alias.choices if isinstance(alias, AliasChoices) else [name]
        fields |= dict.fromkeys(map(str, spellings), name)
    return fields


def _mended(half: re.Match[bytes]) -> bytes:
    before = half.string[max(half.start() - 999, 0) : half.start()]
    backslashes = len(before) - len(before.rstrip(b"\\"))
    if backslashes % 2:  # its own backslash is escaped, so it is plain text
        return half[0]
    return rb"\ufffd"


def parse_body(data: bytes, mends: bool = True) -> dict[str, Any]:
    check_shape(data)
    try:
        body = load_in_slices(data.removeprefix(codecs.BOM_UTF8), MAX_CHARACTERS)
    except ValueError as error:
        if mends and len(data) <= _MOST_MENDED_BYTES:
            mended = _HALF_PAIR.sub(_mended, data, 1000)
            if mended != data:
                return parse_body(mended, mends=False)
        raise GatewayError(f"The body is not valid JSON in UTF-8: {error}.", code="invalid_json") from None
    if not isinstance(body, dict):
        raise GatewayError("The body must be a JSON object.", code="invalid_json")
    return body


def to_json(request: Any) -> bytes:
    """Return what a Python caller would have sent over HTTP."""
    try:
        return orjson.dumps(request, _as_plain_value, orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError as error:
        raise GatewayError(f"The request cannot be written as JSON: {error}.", code="invalid_json") from None


def _as_plain_value(value: Any) -> Any:
    """Convert the columns of NumPy, pandas or Arrow that Ray Data hands out, and the models that the SDKs do."""
    if hasattr(value, "to_pylist"):
        return value.to_pylist()
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True, exclude_none=True)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError


def json_text(value: Any) -> str:
    """Return a part of a request as text for its prompt."""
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
    """Write an event that is named after its `type`."""
    return b"event: %b\ndata: %b\n\n" % (value["type"].encode(), json_line(value))
