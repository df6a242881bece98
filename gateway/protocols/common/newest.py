"""This module finds the messages that the user has just sent. Only those may be refused: a client resends the rest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gateway.conversation import INSTRUCTING_ROLES
from gateway.sse.payloads import objects_at, text_at


class Said(NamedTuple):
    """This holds all that decides whether one message is new."""

    role: str
    has_text: bool


def newest_places(messages: Sequence[Said]) -> set[int]:
    """Return the places of the user's last message, and of the bare attachments that lead up to it.

    An earlier message that has text may be a refused question that its client has kept, so the turn begins after it.
    """
    places = [place for place, message in enumerate(messages) if message.role not in INSTRUCTING_ROLES]
    newest: set[int] = set()
    while places:
        place = places.pop()
        message = messages[place]
        if message.role != "user":
            break
        if newest and message.has_text:
            break
        if places and messages[places[-1]].role == "tool":
            break  # some clients send a tool's image as the user's, just after its result
        newest.add(place)
    return newest


def said_in(message: Any) -> Said:
    """Read a message of any protocol from its JSON."""
    parts = objects_at(message, "content") or objects_at(message, "parts")
    if any(map(_is_result, parts)) or text_at(message, "type").endswith("_call_output"):
        return Said("tool", has_text=True)
    texts = [text_at(message, "content"), *(text_at(part, "text") for part in parts)]
    has_text = any(text.strip() for text in texts)
    role = text_at(message, "role")
    if not role and objects_at(message, "parts"):
        role = "user"
    return Said(role, has_text)


def _is_result(part: dict[str, Any]) -> bool:
    return part.get("type") == "tool_result" or bool(part.get("function_response") or part.get("functionResponse"))
