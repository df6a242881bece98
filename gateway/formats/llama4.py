"""Llama 4's calls, which are JSON objects or a Python list.

vLLM's JSON parser needs a token that Llama 4 lacks. Its Python parser misses a call after text, and keeps the quotes
that the template puts around numbers.
"""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from gateway.conversation import Json, Tool
from gateway.formats.python_values import FAULTS, expression, python_value, value_of
from gateway.postprocess.parsed import CallPiece, Parsed
from gateway.postprocess.stops import open_match

_WRAPPERS = re.compile(r"<\|python_(start|end)\|>")
_JSON_OPENINGS = ('{"name": "', '{"name":"', '{"type": "function"', '{"type":"function"')


class Llama4Parser:
    """One choice's. Text streams up to what looks like a call. The rest is read when the reply has ended."""

    def __init__(self, tools: list[Tool]) -> None:
        self._arguments = {tool.full_name: (tool.parameters or {}).get("properties", {}) for tool in tools}
        self._openings = [*_JSON_OPENINGS, *(f"[{name}(" for name in self._arguments)]
        self._held = ""
        self._is_in_calls = False

    def feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed:
        text = self._held + _WRAPPERS.sub("", text)
        if is_last:
            return self.read_whole(text, token_ids)
        cut = 0 if self._is_in_calls else self._start_of_calls(text)
        self._is_in_calls = cut is not None
        if cut is None:
            cut = (
                min(open_match(text, opening) for opening in self._openings)
                if "[" in text or "{" in text
                else len(text)
            )
        self._held = text[cut:]
        return Parsed(text=text[:cut])

    def read_whole(self, text: str, token_ids: list[int]) -> Parsed:
        text = _WRAPPERS.sub("", text)
        if (start := self._start_of_calls(text)) is not None:
            with suppress(*FAULTS):
                calls = self._python_calls(text[start:]) if text[start] == "[" else _json_calls(text[start:])
                pieces = [
                    CallPiece(index, name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
                    for index, (name, arguments) in enumerate(calls)
                ]
                return Parsed(text=text[:start], calls=pieces)
        return Parsed(text=text)

    def _start_of_calls(self, text: str) -> int | None:
        if "[" not in text and "{" not in text:
            return None
        return min((place for opening in self._openings if (place := text.find(opening)) >= 0), default=None)

    def _python_calls(self, text: str) -> list[tuple[str, Json]]:
        names: list[str] = []

        def stand_in(found: re.Match[str]) -> str:
            """A tool's name need not be one of Python's. Strings are matched so that they are passed over."""
            if found["name"] is None:
                return found[0].replace("\n", "\\n")
            names.append(found["name"])
            return "f("

        source = re.sub(
            r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|(?<![\w.:-])(?P<name>[\w.:-]++)\(""", stand_in, text, flags=re.S
        )
        calls = expression(source)
        if not isinstance(calls, ast.List) or not all(
            isinstance(each, ast.Call) and not each.args for each in calls.elts
        ):
            raise ValueError
        return [
            (name, {each.arg: self._typed(name, each.arg, value_of(each.value)) for each in call.keywords})  # type: ignore[attr-defined]
            for name, call in zip(names, calls.elts, strict=True)
        ]

    def _typed(self, tool: str, argument: str, value: Any) -> Any:
        kinds = self._arguments.get(tool, {}).get(argument, {}).get("type", ["string"])
        return python_value(value) if isinstance(value, str) and "string" not in kinds else value


def _json_calls(text: str) -> list[tuple[str, Json]]:
    calls = []
    while text := text.lstrip(";, \n"):
        call, end = json.JSONDecoder().raw_decode(text)
        calls.append((str(call["name"]), dict(call["parameters"] if "parameters" in call else call["arguments"])))
        text = text[end:]
    return calls
