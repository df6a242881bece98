"""This module remembers messages and tools in the form in which a template gets them, for the next turn."""

from collections.abc import Callable

from msgspec import json

from gateway.conversation import Json, Message, Tool
from gateway.memo import FEWEST_ITEMS, Memo, parsed_bytes

_MESSAGES_BYTES = 64 << 20
_TOOLS_BYTES = 16 << 20
_ENTRY_BYTES = 500  # besides its JSON


class KnownInputs:
    """Each template has one of these. Only requests with the same `salt` share what it has."""

    def __init__(self, write_message: Callable[[Message], Json], write_tool: Callable[[Tool], Json]) -> None:
        self._write_message = write_message
        self._write_tool = write_tool
        self._messages: Memo[Json] = Memo(_MESSAGES_BYTES)
        self._tools: Memo[list[Json]] = Memo(_TOOLS_BYTES)

    def messages(self, history: list[Message], salt: str | None) -> list[Json]:
        if len(history) < FEWEST_ITEMS:
            return [self._write_message(message) for message in history]

        messages = []
        for place, message in enumerate(history):
            if message.mixed:  # its images would stay in memory
                messages.append(self._write_message(message))
                continue
            # Two equal messages must not be one object, since transformers marks a copy of the last for a prefill.
            key = (salt, place, message)
            written = self._messages.get(key)
            if written is None:
                written = self._write_message(message)
                self._messages.put(key, written, _size_of(message))
            messages.append(written)
        return messages

    def tools(self, tools: list[Tool], salt: str | None) -> list[Json]:
        if len(tools) < FEWEST_ITEMS:
            return [self._write_tool(tool) for tool in tools]

        encoded = json.encode(tools)
        written = self._tools.get((salt, encoded))
        if written is None:
            written = [self._write_tool(tool) for tool in tools]
            self._tools.put((salt, encoded), written, parsed_bytes(encoded))
        return written


def _size_of(message: Message) -> int:
    """Return about how much memory a message takes, together with the form in which the renderer gets it."""
    arguments_bytes = sum(parsed_bytes(call.arguments.encode()) for call in message.tool_calls)
    return _ENTRY_BYTES + parsed_bytes(json.encode(message)) + arguments_bytes
