"""What holds for a relayed call in any protocol: its id is new, and its arguments are one JSON object."""

import json
from typing import Any

from gateway.errors import GatewayError, malformed_call
from gateway.protocols.upstream.plan import RelayPlan


def unreadable_call() -> GatewayError:
    return malformed_call(502)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_decode = json.JSONDecoder(parse_constant=_refuse_constant).decode


def readable_arguments(text: str) -> str | None:
    """Returns the text of the object that a finished call's arguments stand for, or None if there is none."""
    while text.strip():
        try:
            value = _decode(text)
        except (ValueError, RecursionError):
            return None
        if isinstance(value, dict):
            return text
        if value is None:
            break
        if not isinstance(value, str):
            return None
        text = value  # it was encoded twice
    return "{}"


def arguments_text(given: Any) -> str:
    """Some upstreams send an object where their protocol has its JSON text."""
    if given is None:
        return ""
    return given if isinstance(given, str) else json.dumps(given, separators=(",", ":"))


class CallArguments:
    """One call's arguments as they stream. Those that do not begin as an object wait until they can be read whole."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._held: list[str] = []
        self._is_flowing = False

    def take(self, piece: str) -> str:
        """Returns what may go to the client now."""
        self.pieces.append(piece)
        if self._is_flowing:
            return piece
        if not self._held and piece.lstrip().startswith("{"):
            self._is_flowing = True
            return piece
        if self._held or piece.strip():  # Anthropic's SDK raises on arguments that are only spaces so far
            self._held.append(piece)
        return ""

    @property
    def is_blank(self) -> bool:
        return not (self._is_flowing or self._held)

    @property
    def is_readable(self) -> bool:
        return readable_arguments("".join(self.pieces)) is not None

    @property
    def is_sent_whole(self) -> bool:
        return self._is_flowing and self.is_readable

    def rest(self, is_cut_off: bool = False) -> str:
        """Returns what the client must still get, now that the call has ended."""
        if self._is_flowing or (is_cut_off and self.is_blank):
            return ""
        held = "".join(self._held)
        return readable_arguments(held) or held


class CallIds:
    """Claude refuses a history that has an id twice, and Claude Code loses such a call."""

    def __init__(self, plan: RelayPlan) -> None:
        self._prefix = f"call_{plan.reply.id[:16]}"
        self._used = set(plan.used_call_ids)
        self._made = 0

    def unique(self, given: str) -> str:
        """Returns the upstream's id, unless that is empty or the conversation already has it."""
        id = given
        while not id.strip() or id in self._used:
            id = f"{self._prefix}{self._made:04x}"
            self._made += 1
        self._used.add(id)
        return id
