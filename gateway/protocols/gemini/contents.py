"""Gemini's contents and their parts, as messages."""

from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import BeforeValidator, ConfigDict
from pydantic.alias_generators import to_camel

from gateway.conversation import PDF, Message, Piece, ToolCall
from gateway.protocols.common.fields import as_parts, listed
from gateway.protocols.common.foreign_parts import pieces_for, read_part
from gateway.protocols.common.images import image_at, inline_image, pdf_at
from gateway.protocols.common.notes import file_as_text, note, record
from gateway.protocols.common.signed_reasoning import signatures_of
from gateway.protocols.common.wire import WireModel, json_text
from gateway.protocols.gemini.signatures import read_signature

_FILES_API = "generativelanguage.googleapis.com"


class GeminiModel(WireModel):
    """Google's SDK mixes both spellings in one body."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True)


class FunctionCall(GeminiModel):
    id: str | None = None
    name: str
    args: dict[str, Any] = {}


class Blob(GeminiModel):
    mime_type: str = ""
    data: str = ""
    file_uri: str = ""


class MediaPart(GeminiModel):
    inline_data: Blob | None = None
    file_data: Blob | None = None

    def images(self, param: str) -> list[Piece]:
        if blob := self.inline_data:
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
            return [file_as_text(None, file.mime_type)]
        image = image_at(file.file_uri, param)
        return [image if isinstance(image, str) else replace(image, media_type=image.media_type or file.mime_type)]


class FunctionResponse(GeminiModel):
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

    def neutral(self, param: str, call_id: str) -> Message:
        images = [each for index, part in enumerate(self.parts) for each in part.images(f"{param}.parts[{index}]")]
        return Message.of("tool", [self.text, *images], tool_call_id=call_id)


class Part(MediaPart, extra="allow"):
    text: str | None = None
    thought: bool = False
    thought_signature: str = ""
    function_call: FunctionCall | None = None
    function_response: FunctionResponse | None = None

    @property
    def texts(self) -> list[str]:
        """Of a part that has no media, call or result."""
        if self.text is not None:
            return [self.text]
        if self.model_fields_set & {"inline_data", "file_data", "function_call", "function_response"}:
            return []
        if isinstance((extra := self.model_extra or {}).get("type"), str):  # another protocol's part
            return [*map(str, pieces_for("system", read_part(extra, "contents")))]
        others = {to_camel(name): each for name, each in extra.items() if isinstance(each, dict)}
        for name in others.keys() & {
            "executableCode",
            "codeExecutionResult",
            "toolCall",
            "toolResponse",
            "audioTranscription",
        }:
            return [f"\n{record(name, others[name])}\n"]
        return [note(f"a part of type {name}") for name in others if not name.endswith(("Metadata", "Resolution"))][:1]


def _as_content(given: Any) -> Any:
    return {"parts": given} if isinstance(given, str | list) else given


def _lower_role(role: Any) -> Any:
    return {"": "user", "assistant": "model"}.get(role.lower(), role.lower()) if isinstance(role, str) else role


class _Content(GeminiModel):
    role: Annotated[Literal["user", "model", "function", "tool", "system"], BeforeValidator(_lower_role)] = "user"
    parts: Annotated[list[Part], BeforeValidator(as_parts)] = []

    def pieces(self, param: str, thoughts: bool = False) -> list[Piece]:
        pieces: list[Piece] = []
        for index, part in enumerate(self.parts):
            if part.thought == thoughts:
                pieces += part.images(f"{param}.parts[{index}]")
                pieces += part.texts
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
            continue
        results = [
            result.neutral(f"{param}.parts[{place}].functionResponse", _call_id(result, unanswered))
            for place, part in enumerate(content.parts)
            if (result := part.function_response)
        ]
        messages += results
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


def _call_id(result: FunctionResponse, unanswered: list[ToolCall]) -> str:
    """A result without a known id answers the first open call of its name."""
    by_id = (call for call in unanswered if call.id == result.id)
    by_name = (call for call in unanswered if call.name == result.name)
    if (call := next(by_id, None) or next(by_name, None)) is None:
        return result.id or ""
    unanswered.remove(call)
    return call.id
