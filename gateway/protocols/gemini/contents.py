"""This module reads Gemini's contents and their parts as messages."""

from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import BeforeValidator, ConfigDict
from pydantic.alias_generators import to_camel

from gateway.conversation import PDF, Image, Message, Piece, ToolCall
from gateway.protocols.common.dropped import leave_out
from gateway.protocols.common.fields import as_parts, listed
from gateway.protocols.common.foreign_parts import pieces_for, read_part
from gateway.protocols.common.images import image_at, inline_image, pdf_at
from gateway.protocols.common.known_parts import read_once, recalled
from gateway.protocols.common.notes import file_as_text, record, unreadable
from gateway.protocols.common.signed_reasoning import signatures_of
from gateway.protocols.common.unread import OTHER_MESSAGE_FIELDS, Unread
from gateway.protocols.common.wire import WireModel, json_text
from gateway.protocols.gemini.signatures import read_signature

_FILES_API = "generativelanguage.googleapis.com"
_OTHER_ROLES = {"": "user", "assistant": "model"}
_RECORDED = {"executableCode", "codeExecutionResult", "toolCall", "toolResponse", "audioTranscription"}
_ABOUT_A_PART = ("Metadata", "Resolution", "Processing")  # the ends of the names of fields that are no content


class GeminiModel(WireModel):
    """Google's SDK mixes both spellings in one body."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True)


class FunctionCall(GeminiModel):
    unread = Unread(usual={"will_continue": (False,)})

    id: str | None = None
    name: str
    args: dict[str, Any] = {}


class Blob(GeminiModel):
    unread = Unread(no_effect=["display_name"])

    mime_type: str = ""
    data: str = ""
    file_uri: str = ""

    def linked_file(self, param: str) -> Piece:
        """Return the PDF or the image at `file_uri`. Any other file, or one that only Google can get, is unreadable."""
        media_type = self.mime_type[:256].lower()
        is_at_google = _FILES_API in self.file_uri
        if media_type == PDF and not is_at_google:
            return pdf_at(self.file_uri, param)

        is_image = not media_type or media_type.startswith("image/")
        is_url = self.file_uri.strip().lower().startswith(("http", "data:"))
        if is_at_google or not is_image or not is_url:
            return file_as_text(None, self.mime_type, None, param)

        image = image_at(self.file_uri, param)
        if isinstance(image, Image) and not image.media_type:
            return replace(image, media_type=self.mime_type)
        return image


class MediaPart(GeminiModel):
    inline_data: Blob | None = None
    file_data: Blob | None = None

    def images(self, param: str) -> list[Piece]:
        if self.inline_data:
            self.account_for_unused(param, "file_data")
            return [inline_image(self.inline_data.data, self.inline_data.mime_type, param)]
        if self.file_data:
            return [self.file_data.linked_file(param)]
        return []


class FunctionResponse(GeminiModel):
    unread = Unread(usual={"will_continue": (False,)})

    id: str | None = None
    name: str = ""
    response: Any = {}
    parts: list[MediaPart] = []

    @property
    def text(self) -> str:
        """Return the result's text. A result must be an object here, so clients wrap plain text in one."""
        match self.response:
            case str(text):
                return text
            case {"output": str(text)} | {"result": str(text)} | {"content": str(text)} if len(self.response) == 1:
                return text
        return json_text(self.response)

    def neutral(self, param: str, call: ToolCall | None) -> Message:
        images = []
        for index, part in enumerate(self.parts):
            images += part.images(f"{param}.parts[{index}]")
        if call is None:
            return Message.of("tool", [self.text, *images], tool_call_id=self.id or "", name=self.name or None)
        return Message.of("tool", [self.text, *images], tool_call_id=call.id)


class WirePart(MediaPart):
    unread = Unread(no_effect=["part_metadata"])

    text: str | None = None
    thought: bool = False
    thought_signature: str = ""
    function_call: FunctionCall | None = None
    function_response: FunctionResponse | None = None

    def account_for(self, param: str) -> None:
        """Account for the objects within it. Its own unread fields wait for `pieces`, since they may be its content."""
        for name in ("inline_data", "file_data", "function_call", "function_response"):
            inner = getattr(self, name)
            if inner:
                inner.account_for(f"{param}.{to_camel(name)}")

    def pieces(self, param: str) -> list[Piece]:
        """Return all of it but a call or a result."""
        others = dict(self.model_extra or {})
        pieces = self.images(param)
        if self.text is not None:
            pieces.append(self.text)
        is_known = bool(pieces or self.function_call or self.function_response)
        if not is_known and isinstance(others.get("type"), str):  # another protocol's part
            return pieces_for("user", read_part(others, param))

        for name, value in list(others.items()):
            if not isinstance(value, dict):
                continue
            kind = to_camel(name[:100])
            if kind in _RECORDED:
                pieces.append(f"\n{record(kind, value, param)}\n")
                del others[name]
            elif not is_known and not kind.endswith(_ABOUT_A_PART):
                pieces.append(unreadable(f"a part of type {kind}", param))
                del others[name]

        if others.get("type") == "text":
            del others["type"]
        self.unread.account_for(others, param)
        return pieces


