"""A `TextWalk` visits all the text in a request's fields, in any protocol.

It reads the JSON and not a `Conversation`, since a relay within one protocol passes on fields that no reader knows.
So every string is text, unless it is known to be a setting, an id, a signature or a binary file.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from gateway.conversation import Json
from gateway.errors import GatewayError, too_complex
from gateway.guards.wrappings import Media, Wrapped, arguments_in, file_in, packed_in
from gateway.sse.payloads import text_at

# Names are compared in lower case and with no underscores, since Gemini takes two spellings of each.
# A member of these names is a setting if its value is one word.
_SETTINGS = frozenset(
    """
    $ref $schema allowedcallers allowedfunctionnames alt background cachesalt callid category containerid conversation
    detail display effort embeddingtypes encodingformat fileid format functioncall generatesummary id include
    inputfidelity inputtype itemid language mediaresolution mediatype mimetype modalities mode model moderation name
    namespace object outcome outputformat phase previousresponseid promptcachekey promptcacheretention propertyordering
    quality reasoningeffort required responseformat responsemimetype responsemodalities role searchcontextsize
    servicetier size speed status stream style summary syntax tasktype thinkinglevel threshold toolcallid toolchoice
    toolname tooluseid truncation truncationside ttl type verbosity voice
    """.split()  # noqa: SIM905 - a list would take a line for each name
)
_WORD = re.compile(r"[\w$#.:/+-]{1,256}", re.ASCII)
_FIELD_NAME = re.compile(r"[A-Za-z_$][A-Za-z_$.-]*\d{0,3}")
_SIGNATURES = ("signature", "thoughtsignature", "encryptedcontent", "encryptedindex")
# An object under these names is the caller's own data, in which no name has a meaning.
_DATA = ("arguments", "args", "input", "response", "metadata", "variables")
_LONG_NUMBER = 10**6  # in data, a larger one may be a phone's or a card's
_MAY_HOLD_TOKEN_IDS = ("prompt", "input", "input_prefix", "input_suffix", "prompt_token_ids")
_PEOPLE = ("user", "assistant", "system", "developer")
# These words, as an object's `role` or `type` or as a member's name, tell who has written what is inside.
_AUTHORS = {
    "user": ("user",),
    "system": ("system", "developer", "instructions", "systeminstruction", "tools", "functions"),
    "assistant": ("assistant", "model", "function_call", "custom_tool_call", "reasoning"),
    "tool": ("tool", "tool_result", "functionresponse", "function_call_output", "custom_tool_call_output"),
}
_ROLES = {word: role for role, words in _AUTHORS.items() for word in words}


class _Member(NamedTuple):
    """This says where a value stands. The items of a list stand where the list does."""

    name: str
    holder: Json
    is_in_image: bool = False


class TextWalk:
    """A walk gives each text to `change`, and puts the result in its place. What does not change is not copied."""

    def __init__(self, change: Callable[[str], str]) -> None:
        self._change = change
        self._role = "user"
        self.roles: list[str] = []  # of each text's author, in Chat's words
        self.media: list[Media] = []

    def request(self, fields: Json, input_param: str) -> Json:
        """Return the changed fields. The conversation is visited last, so the last text is usually its newest."""
        _refuse_token_ids(fields)
        changed = dict(fields)
        model = changed.pop("model", None)
        if input_param in changed:
            changed[input_param] = changed.pop(input_param)
        try:
            changed = self._object(changed, _Member("", {}))
        except RecursionError:
            raise too_complex("The request is nested too deeply for a guard to read it.") from None
        return {"model": model} | changed

    def _value(self, value: Any, member: _Member) -> Any:
        if isinstance(value, str):
            return self._string(value, member)
        if isinstance(value, list):
            return _same_or(value, [self._value(item, member) for item in value])
        if not isinstance(value, dict):
            return value
        if member.name in _DATA and _holds_data(member):
            return self._data(value)
        return self._object(value, member)

    def _object(self, value: Json, member: _Member) -> Json:
        is_image = member.is_in_image or _is_image(member.name) or _is_image(text_at(value, "type"))
        is_schemas = member.name == "properties"  # whose members' names are the caller's
        outer_role = self._role
        role = _ROLES.get(text_at(value, "role") or text_at(value, "type"), outer_role)
        members = []
        for name, inner in value.items():
            plain_name = name.replace("_", "").lower()
            if is_schemas and isinstance(inner, dict):
                plain_name = ""
            self._role = _ROLES.get(plain_name, role)
            members.append((self._name(name), self._value(inner, _Member(plain_name, value, is_image))))
        self._role = outer_role
        return _object_of(members, value)

    def _data(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, list):
            return _same_or(value, [self._data(item) for item in value])
        if isinstance(value, dict):
            return _object_of([(self._name(name), self._data(inner)) for name, inner in value.items()], value)
        if type(value) is int and abs(value) >= _LONG_NUMBER:
            digits = str(value)
            changed = self._text(digits)
            if changed != digits:
                return changed
        return value

    def _string(self, value: str, member: _Member) -> str:
        name = member.name
        is_persons_name = name == "name" and member.holder.get("role") in _PEOPLE
        if name in _SETTINGS and not is_persons_name and _WORD.fullmatch(value):
            return value

        if name == "arguments":
            arguments = arguments_in(value)
            if arguments:
                return _rewrapped(value, arguments, self._data(arguments.content))

        is_sealed = name in _SIGNATURES or (name == "data" and _is_sealed(member.holder))
        if is_sealed and _may_be_encoded(value):
            packed = packed_in(value)
            if packed is None:
                return value
            return _rewrapped(value, packed, self._value(packed.content, _Member("", {})))

        file = file_in(value, name, member.holder, member.is_in_image or _is_image(name))
        if isinstance(file, Media):
            self.media.append(file)
            return value
        if file:
            return _rewrapped(value, file, self._text(file.content))
        return self._text(value)

    def _name(self, name: str) -> str:
        if _FIELD_NAME.fullmatch(name) or (name.isdecimal() and len(name) <= 6):  # the latter as in `logit_bias`
            return name
        return self._text(name)

    def _text(self, text: str) -> str:
        if not text:
            return text
        self.roles.append(self._role)
        changed = self._change(text)
        if changed == text:
            return text
        return changed


def _holds_data(member: _Member) -> bool:
    """Tell a call's `input` from a request's, whose items are objects of the protocol."""
    if member.name != "input":
        return True
    return text_at(member.holder, "type").endswith("tool_use")


def _is_image(word: str) -> bool:
    return "image" in word or "screenshot" in word


def _is_sealed(holder: Json) -> bool:
    return text_at(holder, "type") in ("redacted_thinking", "reasoning.encrypted")


def _may_be_encoded(value: str) -> bool:
    return " " not in value and "@" not in value


def _rewrapped(value: str, wrapped: Wrapped, content: Any) -> str:
    if content is wrapped.content:
        return value
    return wrapped.wrap(content)


def _same_or(items: list[Any], changed: list[Any]) -> list[Any]:
    if all(new is old for new, old in zip(changed, items, strict=True)):
        return items
    return changed


def _object_of(members: list[tuple[str, Any]], before: Json) -> Json:
    """Build an object from its changed members. Names that have become equal are numbered, so that none is lost."""
    pairs = zip(members, before.items(), strict=True)
    if all(name is old_name and value is old_value for (name, value), (old_name, old_value) in pairs):
        return before
    built: Json = {}
    for name, value in members:
        while name in built:
            name = f"{name} ({len(built) + 1})"
        built[name] = value
    return built


def _refuse_token_ids(fields: Json) -> None:
    for name in _MAY_HOLD_TOKEN_IDS:
        items = fields.get(name)
        if isinstance(items, list) and any(isinstance(item, int | float) or _is_ids(item) for item in items):
            message = f"A guard must read this request, so send '{name}' as text and not as token ids."
            raise GatewayError(message, 400, "invalid_value", name)


def _is_ids(item: Any) -> bool:
    return isinstance(item, list) and any(isinstance(inner, int | float) for inner in item)
