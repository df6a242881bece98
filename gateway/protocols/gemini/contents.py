"""Gemini's contents and their parts, as messages."""

from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import BeforeValidator, ConfigDict
from pydantic.alias_generators import to_camel

from gateway.conversation import PDF, Message, Piece, ToolCall
from gateway.protocols.common.dropped import leave_out
from gateway.protocols.common.fields import as_parts, listed
from gateway.protocols.common.foreign_parts import pieces_for, read_part
from gateway.protocols.common.images import image_at, inline_image, pdf_at
from gateway.protocols.common.notes import file_as_text, record, unreadable
from gateway.protocols.common.signed_reasoning import signatures_of
from gateway.protocols.common.unread import OTHER_MESSAGE_FIELDS, Unread
from gateway.protocols.common.wire import WireModel, json_text
from gateway.protocols.gemini.signatures import read_signature

_FILES_API = "generativelanguage.googleapis.com"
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


class MediaPart(GeminiModel):
    inline_data: Blob | None = None
    file_data: Blob | None = None

    def images(self, param: str) -> list[Piece]:
        if blob := self.inline_data:
            self.account_for_unused(param, "file_data")
            return [inline_image(blob.data, blob.mime_type, param)]
        if (file := self.file_data) is None:
            return []
        if (media_type := file.mime_type[:256].lower()) == PDF and _FILES_API not in file.file_uri:
            return [pdf_at(file.file_uri, param)]
        is_image = (media_type or "image/").startswith("image/")
        if (
            not is_image
            or not file.file_uri.strip().lower().startswith(("http", "data:"))
            or _FILES_API in file.file_uri
        ):
            return [file_as_text(None, file.mime_type, None, param)]
        image = image_at(file.file_uri, param)
        return [image if isinstance(image, str) else replace(image, media_type=image.media_type or file.mime_type)]


class FunctionResponse(GeminiModel):
    unread = Unread(usual={"will_continue": (False,)})

    id: str | None = None
    name: str = ""
    response: Any = {}
    parts: list[MediaPart] = []

    @property
    def text(self) -> str:
        """A result must be an object here, so clients wrap plain text in one."""
        match self.response:
            case str(text):
                return text
            case {"output": str(text)} | {"result": str(text)} | {"content": str(text)} if len(self.response) == 1:
                return text
        return json_text(self.response)

    def neutral(self, param: str, call: ToolCall | None) -> Message:
        images = [each for index, part in enumerate(self.parts) for each in part.images(f"{param}.parts[{index}]")]
        if call is None:
            return Message.of("tool", [self.text, *images], tool_call_id=self.id or "", name=self.name or None)
        return Message.of("tool", [self.text, *images], tool_call_id=call.id)


class Part(MediaPart):
    unread = Unread(no_effect=["part_metadata"])

    text: str | None = None
    thought: bool = False
    thought_signature: str = ""
    function_call: FunctionCall | None = None
    function_response: FunctionResponse | None = None

    def account_for(self, param: str) -> None:
        """Its own unread fields wait for `pieces`, since they may be its content."""
        for name in ("inline_data", "file_data", "function_call", "function_response"):
            if inner := getattr(self, name):
                inner.account_for(f"{param}.{to_camel(name)}")

    def pieces(self, param: str) -> list[Piece]:
        """Returns all of it but a call or a result."""
        others = dict(self.model_extra or {})
        pieces = self.images(param)
        if self.text is not None:
            pieces.append(self.text)
        is_known = bool(pieces or self.function_call or self.function_response)
        if not is_known and isinstance(others.get("type"), str):  # another protocol's part
            return pieces_for("user", read_part(others, param))
        for name, value in [*others.items()]:
            kind = to_camel(name[:100])
            if kind in _RECORDED and isinstance(value, dict):
                pieces.append(f"\n{record(kind, others.pop(name), param)}\n")
            elif not is_known and isinstance(value, dict) and not kind.endswith(_ABOUT_A_PART):
                pieces.append(unreadable(f"a part of type {kind}", param))
                del others[name]
        if others.get("type") == "text":
            del others["type"]
        self.unread.account_for(others, param)
        return pieces


def _as_content(given: Any) -> Any:
    return {"parts": given} if isinstance(given, str | list) else given


def _lower_role(role: Any) -> Any:
    return {"": "user", "assistant": "model"}.get(role.lower(), role.lower()) if isinstance(role, str) else role


class _Content(GeminiModel):
    is_message = True
    unread = Unread(refused=OTHER_MESSAGE_FIELDS)

    role: Annotated[Literal["user", "model", "function", "tool", "system"], BeforeValidator(_lower_role)] = "user"
    parts: Annotated[list[Part], BeforeValidator(as_parts)] = []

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
        return [*map(str, pieces_for("system", [*self.pieces(param, thoughts)]))]


Content = Annotated[_Content, BeforeValidator(_as_content)]
Contents = Annotated[list[Content], BeforeValidator(listed)]


def read_contents(contents: list[_Content]) -> list[Message]:
    messages: list[Message] = []
    unanswered: list[ToolCall] = []
    for index, content in enumerate(contents):
        param = f"contents[{index}]"
        if content.role == "model":
            # Clients keep each chunk of a stream as a content of its own, cut in mid-word.
            turn = messages.pop() if messages and messages[-1].role == "assistant" else Message("assistant", "")
            messages.append(_extended(turn, content, index))
            unanswered = list(messages[-1].tool_calls)
        results = [
            result.neutral(f"{param}.parts[{place}].functionResponse", _call_of(result, unanswered))
            for place, part in enumerate(content.parts)
            if (result := part.function_response)
        ]
        messages += results
        if content.role == "model":
            continue
        if (pieces := content.pieces(param)) or not results:
            is_system = content.role == "system"
            messages.append(Message.of("system", content.texts(param)) if is_system else Message.of("user", pieces))
    return messages


def _extended(turn: Message, content: _Content, index: int) -> Message:
    param = f"contents[{index}]"
    calls = tuple(
        ToolCall(call.id or f"call_{index}_{place}", call.name, json_text(call.args))
        for place, part in enumerate(content.parts)
        if (call := part.function_call)
    )
    thoughts = (turn.reasoning or "") + "".join(content.texts(param, thoughts=True))
    signed = [read_signature(part.thought_signature) for part in content.parts]
    foreign = [part.thought_signature for part, ours in zip(content.parts, signed, strict=True) if not any(ours)]
    return replace(
        turn,
        text=turn.text + "".join(content.texts(param)),
        reasoning="".join(reasoning for reasoning, _ in signed) or thoughts or None,
        signatures=turn.signatures + signatures_of(thoughts, *(packed for _, packed in signed), *foreign),
        tool_calls=turn.tool_calls + calls,
    )


def _call_of(result: FunctionResponse, unanswered: list[ToolCall]) -> ToolCall | None:
    """A result without a known id answers the first open call of its name."""
    by_id = (call for call in unanswered if call.id == result.id)
    by_name = (call for call in unanswered if call.name == result.name)
    call = next(by_id, None) or next(by_name, None)
    if call:
        unanswered.remove(call)
    return call
