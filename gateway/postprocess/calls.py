"""A parser's pieces of calls, as events for the tools that the client declared."""

import re
from collections import Counter
from contextlib import suppress

import orjson
from pydantic_core import from_json

from gateway.conversation import FREE_TEXT_KEY, Parsing, Tool, arguments_object
from gateway.events import Arguments, CallStart, Content
from gateway.postprocess.parsed import CallPiece

_PADDING = re.compile(r"\A(?: |\\[nrt])+|(?: |\\[nrt])+\Z")


class _FixedWords(dict[str, list[str]]):
    """A tool's arguments that take one of a few words. The grammars of XML formats let a model pad those."""

    def __init__(self, tool: Tool) -> None:
        arguments = (tool.parameters or {}).get("properties", {})
        self.update({orjson.dumps(name).decode(): each["enum"] for name, each in arguments.items() if "enum" in each})
        self._pair = re.compile(rf'({"|".join(map(re.escape, self))})(: ?)"((?:[^"\\]|\\.){{0,256}}+)("|\\?\Z)')

    def unpadded(self, arguments: str, is_whole: bool = False) -> str:
        """Stops ahead of a word that is still being written."""

        def trim(pair: re.Match[str]) -> str:
            name, colon, word, end = pair.groups()
            if end != '"':
                return pair[0] if is_whole else f'{name}{colon}"'
            bare = _PADDING.sub("", word)
            return f'{name}{colon}"{bare}"' if word not in self[name] and bare in self[name] else pair[0]

        return self._pair.sub(trim, arguments)


class Calls:
    """Streaming parsers skip calls and take plain JSON for one. From the first such sign, `complete` does the rest."""

    def __init__(self, choice: int, parsing: Parsing, id_prefix: str) -> None:
        self._choice = choice
        self._id_prefix = id_prefix
        self._is_single = not parsing.tool_choice.parallel
        names = Counter(tool.name for tool in parsing.tools)
        # A model may leave out a namespace. That is clear enough where only one tool has the name.
        self._tools = {tool.name: tool for tool in parsing.tools if names[tool.name] == 1}
        self._tools |= {tool.full_name: tool for tool in parsing.tools}
        self._is_trusted = True
        self._open: Tool | None = None
        self._arguments = ""
        self._sent = ""
        self._words = _FixedWords(Tool(""))
        self.count = 0

    def take(self, piece: CallPiece) -> list[Content]:
        if self._is_trusted and self._open and piece.index == self.count - 1:
            return self._extend(piece.arguments)
        is_next = piece.index == self.count and piece.name in self._tools
        follows_whole = not self._arguments or arguments_object(self._arguments) is not None
        self._is_trusted = self._is_trusted and is_next and follows_whole
        return self._start(piece) if self._is_trusted else []

    def complete(self, calls: list[CallPiece]) -> list[Content]:
        """Takes the calls that a reading of the whole output found, and gives what has not been sent of them."""
        events: list[Content] = []
        if self._open and len(calls) >= self.count:
            whole = calls[self.count - 1].arguments
            if arguments_object(self._arguments) is None and whole.startswith(self._arguments):
                events += self._extend(whole[len(self._arguments) :])
        for call in calls[self.count :]:
            events += self._start(call)
        return events + self._close()

    def _start(self, piece: CallPiece) -> list[Content]:
        events = self._close()
        if self._is_single and self.count:
            return events
        # The client is told of a tool that it does not have, so that it can tell the model.
        tool = self._open = self._tools.get(piece.name or "") or Tool(piece.name or "")
        id = f"{self._id_prefix}{self.count:02x}"
        events.append(CallStart(self._choice, self.count, id, tool.name, tool.kind, tool.namespace))
        self.count += 1
        self._arguments = self._sent = ""
        self._words = _FixedWords(tool)
        return events + self._extend(piece.arguments)

    def _extend(self, more: str) -> list[Content]:
        self._arguments += more
        if self._open and self._open.kind == "free_text":
            return self._send_up_to(_free_text(self._arguments))
        if self._words:
            return self._send_up_to(self._words.unpadded(self._arguments))
        return [Arguments(self._choice, self.count - 1, more)] if more else []

    def _close(self) -> list[Content]:
        events: list[Content] = []
        if self._open and self._open.kind != "free_text" and not self._arguments.strip():
            events = self._extend("{}")
        elif self._open and self._open.kind == "free_text" and _free_text(self._arguments) is None:
            events = self._send_up_to(self._arguments)
        elif self._open and self._words:
            events = self._send_up_to(self._words.unpadded(self._arguments, is_whole=True))
        self._open = None
        return events

    def _send_up_to(self, text: str | None) -> list[Content]:
        if not text or text == self._sent or not text.startswith(self._sent):
            return []
        more, self._sent = text[len(self._sent) :], text
        return [Arguments(self._choice, self.count - 1, more)]


def _free_text(arguments: str) -> str | None:
    with suppress(ValueError):
        so_far = from_json(arguments, allow_partial="trailing-strings")
        if isinstance(so_far, dict) and isinstance(text := so_far.get(FREE_TEXT_KEY), str):
            return text
    return None
