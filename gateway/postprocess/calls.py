"""A parser's pieces of calls, as events for the tools that the client declared."""

from collections import Counter
from contextlib import suppress

from pydantic_core import from_json

from gateway.conversation import FREE_TEXT_KEY, Parsing, Tool
from gateway.events import Arguments, CallStart, Content
from gateway.postprocess.parsed import CallPiece


def by_name(tools: list[Tool]) -> dict[str, Tool]:
    """A model may leave out a namespace. That is clear enough where only one tool has the name."""
    counts = Counter(tool.name for tool in tools)
    short = {tool.name: tool for tool in tools if counts[tool.name] == 1}
    return short | {tool.full_name: tool for tool in tools}


class Calls:
    """One choice's calls."""

    def __init__(self, choice: int, parsing: Parsing, id_prefix: str) -> None:
        self._choice = choice
        self._id_prefix = id_prefix
        self._is_single = not parsing.tool_choice.parallel
        self._tools = by_name(parsing.tools)
        self._is_free_text = False
        self._arguments = ""  # of an open call of a free-text tool
        self._sent = ""
        self.count = 0

    def take(self, piece: CallPiece) -> list[Content]:
        if self._is_single and piece.index > 0:
            return self.close()
        events = self._start(piece.name) if piece.index == self.count else []
        if self._is_free_text:
            self._arguments += piece.arguments
            return events + self._send_up_to(_free_text(self._arguments) or "")
        if piece.arguments:
            events.append(Arguments(self._choice, self.count - 1, piece.arguments))
        return events

    def close(self) -> list[Content]:
        """If the model has not put a free-text tool's input where it belongs, the tool gets all that it wrote."""
        is_misplaced = self._is_free_text and _free_text(self._arguments) is None
        self._is_free_text = False
        return self._send_up_to(self._arguments) if is_misplaced else []

    def _start(self, name: str) -> list[Content]:
        events = self.close()
        # The client is told of a tool that it does not have, so that it can tell the model.
        tool = self._tools.get(name) or Tool(name)
        id = f"{self._id_prefix}{self.count:02x}"
        events.append(CallStart(self._choice, self.count, id, tool.name, tool.kind, tool.namespace))
        self.count += 1
        self._is_free_text = tool.kind == "free_text"
        self._arguments = self._sent = ""
        return events

    def _send_up_to(self, text: str) -> list[Content]:
        if text == self._sent or not text.startswith(self._sent):
            return []
        more = text[len(self._sent) :]
        self._sent = text
        return [Arguments(self._choice, self.count - 1, more)]


def _free_text(arguments: str) -> str | None:
    with suppress(ValueError):
        so_far = from_json(arguments, allow_partial="trailing-strings")
        if isinstance(so_far, dict) and isinstance(text := so_far.get(FREE_TEXT_KEY), str):
            return text
    return None
