"""Some strings of a request hold text in an encoding. These take it out for a guard, and put a changed one back."""

import base64
import json
import mimetypes
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from gateway.conversation import PDF, Json
from gateway.protocols.common import signed_reasoning
from gateway.protocols.common.images import decoded_slices
from gateway.protocols.common.notes import charset_of, file_as_text
from gateway.protocols.gemini.signatures import read_signature, sign
from gateway.protocols.responses.compaction import SUMMARY_PREFIX
from gateway.sse.payloads import text_at

_URLS = ("url", "imageurl", "fileurl", "fileuri", "videourl", "audiourl", "image", "images")
_FILES = ("data", "filedata", "result")
_MEDIA_TYPES = ("media_type", "mediaType", "mime_type", "mimeType")
_BINARY_TYPES = ("image/", "audio/", "video/", PDF)


class Wrapped(NamedTuple):
    content: Any
    wrap: Callable[[Any], str]  # encodes a changed content in the same way


class Media(NamedTuple):
    """This is an image, or another file that is not text."""

    url: str  # which may be a data URL
    is_image: bool


def arguments_in(text: str) -> Wrapped | None:
    """Parse a call's arguments. A guard that changed their JSON as text could break an escape or a quote."""
    try:
        arguments = json.loads(text)
    except ValueError:
        return None
    return Wrapped(arguments, lambda changed: json.dumps(changed, ensure_ascii=False))


def packed_in(signature: str) -> Wrapped | None:
    """Return what raygate itself has packed into a signature: a summary, or reasoning. Others' stay sealed."""
    if signature.startswith(SUMMARY_PREFIX):
        with suppress(ValueError):
            summary = json.loads(base64.urlsafe_b64decode(signature.removeprefix(SUMMARY_PREFIX)))
            return Wrapped(summary, lambda changed: SUMMARY_PREFIX + _packed(changed))
        return None

    blocks = signed_reasoning.blocks_in(signature)
    if blocks:
        return Wrapped(blocks, lambda _: signed_reasoning.FOREIGN)  # its maker would refuse a changed one

    reasoning, signatures = read_signature(signature)
    if reasoning or signatures:
        content = {"text": reasoning, "signature": signatures}
        return Wrapped(content, lambda changed: sign(changed["text"], changed["signature"]))
    return None


def file_in(value: str, name: str, holder: Json, is_image: bool) -> Wrapped | Media | None:
    """Return a text file's content, or another file as it is. The result is None if the value is no file."""
    if name not in _URLS and name not in _FILES:
        return None
    media_type = _media_type_in(holder)
    if value[:5].lower() == "data:" and "," in value:
        return _file_at(value)
    if " " in value or "@" in value:  # which neither base64 nor a usual URL has
        return None

    if value[:8].lower().startswith(("http://", "https://")):
        if is_image or media_type.startswith("image/"):
            return Media(value, is_image=True)
        return None
    if is_image and not media_type:
        media_type = "image/png"
    is_base64 = name in _FILES and holder.get("type") != "text" and (media_type or name == "filedata")
    if not is_base64:
        return None

    text = _text_of(value, media_type)
    if text is None:
        return Media(f"data:{media_type};base64,{value}", media_type.startswith("image/"))
    return Wrapped(text, lambda changed: _encoded(changed, media_type))


def _file_at(url: str) -> Wrapped | Media | None:
    head, _, encoded = url.partition(",")
    media_type = head[5:].lower()
    if media_type.endswith(";base64"):
        media_type = media_type.removesuffix(";base64")
        text = _text_of(encoded, media_type)
    else:
        content = file_as_text(f"data:text/plain,{encoded}", None, None, "")
        text = str(content)

    if text is not None:
        return Wrapped(text, lambda changed: f"data:{media_type};base64,{_encoded(changed, media_type)}")
    if " " in encoded or "@" in encoded:
        return None
    return Media(url, media_type.startswith("image/"))


def _media_type_in(holder: Json) -> str:
    for name in _MEDIA_TYPES:
        if text_at(holder, name):
            return text_at(holder, name).lower()
    if text_at(holder, "format") and "data" in holder:  # as in OpenAI's `input_audio`
        return f"audio/{holder['format']}"
    file_name = text_at(holder, "filename") or text_at(holder, "name")
    return mimetypes.guess_type(file_name[-200:])[0] or ""


def _text_of(encoded: str, media_type: str) -> str | None:
    """Decode a file as a local model would get it. An upstream reads more types, so any that is UTF-8 counts too."""
    content = file_as_text(encoded, media_type, None, "")
    if isinstance(content, str):
        return content
    if media_type.startswith(_BINARY_TYPES):
        return None
    with suppress(ValueError):
        data = b"".join(decoded_slices(encoded))
        if b"\0" not in data and not data.startswith(b"%PDF"):
            return data.decode()
    return None


def _encoded(text: str, media_type: str) -> str:
    charset = "utf-8"
    with suppress(LookupError):
        charset = charset_of(media_type)
    return base64.b64encode(text.encode(charset, errors="replace")).decode()


def _packed(content: Any) -> str:
    return base64.urlsafe_b64encode(json.dumps(content).encode()).decode()
