"""Runs vLLM's parsers on one choice's output, for the formats that raygate does not read itself."""

import logging
from functools import partial
from typing import Any

from gateway.conversation import Parsing
from gateway.errors import Blame, GatewayError
from gateway.formats.reading.cursor import Memory, Unreadable
from gateway.formats.reading.json_calls import typed_arguments
from gateway.formats.reading.types import Types
from gateway.postprocess.calls import by_name
from gateway.postprocess.parsed import CallPiece, Parsed, joined
from gateway.tokenizer import Tokenizer

# They log every malformed call, some with the model's text.
for _name in ("vllm.parser", "vllm.reasoning", "vllm.tool_parsers"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)


class VllmParser:
    """It gives what vLLM's streaming parser gives."""

    def __init__(self, parser_class: Any, tokenizer: Tokenizer, request: Any, parsing: Parsing) -> None:
        self._new = partial(parser_class, tokenizer, request.tools, chat_template_kwargs=parsing.switches)
        self._parser = self._new()
        self._request = request
        self._opening = parsing.opening
        self._tools = by_name(parsing.tools)

    def feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed:
        delta = self._parser.parse_delta(text, token_ids, self._request, self._opening, finished=is_last)
        if delta is None:
            return Parsed()
        calls = [
            CallPiece(call.index, (call.function.name or "").strip(), call.function.arguments or "")
            for call in delta.tool_calls
            if call.function
        ]
        return Parsed(delta.reasoning or "", delta.content or "", calls)

    def _typed(self, name: str, written: str, is_whole: bool, memory: Memory | None = None) -> str:
        tool = self._tools.get(name)
        return typed_arguments(written, Types.of(tool.parameters if tool else None), is_whole, memory)


class WholeCallParser(VllmParser):
    """Calls come from a reading of the whole output. Streaming parsers skip calls, and take plain JSON for one."""

    def __init__(self, parser_class: Any, tokenizer: Tokenizer, request: Any, parsing: Parsing) -> None:
        super().__init__(parser_class, tokenizer, request, parsing)
        self._pieces: list[str] = []
        self._token_ids: list[int] = []
        self._sent: list[str] = []
        self._has_seen_call = False

    def feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed:
        self._pieces.append(text)
        self._token_ids += token_ids
        streamed = super().feed(text, token_ids, is_last)
        self._sent.append(streamed.text)
        self._has_seen_call = self._has_seen_call or any(call.name in self._tools for call in streamed.calls)
        prose = Parsed(streamed.reasoning, streamed.text)
        return joined([prose, self._rest()]) if is_last else prose

    def _rest(self) -> Parsed:
        _, text, calls = self._new().parse("".join(self._pieces), self._request, True, self._token_ids)
        if calls:
            try:
                arguments = [self._typed(call.name, call.arguments, is_whole=True) for call in calls]
            except Unreadable:
                return Parsed(is_unreadable=True)
            return Parsed(calls=[CallPiece(index, call.name, arguments[index]) for index, call in enumerate(calls)])
        if self._has_seen_call:
            return Parsed(is_unreadable=True)
        sent = "".join(self._sent)  # which lacks any text that only looked like a call
        return Parsed(text=text.removeprefix(sent) if text and text.startswith(sent) else "")


class HarmonyParser(VllmParser):
    """gpt-oss's calls are messages of their own, whose text is their arguments."""

    def __init__(self, parser_class: Any, tokenizer: Tokenizer, request: Any, parsing: Parsing) -> None:
        super().__init__(parser_class, tokenizer, request, parsing)
        self._call: CallPiece | None = None  # with all of its arguments so far, as they were written
        self._sent = 0
        self._memory = Memory()

    def feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed:
        parsed = super().feed(text, token_ids)
        if is_last:
            parsed.text += self._ending()
        if parsed.calls and not self._tools:
            message = "The model called a tool, though the request allows no call."
            raise GatewayError(message, 500, "engine_error", blame=Blame.OUTPUT)
        try:
            parsed.calls = [typed for piece in parsed.calls for typed in self._take(piece)]
            if is_last:
                parsed.calls += self._unsent(is_whole=True)
        except Unreadable:
            return Parsed(parsed.reasoning, parsed.text, is_unreadable=True)
        return parsed

    def _ending(self) -> str:
        """At the end of a message that never got past its header, vLLM gives the header as text."""
        ending = super().feed("", [], is_last=True).text
        return "" if "<|channel|>" in ending or "<|start|>" in ending else ending

    def _take(self, piece: CallPiece) -> list[CallPiece]:
        if self._call and self._call.index == piece.index:
            self._call.arguments += piece.arguments
            return self._unsent(is_whole=False)
        rest_of_earlier = self._unsent(is_whole=True)
        self._call = piece
        self._sent = 0
        self._memory = Memory()
        return rest_of_earlier + self._unsent(is_whole=False)

    def _unsent(self, is_whole: bool) -> list[CallPiece]:
        if self._call is None:
            return []
        more = self._typed(self._call.name, self._call.arguments, is_whole, self._memory)[self._sent :]
        self._sent += len(more)
        return [CallPiece(self._call.index, self._call.name, more)]
