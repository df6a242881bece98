"""Constraints in vLLM's terms."""

import re
from typing import Any

import orjson
import xgrammar
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.structured_output.backend_xgrammar import validate_xgrammar_grammar
from vllm.v1.structured_output.utils import grammar_is_likely_lark

from gateway.conversation import Constraint

_SOURCE_LINE = re.compile(r"\[\d\d:\d\d:\d\d\] \S+:\d+: ")
_BYTES = [*(bytes([byte]) for byte in range(256)), b""]
_byte_compiler = xgrammar.GrammarCompiler(
    xgrammar.TokenizerInfo(_BYTES, stop_token_ids=[256]), max_threads=1, cache_enabled=False
)


def structured_outputs(constraint: Constraint) -> Any:
    match constraint.kind:
        case "json_schema":
            return StructuredOutputsParams(json=constraint.value)
        case "choice":
            return StructuredOutputsParams(choice=orjson.loads(constraint.value))
        case kind:
            return StructuredOutputsParams(**{kind: constraint.value})


def compile_problem(constraint: Constraint) -> str | None:
    """Why xgrammar cannot use it, if it cannot."""
    try:
        validate_xgrammar_grammar(SamplingParams(structured_outputs=structured_outputs(constraint)))
    except Exception as error:
        return " ".join(_SOURCE_LINE.sub("", str(error.__cause__ or error)).split())[:400]
    return "nothing matches it" if _matches_nothing(constraint) else None


def _matches_nothing(constraint: Constraint) -> bool:
    """A rule that only refers to itself passes vLLM's check, and then fails in the engine."""
    if constraint.kind == "json_schema" and '"$ref"' in constraint.value:
        grammar = xgrammar.Grammar.from_json_schema(constraint.value)
    elif constraint.kind == "grammar" and not grammar_is_likely_lark(constraint.value):
        grammar = xgrammar.Grammar.from_ebnf(constraint.value)
    else:
        return False
    allowed = xgrammar.allocate_token_bitmask(1, len(_BYTES))
    xgrammar.GrammarMatcher(_byte_compiler.compile_grammar(grammar)).fill_next_token_bitmask(allowed)
    return not allowed.any()
