"""Running a grammar with llguidance."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import numpy
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from gateway.errors import UnusableSchema
from gateway.postprocess.vocabulary import vocabulary_of
from gateway.tokenizer import Tokenizer

# With room for the most tools that a request may have. raygate's own time limits end a grammar that is too slow.
_LIMITS = LLParserLimits(
    max_items_in_row=100_000,
    initial_lexer_fuel=50_000_000,
    step_lexer_fuel=5_000_000,
    step_max_items=2_000_000,
    max_grammar_size=5_000_000,
    verbose_errors=False,
)
_KEYWORDS = {
    "regex": "pattern",
    "patternProperties": "patternProperties",
    "multipleOf": "multipleOf",
    "range": "minimum",
    "Properties": "maxProperties",
}


class _Tokens:
    """What llguidance reads a vocabulary from. Its end token stands for all those of a request."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], end_id: int) -> None:
        self.tokens, self.eos_token_id, self.special_token_ids = tokens, end_id, [end_id]
        self._of_byte = {token[0]: id for id, token in enumerate(tokens) if len(token) == 1}

    def __call__(self, text: bytes) -> list[int]:
        return [self._of_byte[byte] for byte in text if byte in self._of_byte]


class GuidanceVocabulary:
    """Markers count as their text, as they do in xgrammar."""

    def __init__(self, tokens: list[bytes], end_id: int, special_ids: Collection[int] = ()) -> None:
        tokens = [token if token and token[0] != 0xFF else b"\xff<none>" for token in tokens]
        self.tokenizer = LLTokenizer(TokenizerWrapper(_Tokens(tokens, end_id)))
        self.end_id = end_id
        self.special = self.mask_of(special_ids)

    @classmethod
    def of(cls, tokenizer: Tokenizer, size: int) -> "GuidanceVocabulary":
        vocabulary = vocabulary_of(tokenizer)
        return cls([vocabulary[id] for id in range(size)], tokenizer.eos_token_id, vocabulary.special_ids)

    def mask_of(self, token_ids: Collection[int]) -> Any:
        bits = numpy.zeros(-(-self.tokenizer.vocab_size // 32) * 32, bool)
        bits[[id for id in token_ids if id < len(bits)]] = True
        return numpy.packbits(bits, bitorder="little").view(numpy.int32)


class GuidanceGrammar:
    """One sequence's, with the methods that vLLM calls."""

    def __init__(self, lark: str, vocabulary: GuidanceVocabulary, end_ids: Collection[int], has_markers: bool) -> None:
        self._matcher = LLMatcher(vocabulary.tokenizer, lark, log_level=0, limits=_LIMITS)
        if self._matcher.is_error():
            raise _unusable(self._matcher.get_error())
        self._end_ids = frozenset(end_ids) or frozenset([vocabulary.end_id])
        self._ends = vocabulary.mask_of(self._end_ids)
        # A special token is left out of the text, which could then break the schema.
        self._text = ~(
            self._ends | vocabulary.mask_of([vocabulary.end_id]) | (0 if has_markers else vocabulary.special)
        )
        self._has_ended = False

    def fill_bitmask(self, bitmask: Any, index: int) -> None:
        allowed = numpy.frombuffer(self._matcher.compute_bitmask(), numpy.int32)[: len(self._text)] & self._text
        # After an error it allows an end too, which `accept_tokens` then refuses.
        if self._matcher.is_accepting() or not allowed.any():
            allowed |= self._ends
        numpy.asarray(bitmask)[index] = allowed

    def accept_tokens(self, request_id: str, tokens: Sequence[int]) -> bool:
        if self._has_ended:
            return True
        text = self._before_end(tokens)
        if text and not self._matcher.consume_tokens(text):
            return False
        self._has_ended = len(text) < len(tokens) and self._matcher.is_accepting()
        return self._has_ended or len(text) == len(tokens)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        """The drafted tokens that may come next. An end among them is left to the model."""
        text = [] if self._has_ended or self._matcher.is_stopped() else self._before_end(tokens)
        return text[: self._matcher.validate_tokens(text)] if text else []

    def rollback(self, count: int) -> None:
        if count:
            self._matcher.rollback(count - self._has_ended)
            self._has_ended = False

    def is_terminated(self) -> bool:
        return self._has_ended

    def reset(self) -> None:
        self._matcher.reset()
        self._has_ended = False

    def _before_end(self, tokens: Sequence[int]) -> list[int]:
        ends = (place for place, id in enumerate(tokens) if id in self._end_ids or id < 0)  # -1 pads a draft
        return list(tokens[: next(ends, len(tokens))])


@cache
def bytes_vocabulary() -> GuidanceVocabulary:
    return GuidanceVocabulary([*(bytes([byte]) for byte in range(256)), b"<end>"], 256)


def check(lark: str) -> None:
    """Raises UnusableSchema."""
    GuidanceGrammar(lark, bytes_vocabulary(), (), has_markers=True)


def accepts(lark: str, text: str) -> bool:
    return GuidanceGrammar(lark, bytes_vocabulary(), (), has_markers=True).accept_tokens("", [*text.encode(), 256])


def _unusable(error: str) -> UnusableSchema:
    problem = error.partition("\n")[0].rpartition("JSON schema: ")[2][:300]
    keyword = next((keyword for word, keyword in _KEYWORDS.items() if word in problem), None)
    return UnusableSchema(f"its `{keyword}` cannot be enforced ({problem})" if keyword else problem)