def _as_content(given: Any) -> Any:
    if isinstance(given, str | list):
        return {"parts": given}
    return given


def _lower_role(role: Any) -> Any:
    if not isinstance(role, str):
        return role
    role = role.lower()
    return _OTHER_ROLES.get(role, role)


class _Content(GeminiModel):
    is_message = True
    unread = Unread(refused=OTHER_MESSAGE_FIELDS)

    role: Annotated[Literal["user", "model", "function", "tool", "system"], BeforeValidator(_lower_role)] = "user"
    parts: Annotated[list[WirePart], BeforeValidator(as_parts)] = []

    def pieces(self, param: str, thoughts: bool = False) -> list[Piece]:
        pieces: list[Piece] = []
        for index, part in enumerate(self.parts):
            place = f"{param}.parts[{index}]"
            if part.thought == thoughts:
                pieces += part.pieces(place)
            elif part.thought and self.role != "model":
                leave_out(place)
            if part.function_call and self.role != "model":
                pieces.append(record("functionCall", part.function_call.model_dump(), place))
        return pieces

    def texts(self, param: str, thoughts: bool = False) -> list[str]:
        pieces = pieces_for("system", list(self.pieces(param, thoughts)))
        return [str(piece) for piece in pieces]


Content = Annotated[_Content, BeforeValidator(_as_content)]
Contents = Annotated[list[Content], read_once("gemini.contents"), BeforeValidator(listed)]


def read_contents(contents: list[_Content]) -> list[Message]:
    messages: list[Message] = []
    unanswered: list[ToolCall] = []
    for index, content in enumerate(contents):
        param = f"contents[{index}]"
        if content.role == "model":
            # Clients keep each chunk of a stream as a content of its own, cut in mid-word.
            if messages and messages[-1].role == "assistant":
                turn = _extended(messages.pop(), content, index)
            else:
                turn = recalled(_new_turn, content, index)
            messages.append(turn)
            unanswered = list(turn.tool_calls)

        results = _results_in(content, param, unanswered)
        messages += results
        if content.role == "model":
            continue

        pieces = recalled(_Content.pieces, content, param)
        if results and not pieces:
            continue
        if content.role == "system":
            messages.append(Message.of("system", content.texts(param)))
        else:
            messages.append(Message.of("user", pieces))
    return messages


def _results_in(content: _Content, param: str, unanswered: list[ToolCall]) -> list[Message]:
    results = []
    for place, part in enumerate(content.parts):
        result = part.function_response
        if result:
            call = _call_of(result, unanswered)
            results.append(result.neutral(f"{param}.parts[{place}].functionResponse", call))
    return results


def _new_turn(content: _Content, index: int) -> Message:
    return _extended(Message("assistant", ""), content, index)


def _extended(turn: Message, content: _Content, index: int) -> Message:
    """Return the assistant's turn with one more of the model's contents in it."""
    param = f"contents[{index}]"
    calls = []
    for place, part in enumerate(content.parts):
        call = part.function_call
        if call:
            calls.append(ToolCall(call.id or f"call_{index}_{place}", call.name, json_text(call.args)))

    thoughts = (turn.reasoning or "") + "".join(content.texts(param, thoughts=True))
    signed_thoughts = []
    packed_signatures = []
    foreign_signatures = []
    for part in content.parts:
        reasoning, packed = read_signature(part.thought_signature)
        signed_thoughts.append(reasoning)
        packed_signatures.append(packed)
        if not reasoning and not packed:
            foreign_signatures.append(part.thought_signature)

    return replace(
        turn,
        text=turn.text + "".join(content.texts(param)),
        reasoning="".join(signed_thoughts) or thoughts or None,
        signatures=turn.signatures + signatures_of(thoughts, *packed_signatures, *foreign_signatures),
        tool_calls=turn.tool_calls + tuple(calls),
    )


def _call_of(result: FunctionResponse, unanswered: list[ToolCall]) -> ToolCall | None:
    """Take a result's call out of `unanswered`. A result with no known id answers the first open call of its name."""
    by_id = (call for call in unanswered if call.id == result.id)
    by_name = (call for call in unanswered if call.name == result.name)
    call = next(by_id, None) or next(by_name, None)
    if call:
        unanswered.remove(call)
    return call
