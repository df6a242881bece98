"""Whether a schema is served, and whether its grammar allows all of its values and no others."""

import itertools
import json
import random
from typing import NamedTuple

import jsonschema
import numpy
import xgrammar

from gateway.conversation import Constraint
from gateway.errors import UnusableSchema
from gateway.formats.backends import grammar_for
from gateway.formats.guidance import GuidanceGrammar, bytes_vocabulary
from gateway.formats.tags import schema_as_tag
from gateway.formats.xgrammar_checks import _byte_compiler
from gateway.schemas.validation import _finite

_END = 256
_TAME = {*b'abcx0179"}],)<\n', _END}
_CLOSING = [*b'"]},)<', _END]


class Matcher:
    """Either backend, on a vocabulary of single bytes."""

    def __init__(self, grammar):
        self._mask = xgrammar.allocate_token_bitmask(1, _END + 1)
        if grammar.lark:
            self._guidance = GuidanceGrammar(grammar.lark, bytes_vocabulary(), [_END], True)
            self.reset, self._fill = self._guidance.reset, self._guidance.fill_bitmask
            self.accept = lambda token: self._guidance.accept_tokens("", [token])
            return
        compiled = _byte_compiler.compile_structural_tag(schema_as_tag(grammar.constraint).value)
        matcher = xgrammar.GrammarMatcher(compiled)
        self.reset, self._fill, self.accept = matcher.reset, matcher.fill_next_token_bitmask, matcher.accept_token

    def allowed(self):
        self._fill(self._mask, 0)
        bits = numpy.unpackbits(self._mask[0].numpy().view("uint8"), bitorder="little")
        return bits[: _END + 1].nonzero()[0].tolist()

    def accepts(self, text):
        self.reset()
        for token in [*text.encode(), _END]:
            if not (token in self.allowed() and self.accept(token)):
                return False
        return True

    def walk(self, chance, longest=600, ascii_only=False):
        """A random text of the grammar, or None for one that does not end in time."""
        self.reset()
        text = bytearray()
        while len(text) < longest:
            allowed = self.allowed()
            allowed = [each for each in allowed if not ascii_only or each in _TAME] or allowed
            likely = [[each for each in allowed if each in _CLOSING], [each for each in allowed if each < 128], allowed]
            token = chance.choice(chance.choices(likely, [3 + len(text) / 30, 5, 2])[0] or allowed)
            assert self.accept(token), f"a dead end after {text}"
            if token == _END:
                return text.decode(errors="replace")
            text.append(token)
        return None


class Verdict(NamedTuple):
    refusal: str | None = None
    wrongly_allowed: tuple = ()
    not_writable: tuple = ()
    backend: str = ""


def spellings(value):
    """A grammar may fix the order of an object's members, and the way to write a number."""
    if isinstance(value, dict):
        members = [
            [f"{json.dumps(name, ensure_ascii=False)}:{each}" for each in spellings(item)]
            for name, item in value.items()
        ]
        orders = (each for chosen in itertools.product(*members) for each in itertools.permutations(chosen))
        return [f"{{{','.join(each)}}}" for each in itertools.islice(orders, 200)]
    if isinstance(value, list):
        return [f"[{','.join(each)}]" for each in itertools.islice(itertools.product(*map(spellings, value)), 200)]
    if isinstance(value, float):
        return [repr(value), numpy.format_float_positional(value, trim="-")]
    return [json.dumps(value, ensure_ascii=False)]


def judge(schema, valid=(), invalid=(), walks=20, is_valid=None):
    """By default the judge of a random value is Python's jsonschema, which the product does not use."""
    try:
        grammar = grammar_for(Constraint("json_schema", json.dumps(schema)))
    except UnusableSchema as error:
        return Verdict(str(error))
    matcher, chance = Matcher(grammar), random.Random(0)
    is_valid = is_valid or jsonschema.validators.validator_for(schema)(schema).is_valid
    walked = filter(None, (matcher.walk(chance) for _ in range(walks)))
    wrong = [text for text in walked if not _holds(is_valid, text)]
    wrong += [text for value in invalid for text in spellings(value) if matcher.accepts(text)]
    missing = [value for value in valid if not any(map(matcher.accepts, [*spellings(value), json.dumps(value)]))]
    return Verdict(None, tuple(wrong), tuple(missing), "llguidance" if grammar.lark else "xgrammar")


def _holds(is_valid, text):
    try:
        return is_valid(json.loads(text, parse_float=_finite))
    except ValueError:
        return False
