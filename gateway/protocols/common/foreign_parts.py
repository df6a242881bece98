"""A message's parts as any protocol writes them. Clients carry one protocol's parts into another."""

from typing import Any, NamedTuple

from gateway.conversation import Image, Json, Piece
from gateway.errors import invalid
from gateway.protocols.common.images import image_at, inline_file, inline_image, pdf_at
from gateway.protocols.common.notes import note, note_for, record
from gateway.protocols.common.wire import json_text

_TEXTS = ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")
_CALLS_AND_RESULTS = ("tool_use", "tool_result", "_tool_listing", "_call", "_call_output", "tool-call", "tool-result")
_SILENT = ("redacted_thinking", "fallback", "step-start")  # they say nothing to a model


class Thought(NamedTuple):
    text: str


def read_part(part: Json, param: str) -> list[Piece | Thought]:
    """A call or a result that its protocol's reader has not taken becomes a line of JSON."""
    if not (kind := part.get("type")) and not isinstance(part.get("text"), str):
        return [_untyped(part, param)]
    if (kind := kind or ("thinking" if part.get("thought") else "text")) in _TEXTS:
        if not isinstance(text := part.get("text", part.get("refusal")), str) and part.get("text", "") is not None:
            raise invalid(f"{param}.text", "it is required" if text is None else "it should be a string")
        return [text or ""]
    match kind, part:
        case "thinking" | "reasoning", _:
            return [Thought(_text_in(part.get("thinking") or part.get("reasoning") or part.get("text")))]
        case "image" | "image_url" | "input_image", _:
            return [_image(part, param)]
        case "document", {"source": {"type": "text", "data": str(text)}}:
            return [*_heading(part), text]
        case ("document", {"source": {"type": "content", "content": content}}) | (
            "search_result",
            {"content": content},
        ):
            return [*_heading(part), *read_parts(content, f"{param}.content")]
        case ("document", {"source": {"url": str(url)}}) | (_, {"file_url": str(url)} | {"document_url": str(url)}):
            return [pdf_at(url, param)]
        case "document", {"source": dict(source)}:
            return [inline_file(source.get("data"), source.get("media_type"), part.get("title"), param)]
        case ("file", {"file": dict(file)}) | ("input_file" | "file", file):
            return [inline_file(file.get("file_data"), None, file.get("filename"), param)]
        case "tool_reference", {"tool_name": str(name)}:
            return [f"Tool found: {name}"]
        case str(), _ if kind.endswith(_CALLS_AND_RESULTS):
            return [record(kind, part)]
        case _, {"text": str(text)}:
            return [text]
    return [] if kind in _SILENT else [note(f"a part of type {kind}")]


def read_parts(content: Any, param: str) -> list[Piece | Thought]:
    parts = content if isinstance(content, list) else [] if content is None else [content]
    return [
        each
        for index, part in enumerate(parts)
        for each in read_part(part if isinstance(part, dict) else {"text": str(part)}, f"{param}[{index}]")
    ]


def pieces_for(role: str, read: list[Piece | Thought]) -> list[Piece]:
    """Templates and upstreams take an image only from a user or a tool."""
    pieces = (each for each in read if not isinstance(each, Thought))
    return [note_for(each) if isinstance(each, Image) and role not in ("user", "tool") else each for each in pieces]


def reasoning_in(read: list[Piece | Thought]) -> str | None:
    return "\n".join(each.text for each in read if isinstance(each, Thought) and each.text) or None


def _untyped(part: Json, param: str) -> Piece:
    """vLLM's short form of an image, one of Gemini's parts, or a tool's own JSON."""
    match part:
        case {"image_url": _}:
            return _image(part, param)
        case {"inlineData": {"data": str(data), **others}} | {"inline_data": {"data": str(data), **others}}:
            return inline_image(data, str(others.get("mimeType") or others.get("mime_type") or ""), param)
    media = part.keys() & {"audio_url", "input_audio", "video_url", "image_embeds"}
    return note(f"a part of type {min(media)}") if media else json_text(part)


def _heading(part: Json) -> list[str]:
    return [each for name in ("title", "source", "context") if isinstance(each := part.get(name), str) and each]


def _text_in(thought: Any) -> str:
    """Mistral's is a list of text parts."""
    if isinstance(thought, list):
        return "".join(_text_in(each.get("text") if isinstance(each, dict) else each) for each in thought)
    return thought if isinstance(thought, str) else ""


def _image(part: Json, param: str) -> Piece:
    given = part.get("image_url") or part.get("source") or part.get("image")
    detail = given.get("detail", part.get("detail")) if isinstance(given, dict) else part.get("detail")
    match given:
        case str(url) | {"url": str(url)}:
            return image_at(url, param, detail if isinstance(detail, str) else None)
        case {"data": str(data), **others}:
            return inline_image(data, str(others.get("media_type") or ""), param)
    if part.get("file_id") or (isinstance(given, dict) and given.get("file_id")):
        return note("an image in another provider's files")
    return Image(param, problem="an image needs a URL, or base64 data")
