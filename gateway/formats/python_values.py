"""Reads the Python literals that some models write for arguments. Nothing is run."""

import ast
import json
import warnings
from typing import Any

FAULTS = (SyntaxError, ValueError, TypeError, LookupError, RecursionError, MemoryError)
_JSON_WORDS = {"true": True, "false": False, "null": None}


def python_value(text: str) -> Any:
    """The text itself, unless it is a literal that JSON can hold."""
    try:
        return json.loads(json.dumps(value_of(expression(text)), allow_nan=False))
    except FAULTS:
        return text


def expression(source: str) -> ast.expr:
    with warnings.catch_warnings(action="ignore"):  # of an unknown escape, with the model's text
        return ast.parse(source.strip(), mode="eval").body


def value_of(node: ast.expr) -> Any:
    """JSON's words count too. Raises one of FAULTS."""
    match node:
        case ast.Name(word):
            return _JSON_WORDS[word]
        case ast.List(items) | ast.Tuple(items):
            return [*map(value_of, items)]
        case ast.Dict(keys, values):
            return {ast.literal_eval(key): value_of(value) for key, value in zip(keys, values, strict=True) if key}
    return ast.literal_eval(node)
