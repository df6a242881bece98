"""An event's JSON.

The standard library reads it, since orjson would round a large integer and refuse half of a surrogate pair.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gateway.conversation import Json, arguments_object
from gateway.errors import GatewayError
from gateway.sse.framing import Frame, frames_of

_decode = json.JSONDecoder().decode
_encode = json.JSONEncoder(separators=(",", ":")).encode


def malformed(problem: str) -> GatewayError:
    return GatewayError(f"The upstream's reply is malformed: {problem}.", 502, "upstream_malformed")


def load(data: bytes) -> Any:
    try:
        return _decode(data.decode())
    except (ValueError, RecursionError):
        raise malformed("it is not JSON") from None


def dump(value: Any) -> bytes:
    return _encode(value).encode()


def values_of(stream: bytes) -> Iterator[Any]:
    """The JSON of whole events."""
    for frame in frames_of(stream):
        with suppress(GatewayError):
            yield load(frame.data or b"")


@dataclass(slots=True)
class Payload:
    """Without a frame, it is of our own making. Unless it is changed, a frame's bytes are what goes out."""

    value: Any
    frame: Frame | None = None
    is_changed: bool = False

    def set(self, holder: Json, name: str, value: Any) -> None:
        """`holder` is the value, or an object within it."""
        if name not in holder or holder[name] != value:
            holder[name] = value
            self.is_changed = True


# An upstream may put anything anywhere. These read what is not of the right type as absent.


def object_at(holder: Any, name: str) -> Json:
    value = holder.get(name) if isinstance(holder, dict) else None
    return value if isinstance(value, dict) else {}


def objects_at(holder: Any, name: str) -> list[Json]:
    values = holder.get(name) if isinstance(holder, dict) else None
    return [each for each in values if isinstance(each, dict)] if isinstance(values, list) else []


def text_at(holder: Any, name: str) -> str:
    value = holder.get(name) if isinstance(holder, dict) else None
    return value if isinstance(value, str) else ""


def count_at(holder: Any, name: str) -> int | None:
    value = holder.get(name) if isinstance(holder, dict) else None
    return value if type(value) is int and 0 <= value < 2**53 else None


def is_whole_object(pieces: list[str]) -> bool:
    """Whether a call's arguments have all come."""
    if not next((piece for piece in reversed(pieces) if piece.strip()), "").rstrip().endswith("}"):
        return False
    return arguments_object(joined(pieces)) is not None


def joined(pieces: list[str]) -> str:
    """An upstream may cut a surrogate pair in two."""
    return "".join(pieces).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def encodable(text: str) -> str:
    """JSON can hold half of a surrogate pair, and UTF-8 cannot."""
    return text.encode(errors="replace").decode()
