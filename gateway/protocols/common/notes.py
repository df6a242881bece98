"""A note stands for what a model cannot read. A client resends its history, so a refusal would end the conversation."""

import base64
import codecs
import mimetypes
import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote_to_bytes

from gateway.conversation import Image, Json, Piece
from gateway.protocols.common.dropped import leave_out
from gateway.protocols.common.wire import json_text

_LONGEST_RECORD = 20_000
_ENVELOPE = {"type", "id", "call_id", "tool_use_id", "caller", "signature", "fingerprint"}
_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/x-yaml", "application/yaml")
_CHARSET = re.compile(r'(?i); *charset="?([^;" ]{1,40})')
_NO_CHARSETS = ("idna", "punycode", "unicode-escape", "raw-unicode-escape", "utf-7")  # Python has them as codecs
_UTF_16_MARKS = (b"\xff\xfe", b"\xfe\xff")
_TO_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/")


def file_name_of(name: Any) -> str:
    if isinstance(name, str):
        return name[:200]
    return ""


def note(what: Any, name: Any = None) -> str:
    subject = str(what)[:80]
    file_name = file_name_of(name)
    if file_name:
        subject += f" '{file_name}'"
    return f"[Left out, since the model cannot read it: {subject}]"


def note_for(image: Image) -> str:
    if image.is_pdf:
        return note(f"a file of type {image.media_type}", image.file_name)
    return note(image.what, image.file_name)


def noted(image: Image) -> str:
    """Return the note that stands for a part, and tell the caller of it."""
    leave_out(image.param)
    return note_for(image)


def unreadable(what: str, param: str, name: Any = None) -> Image:
    """Return a part that no model can be shown. Its place in the conversation decides whether it is refused."""
    what = what[:80]
    return Image(param, problem=f"the model cannot read {what}", file_name=file_name_of(name), what=what)


def file_as_text(encoded: Any, media_type: Any, name: Any, param: str) -> Piece:
    """Return a text file's content. Any other file is unreadable. `encoded` is base64, or a data URL."""
    is_base64 = True
    if isinstance(encoded, str) and encoded[:5].lower() == "data:":
        media_type, _, encoded = encoded[5:].partition(",")
        is_base64 = media_type.lower().endswith("base64")
    elif isinstance(name, str) and not media_type:
        media_type = mimetypes.guess_type(name[-200:])[0]

    if isinstance(encoded, str) and str(media_type).lower().startswith(_TEXT_TYPES):
        try:
            data = _from_base64(encoded) if is_base64 else unquote_to_bytes(encoded)
        except ValueError:
            return unreadable("a file whose data is not base64", param, name)
        with suppress(LookupError, ValueError):
            return _decoded(data, charset_of(str(media_type)))
        return unreadable("a file in an unknown charset", param, name)

    if media_type and isinstance(media_type, str):
        return unreadable(f"a file of type {media_type.partition(';')[0]}", param, name)
    return unreadable("a file", param, name)


def text_of_file(data: bytes) -> str | None:
    """Return the content of a file of no stated type, or None if it is not text."""
    if b"\0" in data and not data.startswith(_UTF_16_MARKS):
        return None
    return _decoded(data, "utf-8").removeprefix("\ufeff")


def _from_base64(encoded: str) -> bytes:
    """Decode either alphabet, with line breaks or missing padding. Raise for plain text, which would give noise."""
    digits = encoded.strip().encode("ascii").translate(_TO_STANDARD_BASE64, b"\r\n").rstrip(b"=")
    padding = b"=" * (-len(digits) % 4)
    return base64.b64decode(digits + padding, validate=True)


def charset_of(media_type: str) -> str:
    stated = _CHARSET.search(media_type[:256])
    if stated is None:
        return "utf-8"
    charset = codecs.lookup(stated[1]).name
    if charset in _NO_CHARSETS:
        raise LookupError(charset)
    return charset


def _decoded(data: bytes, charset: str) -> str:
    """Decode a text file. Windows saves text as UTF-16, or in its own code page, and clients call either UTF-8."""
    if data.startswith(_UTF_16_MARKS) and charset != "utf-32":
        return data.decode("utf-16", errors="replace")
    if charset not in ("utf-8", "ascii"):
        return data.decode(charset, errors="replace")
    text = data.decode(errors="replace")
    has_utf_8_letters = not text.replace("\ufffd", "").isascii()
    if has_utf_8_letters or data.isascii():
        return text
    return data.decode("cp1252", errors="replace")


def record(kind: Any, fields: Json, param: str) -> str:
    """Return a line for what happened at another provider, such as a search that it ran."""
    text = json_text(readable(fields, param))
    if len(text) > _LONGEST_RECORD:
        leave_out(param)
        text = text[:_LONGEST_RECORD] + "…"
    return f"[{str(kind)[:80]}: {text}]"


def readable(fields: Json, param: str) -> Json:
    """Return a part's or an item's own content, without its ids and what is encrypted or binary."""
    content = {name: value for name, value in fields.items() if name not in _ENVELOPE}
    if content.get("status") == "completed":
        del content["status"]
    shown: Json = _without_opaque(content, param)
    return shown


def _without_opaque(value: Any, param: str) -> Any:
    if isinstance(value, list):
        return [_without_opaque(item, param) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for name, member in value.items():
        if member is None or name == "cache_control":
            continue
        is_binary = name == "data" and value.get("type") == "base64"
        if is_binary or name.startswith("encrypted"):
            leave_out(param)
        else:
            kept[name] = _without_opaque(member, param)
    return kept
