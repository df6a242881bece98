"""A message's parts as any protocol writes them. Clients carry one protocol's parts into another."""

from typing import Any, NamedTuple

from gateway.conversation import Image, Json, Piece
from gateway.errors import invalid
from gateway.protocols.common.dropped import leave_out
from gateway.protocols.common.images import image_at, inline_file, inline_image, pdf_at
from gateway.protocols.common.notes import noted, record, unreadable
from gateway.protocols.common.unread import Unread
from gateway.protocols.common.wire import json_text

_TEXTS = ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")
_CALLS_AND_RESULTS = ("tool_use", "tool_result", "_tool_listing", "_call", "_call_output", "tool-call", "tool-result")
_MARKS = ("fallback", "step-start")  # they say nothing to a model
_HEADINGS = ("title", "source", "context")
_UNTYPED_MEDIA = {"audio_url", "input_audio", "video_url", "image_embeds", "file", "fileData", "file_data"}
_UNREAD = Unread(
    no_effect=("type", "id", "index", "uuid", "cache_control", "prompt_cache_breakpoint", "logprobs", "parsed"),
    usual={
        "citations": ({"enabled": False},),
        "detail": ("auto",),
        "status": ("completed",),
        "caller": ({"type": "direct"},),
        "transformations": ({"oversized_image": "downsize"},),
    },
)


class Thought(NamedTuple):
    text: str
    param: str


def account_for_rest(part: Json, param: str, *read: str) -> None:
    """For a part of which only the fields in `read` were taken."""
    _UNREAD.account_for({name: value for name, value in part.items() if name not in read}, param)


def read_part(part: Json, param: str) -> list[Piece | Thought]:
    """A call or a result that its protocol's reader has not taken becomes a line of JSON."""
    kind = part.get("type")
    if not kind and not isinstance(part.get("text"), str):
        return [_untyped(part, param)]
    if not kind:
        kind = "thinking" if part.get("thought") else "text"
    if kind in _TEXTS:
        return [_text(part, param)]
    match kind, part:
        case "thinking" | "reasoning", _:
            return [_thought(part, param)]
        case "redacted_thinking", _:
            leave_out(param)
            return []
        case "image" | "image_url" | "input_image", _:
            return [_image(part, param)]
        case "document", {"source": dict(source)}:
            return _document(part, source, param)
        case "search_result", {"content": content}:
            account_for_rest(part, param, "content", *_HEADINGS)
            return [*_heading(part), *read_parts(content, f"{param}.content")]
        case _, {"file_url": str(url)} | {"document_url": str(url)}:
            account_for_rest(part, param, "file_url", "document_url", "filename")
            return [pdf_at(url, param)]
        case "file", {"file": dict(file)}:
            account_for_rest(part, param, "file")
            return _file(file, param)
        case "input_file" | "file", _:
            return _file(part, param)
        case "tool_reference", {"tool_name": str(name)}:
            account_for_rest(part, param, "tool_name")
            return [f"Tool found: {name}"]
        case str(), _ if kind.endswith(_CALLS_AND_RESULTS):
            return [record(kind, part, param)]
        case _, {"text": str()}:
            return [_text(part, param)]
    if kind in _MARKS:
        return []
    return [unreadable(f"a part of type {kind}", param)]


def read_parts(content: Any, param: str) -> list[Piece | Thought]:
    parts = content if isinstance(content, list) else [] if content is None else [content]
    return [
        each
        for index, part in enumerate(parts)
        for each in read_part(part if isinstance(part, dict) else {"text": str(part)}, f"{param}[{index}]")
    ]


def pieces_for(role: str, read: list[Piece | Thought]) -> list[Piece]:
    """Templates and upstreams take an image only from a user or a tool, and reasoning only from the assistant."""
    pieces: list[Piece] = []
    for piece in read:
        if isinstance(piece, Thought):
            if piece.text and role != "assistant":
                leave_out(piece.param)
        elif isinstance(piece, Image) and role not in ("user", "tool"):
            pieces.append(noted(piece))
        else:
            pieces.append(piece)
    return pieces


