"""Text in place of what a model cannot read. A client resends its history, so a refusal would end the conversation."""

import base64
import mimetypes
from contextlib import suppress
from typing import Any

from gateway.conversation import Image, Json
from gateway.protocols.common.wire import json_text

_LONGEST_RECORD = 20_000
_OPAQUE = {"type", "id", "call_id", "tool_use_id", "status", "caller", "cache_control", "signature", "fingerprint"}
_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/x-yaml", "application/yaml")


def note(what: Any, name: Any = None) -> str:
    named = f" '{name[:200]}'" if name and isinstance(name, str) else ""
    return f"[Left out, since the model cannot read it: {str(what)[:80]}{named}]"


def note_for(image: Image) -> str:
    return note(f"a file of type {image.media_type}", image.file_name) if image.is_pdf else note("an image")


def file_as_text(encoded: Any, media_type: Any, name: Any = None) -> str:
    """A text file's content, or a note for any other. `encoded` is base64, or a data URL."""
    if isinstance(encoded, str) and encoded[:5].lower() == "data:":
        media_type, _, encoded = encoded[5:].partition(",")
    elif isinstance(name, str) and not media_type:
        media_type = mimetypes.guess_type(name[-200:])[0]
    if isinstance(encoded, str) and str(media_type).lower().startswith(_TEXT_TYPES):
        with suppress(ValueError):
            return base64.urlsafe_b64decode(encoded + "==").decode(errors="replace")
    return note(
        f"a file of type {media_type.partition(';')[0]}" if media_type and isinstance(media_type, str) else "a file",
        name,
    )


def record(kind: Any, fields: Json) -> str:
    """What happened at another provider, such as a search that it ran."""
    text = json_text(readable(fields))
    return f"[{str(kind)[:80]}: {text[:_LONGEST_RECORD]}{'…' * (len(text) > _LONGEST_RECORD)}]"


def readable(value: Any) -> Any:
    """Without ids, and without what is encrypted or binary."""
    if isinstance(value, list):
        return [*map(readable, value)]
    if not isinstance(value, dict):
        return value
    hidden = _OPAQUE | ({"data"} if value.get("type") == "base64" else set())
    kept = ((name, each) for name, each in value.items() if not name.startswith("encrypted") and each is not None)
    return {name: readable(each) for name, each in kept if name not in hidden}
