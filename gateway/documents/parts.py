"""This module finds the parts of a request that hold or name a file, and writes the parts that take their place.

It works on the JSON of any protocol, so that guards, local models and upstreams all get the same result.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from gateway.conversation import PDF, Image, Json
from gateway.protocols.common.images import base64_of, url_of
from gateway.protocols.common.newest import newest_places, said_in
from gateway.protocols.common.notes import file_name_of
from gateway.sse.payloads import object_at, text_at

Path = tuple[str | int, ...]
_Found = TypeVar("_Found")

OWN_ID = re.compile(r"file-[0-9a-f]{32}")
_OWN_URI = re.compile(rf"(?:.*/files/|files/)?({OWN_ID.pattern})(?:/content)?")
_PDF_IN_BASE64 = "JVBER"
_TOOL_RESULTS = ("functionResponse", "function_response")
_HOLDERS = ("content", "output", "parts", "source", *_TOOL_RESULTS)
_WRAPPERS = ("generateContentRequest", "generate_content_request")  # of a request to count tokens
_IMAGE_TYPES = ("image", "image_url", "input_image")
_FILE_TYPES = ("document", "document_url", "file", "input_file")
_BLOBS = ("inlineData", "inline_data", "fileData", "file_data")
_DEEPEST = 12  # no protocol has a part further down
_HEADINGS = ("title", "context")


@dataclass(frozen=True, slots=True)
class FilePart:
    """This is a part that has a PDF, or that names a file. Exactly one of `id`, `url` and `encoded` is set."""

    path: Path
    part: Json
    turn: int
    is_new: bool  # the user has just sent it
    name: str = ""
    id: str = ""
    url: str = ""
    encoded: str = ""  # base64

    @property
    def param(self) -> str:
        steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path]
        return "".join(steps).removeprefix(".")

    def as_text(self, text: str) -> Json:
        """Return a part with this text, in the request's own protocol."""
        headings = [self.part[name] for name in _HEADINGS if text_at(self.part, name)]
        text = "\n".join([*headings, text])
        if self._is_in_function_response:  # which holds only files
            return self.as_file(text.encode(errors="replace"), "text/plain")
        if "contents" in self.path:
            return {"text": text}
        kind = "input_text" if self.path[0] == "input" else "text"
        return {"type": kind, "text": text} | self._kept("cache_control")

    def as_file(self, data: bytes, media_type: str, name: str = "") -> Json:
        """Return a part with this content, in the request's own protocol."""
        file = Image("", data, media_type)
        is_image = media_type.startswith("image/")
        if "contents" in self.path:
            return {"inlineData": {"mimeType": media_type, "data": base64_of(file)}}
        if "source" in self.part:
            source = {"type": "base64", "media_type": media_type, "data": base64_of(file)}
            if is_image:
                return {"type": "image", "source": source} | self._kept("cache_control")
            return self.part | {"type": "document", "source": source}

        content = {"filename": name or "file.pdf", "file_data": url_of(file)}
        if self.path[0] == "input":
            if is_image:
                return {"type": "input_image", "image_url": url_of(file), "detail": "auto"} | self._kept("detail")
            return {"type": "input_file", **content} | self._kept("detail")
        if is_image:
            return {"type": "image_url", "image_url": {"url": url_of(file)}}
        return {"type": "file", "file": content}

    def as_pieces(self, pieces: Sequence[str | bytes]) -> list[Json]:
        """Return the parts for texts and JPEG images. Only a local model gets more than one piece."""
        if len(pieces) == 1:
            return [self.as_text(str(pieces[0]))]
        if self._is_in_function_response:
            return [self._as_piece(piece) for piece in pieces]
        # Every protocol's reader takes this one part, so the parts after it keep their places.
        return [self.as_document(pieces)]

    def as_document(self, pieces: Sequence[str | bytes]) -> Json:
        content = [_as_block(piece) for piece in pieces]
        return {"type": "document", "source": {"type": "content", "content": content}} | self._kept(*_HEADINGS)

    def with_headings_of(self, document: Json) -> "FilePart":
        """Take the headings back from a part that `as_document` has made, since a guard may have changed them."""
        return replace(self, part=self.part | {name: document.get(name) for name in _HEADINGS})

    def _as_piece(self, piece: str | bytes) -> Json:
        if isinstance(piece, str):
            return self.as_text(piece)
        return self.as_file(piece, "image/jpeg")

    @property
    def asks_for_citations(self) -> bool:
        return bool(object_at(self.part, "citations").get("enabled"))

    @property
    def _is_in_function_response(self) -> bool:
        return any(step in _TOOL_RESULTS for step in self.path)

    def _kept(self, *names: str) -> Json:
        return {name: self.part[name] for name in names if self.part.get(name)}


def _as_block(piece: str | bytes) -> Json:
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    return {"type": "image", "source": {"media_type": "image/jpeg", "data": base64_of(Image("", piece))}}


def texts_in(document: Json) -> list[str]:
    """Return the texts of a part that `as_document` has made."""
    return [block["text"] for block in document["source"]["content"] if "text" in block]


