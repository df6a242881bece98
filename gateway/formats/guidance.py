"""This module runs a grammar with llguidance, in an engine or to check it."""

import math
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import numpy
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from gateway.errors import UnusableSchema
from gateway.postprocess.vocabulary import vocabulary_of

# These leave room for the most tools that a request may have. raygate's own time limits end a slow grammar.
_LIMITS = LLParserLimits(
    max_items_in_row=100_000,
    initial_lexer_fuel=50_000_000,
    step_lexer_fuel=5_000_000,
    step_max_items=2_000_000,
    max_grammar_size=5_000_000,
    verbose_errors=False,
)
# A word in one of llguidance's errors shows which keyword of the schema is at fault.
_KEYWORDS = {
    "regex": "pattern",
    "patternProperties": "patternProperties",
    "multipleOf": "multipleOf",
    "range": "minimum",
    "Properties": "maxProperties",
}
_BITS_PER_WORD = 32  # in a mask of tokens
_UNUSABLE_TOKEN = b"\xff<none>"  # llguidance never takes a token that begins with this byte for text
_END_OF_BYTES = 256  # the end token of `bytes_vocabulary`


class _TokenTable:
    """llguidance reads a vocabulary from this. Its end token stands for all the end tokens of a request."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], end_id: int) -> None:
        self.tokens = tokens
        self.eos_token_id = end_id
        self.special_token_ids = [end_id]
        self._id_of_byte = {token[0]: token_id for token_id, token in enumerate(tokens) if len(token) == 1}

    def __call__(self, text: bytes) -> list[int]:
        return [self._id_of_byte[byte] for byte in text if byte in self._id_of_byte]


class GuidanceVocabulary:
    """All grammars of one model share its vocabulary. A marker counts as its text, as it does in xgrammar."""

    def __init__(self, tokens: list[bytes], end_id: int, special_ids: Collection[int] = ()) -> None:
        tokens = [token if token and token[0] != 0xFF else _UNUSABLE_TOKEN for token in tokens]
        self.tokenizer = LLTokenizer(TokenizerWrapper(_TokenTable(tokens, end_id)))
        self.end_id = end_id
        self.special = self.mask_of(special_ids)

    @classmethod
    def of(cls, tokenizer: Any, size: int) -> "GuidanceVocabulary":
        vocabulary = vocabulary_of(tokenizer)
        tokens = [vocabulary[token_id] for token_id in range(size)]
        return cls(tokens, tokenizer.eos_token_id, vocabulary.special_ids)

    def mask_of(self, token_ids: Collection[int]) -> Any:
        """Return a bitmask of the vocabulary in which only these tokens are set."""
        words = math.ceil(self.tokenizer.vocab_size / _BITS_PER_WORD)
        bits = numpy.zeros(words * _BITS_PER_WORD, bool)
        bits[[token_id for token_id in token_ids if token_id < len(bits)]] = True
        return numpy.packbits(bits, bitorder="little").view(numpy.int32)


class GuidanceGrammar:
    """This follows one sequence through a grammar. vLLM's scheduler calls its methods at each step."""

    def __init__(self, lark: str, vocabulary: GuidanceVocabulary, end_ids: Collection[int], has_markers: bool) -> None:
        self._matcher = LLMatcher(vocabulary.tokenizer, lark, log_level=0, limits=_LIMITS)
        if self._matcher.is_error():
            raise _unusable(self._matcher.get_error())
        self._has_ended = False

        self._end_ids = frozenset(end_ids) or frozenset([vocabulary.end_id])
        self._end_mask = vocabulary.mask_of(self._end_ids)
        not_text = self._end_mask | vocabulary.mask_of([vocabulary.end_id])
        if not has_markers:
            # A special token would be left out of the text, which could then break the schema.
            not_text |= vocabulary.special
        self._text_mask = ~not_text

    def fill_bitmask(self, bitmask: Any, index: int) -> None:
        computed = numpy.frombuffer(self._matcher.compute_bitmask(), numpy.int32)
        allowed = computed[: len(self._text_mask)] & self._text_mask
        # After an error nothing is allowed, so an end is, and `accept_tokens` then refuses that.
        if self._matcher.is_accepting() or not allowed.any():
            allowed |= self._end_mask
        numpy.asarray(bitmask)[index] = allowed

    def accept_tokens(self, request_id: str, tokens: Sequence[int]) -> bool:
        """Take all of the tokens or none. vLLM offers drafted tokens that may be wrong, and goes on after a refusal."""
        if self._has_ended:
            return True
        text_ids = self._before_end(tokens)
        taken = 0
        if text_ids:
            taken = self._matcher.try_consume_tokens(text_ids)

        if taken == len(tokens):
            return True
        self._has_ended = taken == len(text_ids) and self._matcher.is_accepting()
        if taken and not self._has_ended:
            self._matcher.rollback(taken)
        return self._has_ended

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        """Return the drafted tokens that may come next. An end among them is left to the model."""
        if self._has_ended or self._matcher.is_stopped():
            return []
        text_ids = self._before_end(tokens)
        if not text_ids:
            return []
        valid_count = self._matcher.validate_tokens(text_ids)
        return text_ids[:valid_count]

    def rollback(self, count: int) -> None:
        if not count:
            return
        if self._has_ended:
            count -= 1  # the matcher never saw the end token
        self._matcher.rollback(count)
        self._has_ended = False

    def is_terminated(self) -> bool:
        return self._has_ended

    def reset(self) -> None:
        self._matcher.reset()
        self._has_ended = False

    def _before_end(self, tokens: Sequence[int]) -> list[int]:
        for place, token_id in enumerate(tokens):
            if token_id in self._end_ids or token_id < 0:  # -1 pads a draft
                return list(tokens[:place])
        return list(tokens)


@cache
def bytes_vocabulary() -> GuidanceVocabulary:
    """Return a vocabulary of single bytes, with which a grammar can be tried without a model."""
    single_bytes = [bytes([byte]) for byte in range(256)]
    return GuidanceVocabulary([*single_bytes, b"<end>"], _END_OF_BYTES)


def check(lark: str) -> None:
    """Raise UnusableSchema if llguidance cannot run the grammar."""
    GuidanceGrammar(lark, bytes_vocabulary(), (), has_markers=True)


def accepts(lark: str, text: str) -> bool:
    grammar = GuidanceGrammar(lark, bytes_vocabulary(), (), has_markers=True)
    return grammar.accept_tokens("", [*text.encode(), _END_OF_BYTES])


def _unusable(error: str) -> UnusableSchema:
    first_line = error.partition("\n")[0]
    problem = first_line.rpartition("JSON schema: ")[2][:300]
    for word, keyword in _KEYWORDS.items():
        if word in problem:
            return UnusableSchema(f"its `{keyword}` cannot be enforced ({problem})")
    return UnusableSchema(problem)
