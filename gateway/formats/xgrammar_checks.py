"""This module checks a constraint with xgrammar, as an engine would. It needs neither vLLM nor a tensor."""

import re
from typing import Any

import numpy
import orjson
import xgrammar

from gateway.conversation import Constraint
from gateway.errors import UnusableSchema
from gateway.formats.tags import schema_as_tag

_SOURCE_LINE = re.compile(r"\[\d\d:\d\d:\d\d\] \S+:\d+: ")
_COMMENT = re.compile(r"(#|//).*")
# vLLM refuses what is nested deeper.
MAX_SCHEMA_DEPTH = 64
MAX_TAG_DEPTH = 80

# With this vocabulary of single bytes and an end token, a grammar can be tried without a model.
_BYTES = [*(bytes([byte]) for byte in range(256)), b""]
_END_ID = 256
_byte_compiler = xgrammar.GrammarCompiler(
    xgrammar.TokenizerInfo(_BYTES, stop_token_ids=[_END_ID]), max_threads=1, cache_enabled=False
)


def compiler_for(tokens: list[bytes], end_id: int | None) -> Any:
    """Return a compiler for a vocabulary, which has the bytes of each token."""
    end_ids = None if end_id is None else [end_id]
    return xgrammar.GrammarCompiler(
        xgrammar.TokenizerInfo(tokens, stop_token_ids=end_ids), max_threads=1, cache_enabled=False
    )


def check(constraint: Constraint, compiler: Any = None) -> None:
    """Raise UnusableSchema if xgrammar cannot use the constraint."""
    try:
        grammar = _grammar_of(constraint)
        if compiler:
            compiler.compile_grammar(grammar)
    except Exception as error:
        message = _SOURCE_LINE.sub("", str(error.__cause__ or error))
        problem = " ".join(message.split())[:400]
        raise UnusableSchema(problem or type(error).__name__) from None

    is_ebnf = constraint.kind == "grammar" and not is_lark(constraint.value)
    has_references = constraint.kind == "json_schema" and '"$ref"' in constraint.value
    if (is_ebnf or has_references) and _matches_nothing(grammar):
        raise UnusableSchema("nothing matches it")


def accepts(constraint: Constraint, text: str) -> bool:
    """Return whether a structural tag lets a model write `text` and then end."""
    matcher = xgrammar.GrammarMatcher(_byte_compiler.compile_structural_tag(constraint.value))
    return bool(matcher.accept_string(text) and matcher.accept_token(_END_ID))


def is_lark(grammar: str) -> bool:
    """Tell a grammar in Lark's syntax from one in EBNF, as vLLM does."""
    return "::=" not in _COMMENT.sub("", grammar)


def as_ebnf(grammar: str) -> str:
    if not is_lark(grammar):
        return grammar
    try:
        return str(xgrammar.Grammar.from_lark(grammar))
    except RuntimeError:
        raise UnusableSchema("it is not a grammar in Lark's syntax or in EBNF") from None


def _grammar_of(constraint: Constraint) -> Any:
    value = constraint.value
    match constraint.kind:
        case "json_schema":
            _check_depth(value, MAX_SCHEMA_DEPTH)
            return xgrammar.Grammar.from_structural_tag(schema_as_tag(constraint).value)
        case "structural_tag":
            _check_depth(value, MAX_TAG_DEPTH)
            return xgrammar.Grammar.from_structural_tag(value)
        case "regex":
            if "\0" in value:
                raise ValueError("it must not have a NUL character")
            return xgrammar.Grammar.from_regex(value)
        case "choice":
            # JSON's escapes are EBNF's too.
            options = [orjson.dumps(option).decode() for option in orjson.loads(value)]
            return xgrammar.Grammar.from_ebnf(f"root ::= {' | '.join(options)}")
    if is_lark(value):
        return xgrammar.Grammar.from_lark(value)
    return xgrammar.Grammar.from_ebnf(value)


def _check_depth(text: str, most: int) -> None:
    if _depth_of(orjson.loads(text)) > most:
        raise ValueError(f"it is nested too deeply: a schema may have {MAX_SCHEMA_DEPTH} levels of objects and arrays")


def _depth_of(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return 0
    return 1 + max(map(_depth_of, value), default=0)


def _matches_nothing(grammar: Any) -> bool:
    """Detect a rule that only refers to itself, which passes vLLM's check and then fails in the engine."""
    allowed = numpy.full(xgrammar.get_bitmask_shape(1, len(_BYTES)), -1, numpy.int32)
    matcher = xgrammar.GrammarMatcher(_byte_compiler.compile_grammar(grammar))
    matcher.fill_next_token_bitmask(allowed)
    return not allowed.any()