def file_parts(fields: Json, input_param: str) -> list[FilePart]:
    """Return the parts of the conversation that hold a PDF, or that name a file by its id or its URL."""
    root, turns = _conversation_in(fields, input_param)
    found = list(_found_in(turns, root, _file_of))
    if not found:
        return []
    newest = _newest_among(turns, may_be_continued=input_param == "messages")
    is_one_turn = not isinstance(turns, list)
    parts = []
    for path, part, where in found:
        turn = _turn_at(path, root)
        parts.append(FilePart(path, part, turn, is_one_turn or turn in newest, **where))
    return parts


def image_turns(fields: Json, input_param: str) -> list[int]:
    """Return the turn of each image in the conversation."""
    root, turns = _conversation_in(fields, input_param)
    return [_turn_at(path, root) for path, _, _ in _found_in(turns, root, _is_image)]


def _conversation_in(fields: Json, input_param: str) -> tuple[Path, Any]:
    for wrapper in _WRAPPERS:
        if input_param in object_at(fields, wrapper):
            return (wrapper, input_param), fields[wrapper][input_param]
    return (input_param,), fields.get(input_param)


def _turn_at(path: Path, root: Path) -> int:
    """A conversation of one turn need not be a list."""
    steps = path[len(root) :]
    if steps and isinstance(steps[0], int):
        return steps[0]
    return 0


def _newest_among(turns: Any, may_be_continued: bool) -> set[int]:
    if not isinstance(turns, list):
        return set()
    said = [said_in(turn) for turn in turns]
    if may_be_continued and said[-1].role == "assistant":
        said.pop()
    return newest_places(said)


def _found_in(value: Any, path: Path, look: Callable[[Json], _Found | None]) -> Iterator[tuple[Path, Json, _Found]]:
    if len(path) > _DEEPEST:
        return
    if isinstance(value, list):
        for place, item in enumerate(value):
            if isinstance(item, dict):
                yield from _found_in(item, (*path, place), look)
    elif isinstance(value, dict):
        found = None
        if path[-1] != "source":
            found = look(value)
        if found:
            yield path, value, found
            return
        for name in _HOLDERS:
            inner = value.get(name)
            if isinstance(inner, list | dict):
                yield from _found_in(inner, (*path, name), look)


def _is_image(part: Json) -> bool:
    if part.get("type") in _IMAGE_TYPES:
        return True
    media_types = [_first_text(object_at(part, member), "mimeType", "mime_type") for member in _BLOBS]
    return any(media_type[:6].lower() == "image/" for media_type in media_types)


def _file_of(part: Json) -> dict[str, str] | None:
    """Return where a part's file is. Text and images that need no look-up give None, since readers take those."""
    kind = part.get("type")
    if kind is None:
        return _untyped_file_of(part)
    if kind not in _FILE_TYPES and kind not in _IMAGE_TYPES:
        return None
    file = object_at(part, "file") or object_at(part, "source") or object_at(part, "image_url") or part
    if file.get("type") in ("text", "content"):
        return None

    name = file_name_of(file.get("filename"))
    given = _first_text(file, "file_data", "data", "file_url", "document_url", "url", "image_url")
    if given:
        return _pdf_in(given, text_at(file, "media_type"), name, is_file=kind in _FILE_TYPES)
    if text_at(file, "file_id"):
        return {"id": file["file_id"], "name": name}
    return None


def _untyped_file_of(part: Json) -> dict[str, str] | None:
    for member in _BLOBS:
        blob = part.get(member)
        if not isinstance(blob, dict):
            continue
        given = _first_text(blob, "data", "fileUri", "file_uri")
        own = _OWN_URI.fullmatch(given[:2000])
        if own:
            return {"id": own[1]}
        media_type = _first_text(blob, "mimeType", "mime_type")
        is_file = media_type.lower() == PDF or (not media_type and given[-4:].lower() == ".pdf")
        if "data" in blob or _is_url(given) or given.startswith("data:"):
            return _pdf_in(given, media_type, "", is_file)
    return None


def _pdf_in(given: str, media_type: str, name: str, is_file: bool) -> dict[str, str] | None:
    if _is_url(given):
        if is_file:
            return {"url": given, "name": name}
        return None
    start = 0
    if given[:5].lower() == "data:":
        start = given.find(",", 0, 256) + 1
        media_type = given[5:start]
    is_called_pdf = media_type[:256].lower().startswith(PDF) or (not media_type and name.lower().endswith(".pdf"))
    if is_called_pdf or given.startswith(_PDF_IN_BASE64, start):
        return {"encoded": given[start:], "name": name}
    return None


def _is_url(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def _first_text(holder: Json, *names: str) -> str:
    for name in names:
        if text_at(holder, name):
            return text_at(holder, name)
    return ""


def with_parts(fields: Json, changes: Mapping[Path, Callable[[Json], list[Json]]]) -> Json:
    """Return a copy in which the part at each path has become what its function makes of it."""
    changed = fields
    for path in reversed(list(changes)):  # a part that becomes several moves those after it
        changed = _changed(changed, path, changes[path])
    return changed


def _changed(holder: Any, path: Path, change: Callable[[Json], list[Json]]) -> Any:
    step = path[0]
    if len(path) > 1:
        copied = holder.copy()
        copied[step] = _changed(holder[step], path[1:], change)
        return copied
    parts = change(holder[step])
    if isinstance(step, int):
        return [*holder[:step], *parts, *holder[step + 1 :]]
    if len(parts) == 1:  # a part that stood in no list stays where its path finds it
        return holder | {step: parts[0]}
    return holder | {step: parts}
