"""vLLM's tool and reasoning parsers, and the grammars of their call formats."""

import difflib
import logging
from functools import partial
from typing import Any

import orjson
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.tokenizers.hf import get_cached_tokenizer
from vllm.tool_parsers import ToolParserManager
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel

from gateway.conversation import Constraint, Parsing, Tool, ToolChoice
from gateway.errors import ConfigError, unsupported
from gateway.formats.vllm_grammars import structured_outputs
from gateway.postprocess.parsed import CallPiece, Parsed
from gateway.tokenizer import Tokenizer

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_MAX_WHITESPACE = 2

# They log every malformed call, some with the model's text.
for _name in ("vllm.parser", "vllm.reasoning", "vllm.tool_parsers"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)


def check_parser_name(setting: str, name: str) -> None:
    known = (ToolParserManager if setting == "tool_parser" else ReasoningParserManager).list_registered()
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {close[0]}?" if close else f"it has {', '.join(known)}"
        raise ConfigError(f"{setting}: vLLM has no parser '{name}' ({hint})")


class Parsers:
    """One model's. Safe to call from several threads."""

    def __init__(self, tokenizer: Tokenizer, tool_parser: str | None, reasoning_parser: str | None) -> None:
        self._tokenizer = get_cached_tokenizer(tokenizer)  # each parser asks for the whole vocabulary
        self.reads_calls = tool_parser is not None
        self._classes = {
            (calls, reasons): self._class_for(tool_parser if calls else None, reasoning_parser if reasons else None)
            for calls, reasons in [(True, False), (False, True), (True, True)]
        }
        self.reasoning_start: str | None = None
        self.reasoning_end: str | None = None
        if reasoning_parser:
            reasoner = self._reasoner({"enable_thinking": True, "thinking": True})
            self.reasoning_start, self.reasoning_end = reasoner.reasoning_start_str, reasoner.reasoning_end_str

    def reasons_after(self, opening: list[int], switches: dict[str, Any]) -> bool:
        return self._classes[False, True] is not None and not self._reasoner(switches).is_reasoning_end(opening)

    def start(self, parsing: Parsing) -> "RunningParser":
        parser_class = self._classes[bool(parsing.tools), parsing.reasons]
        return RunningParser(parser_class, self._tokenizer, _request(parsing.tools, parsing.tool_choice), parsing)

    def constraint(self, tools: list[Tool], choice: ToolChoice, answer: Constraint | None) -> Constraint | None:
        """The grammar of a reply that may call `tools`, and must match `answer` if it does not."""
        request = _request(tools, choice)
        parser = self._classes[True, False](self._tokenizer, request.tools)
        if choice.mode == "auto" and (answer or choice.among):
            # Otherwise the answer's grammar would rule out every call, and any tool could be named.
            parser.tool_strict_level = ToolStrictLevel.FUNCTION
            request.structured_outputs = structured_outputs(answer) if answer else None
        made = parser.adjust_request(request).structured_outputs
        if made and made.structural_tag:
            tag = orjson.loads(made.structural_tag)
            _bound_whitespace(tag)
            return Constraint("structural_tag", orjson.dumps(tag).decode())
        if choice.mode == "required" and made and made.json:
            return Constraint(
                "json_schema", made.json if isinstance(made.json, str) else orjson.dumps(made.json).decode()
            )
        if choice.mode == "required":
            raise unsupported("tool_choice", "vLLM has no grammar that forces a call in this model's format.")
        if answer or choice.among or any(tool.strict for tool in tools):
            detail = "'strict' tools, a subset of tools, or tools beside an output format"
            raise unsupported(
                "tools", f"Unless a call is forced, vLLM has no grammar in this model's format for {detail}."
            )
        return None

    def _reasoner(self, switches: dict[str, Any]) -> Any:
        return self._classes[False, True](self._tokenizer, chat_template_kwargs=switches).reasoning_parser

    def _class_for(self, tool_parser: str | None, reasoning_parser: str | None) -> Any:
        for setting, name in [("tool_parser", tool_parser), ("reasoning_parser", reasoning_parser)]:
            if name:
                check_parser_name(setting, name)
        if tool_parser == "openai" or reasoning_parser == "openai_gptoss":
            raise ConfigError("tool_parser: gpt-oss's Harmony format is not supported")
        try:
            return ParserManager.get_parser(tool_parser, reasoning_parser, True, tokenizer=self._tokenizer)
        except TypeError as error:
            setting = "reasoning_parser" if reasoning_parser else "tool_parser"
            raise ConfigError(f"{setting}: it does not fit the tokenizer: {error.__cause__ or error}") from None


class RunningParser:
    """One choice's."""

    def __init__(self, parser_class: Any, tokenizer: Tokenizer, request: Any, parsing: Parsing) -> None:
        self._new = partial(parser_class, tokenizer, request.tools, chat_template_kwargs=parsing.switches)
        self._parser = self._new()
        self._request = request
        self._opening = parsing.opening
        self.reasoning_end: str | None = self._parser.reasoning_parser.reasoning_end_str if parsing.reasons else None

    def feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed:
        delta = self._parser.parse_delta(text, token_ids, self._request, self._opening, finished=is_last)
        if delta is None:
            return Parsed()
        calls = [
            CallPiece(call.index, call.function.name, call.function.arguments or "")
            for call in delta.tool_calls
            if call.function
        ]
        return Parsed(delta.reasoning or "", delta.content or "", calls)

    def read_whole(self, text: str, token_ids: list[int]) -> Parsed:
        reasoning, content, calls = self._new().parse(text, self._request, True, token_ids)
        pieces = [CallPiece(index, call.name, call.arguments) for index, call in enumerate(calls or ())]
        return Parsed(reasoning or "", content or "", pieces)


def _request(tools: list[Tool], choice: ToolChoice) -> Any:
    if not tools:
        return ChatCompletionRequest(messages=[])
    is_forced = choice.mode == "required"
    functions = [
        {"name": tool.full_name, "parameters": tool.parameters or _NO_ARGUMENTS, "strict": is_forced or tool.strict}
        for tool in tools
    ]
    is_named = is_forced and len(tools) == 1 and not choice.parallel
    return ChatCompletionRequest(
        messages=[],
        tools=[{"type": "function", "function": function} for function in functions],
        tool_choice={"type": "function", "function": {"name": tools[0].full_name}} if is_named else choice.mode,
        parallel_tool_calls=choice.parallel,
    )


def _bound_whitespace(node: Any) -> None:
    """The engine's own bound does not reach into a structural tag, and a model could pad JSON without end."""
    if isinstance(node, dict) and node.get("type") == "json_schema":
        node["max_whitespace_cnt"] = _MAX_WHITESPACE
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            _bound_whitespace(child)