def reasoning_in(read: list[Piece | Thought]) -> str | None:
    return "\n".join(each.text for each in read if isinstance(each, Thought) and each.text) or None


def _text(part: Json, param: str) -> str:
    name = "text" if "text" in part else "refusal"
    if name not in part:
        raise invalid(f"{param}.text", "it is required")
    if not isinstance(part[name], str | None):
        raise invalid(f"{param}.text", "it should be a string")
    if not part.keys() <= {"type", name}:
        account_for_rest(part, param, name, "thought")
    return part[name] or ""


def _thought(part: Json, param: str) -> Thought:
    name = next(filter(part.get, ("thinking", "reasoning")), "text")
    account_for_rest(part, param, name, "thought", "signature")
    return Thought(_text_in(part.get(name)), param)


def _untyped(part: Json, param: str) -> Piece:
    """vLLM's short form of an image, one of Gemini's parts, or a tool's own JSON."""
    match part:
        case {"image_url": _}:
            return _image(part, param)
        case {"inlineData": {"data": str(data), **others}} | {"inline_data": {"data": str(data), **others}}:
            account_for_rest(part, param, "inlineData", "inline_data")
            return inline_image(data, str(others.get("mimeType") or others.get("mime_type") or ""), param)
    media = [name for name in part.keys() & _UNTYPED_MEDIA if name != "file" or isinstance(part[name], dict)]
    if media:
        return unreadable(f"a part of type {min(media)}", param)
    return json_text(part)


def _document(part: Json, source: Json, param: str) -> list[Piece | Thought]:
    account_for_rest(part, param, *_HEADINGS)
    account_for_rest(source, f"{param}.source", "data", "media_type", "content", "url", "file_id")
    match source:
        case {"type": "text", "data": str(text)}:
            return [*_heading(part), text]
        case {"type": "content", "content": content}:
            return [*_heading(part), *read_parts(content, f"{param}.content")]
        case {"url": str(url)}:
            return [*_heading(part), pdf_at(url, param)]
        case {"file_id": str()}:
            return [*_heading(part), _by_id(param, part.get("title"))]
    file = inline_file(source.get("data"), source.get("media_type"), part.get("title"), param)
    if isinstance(file, str):
        return [*_heading(part), file]
    return [*_heading(part | {"title": None}), file]  # the file has the title as its name


def _file(file: Json, param: str) -> list[Piece | Thought]:
    """A text follows its file's name, by which a question may refer to it."""
    name = file.get("filename")
    if file.get("file_id") and not file.get("file_data"):
        return [_by_id(param, name)]
    account_for_rest(file, param, "file_data", "filename")
    content = inline_file(file.get("file_data"), None, name, param)
    if isinstance(content, str):
        return [*_heading({"title": name}), content]
    return [content]


def _by_id(param: str, name: Any) -> Image:
    return unreadable("a file that is given by its file_id", param, name)


def _heading(part: Json) -> list[str]:
    return [each for name in _HEADINGS if isinstance(each := part.get(name), str) and each]


def _text_in(thought: Any) -> str:
    """Mistral's is a list of text parts."""
    if isinstance(thought, list):
        return "".join(_text_in(each.get("text") if isinstance(each, dict) else each) for each in thought)
    return thought if isinstance(thought, str) else ""


def _image(part: Json, param: str) -> Piece:
    name = next(filter(part.get, ("image_url", "source")), "image")
    given, detail = part.get(name), part.get("detail")
    if isinstance(given, dict):
        detail = given.get("detail", detail)
        account_for_rest(given, f"{param}.{name}", "url", "detail", "data", "media_type", "file_id")
    if given:
        account_for_rest(part, param, name, "detail")
    match given:
        case str(url) | {"url": str(url)}:
            return image_at(url, param, detail if isinstance(detail, str) else None)
        case {"data": str(data), **others}:
            return inline_image(data, str(others.get("media_type") or ""), param)
    if part.get("file_id") or (isinstance(given, dict) and given.get("file_id")):
        return unreadable("an image that is given by its file_id", param)
    return Image(param, problem="an image needs a URL, or base64 data")
