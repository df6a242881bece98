"""A cache of tokenized pieces, so that a conversation's next turn tokenizes only what is new.

A tokenizer first splits text at its added tokens, and reads each run between them alone. So a cut just ahead of one
changes no id, provided that the tokenizer is sure to split there.
"""

import hashlib
import re
import string
import sys
import threading
from array import array
from collections.abc import Callable, Collection, Iterable
from itertools import pairwise
from typing import Any

from cachetools import LRUCache

from gateway.tokenizer import Tokenizer

CACHE_BYTES = 64 << 20
_ENTRY_BYTES = 600  # its key, and its places in the cache's tables
_WORD_ENDS = frozenset(string.punctuation) - {"_"}
_ENCODING_METHODS = {"__call__", "encode", "_encode_plus", "_switch_to_input_mode"}


def reads_pieces_alone(tokenizer: Tokenizer) -> bool:
    """False if it merges at random, reads special tokens as text, or has Python code that sees the whole text."""
    subclasses = (each for each in type(tokenizer).__mro__ if not each.__module__.startswith("transformers.tokeniz"))
    has_own_code = any(_ENCODING_METHODS & vars(each).keys() for each in subclasses)
    is_random = getattr(tokenizer.backend_tokenizer.model, "dropout", None)
    return not (has_own_code or is_random or tokenizer.split_special_tokens)


def sure_splits(backend: Any, markers: Collection[str]) -> set[str]:
    """The markers at which a `tokenizers.Tokenizer` splits, whatever comes before them."""
    added = backend.get_added_tokens_decoder().values()

    def is_overlapped(marker: str) -> bool:
        tails = (
            token.content[start:]
            for token in added
            for start, letter in enumerate(token.content)
            if letter == marker[0] and (start or len(token.content) > len(marker))
        )
        return any(tail.startswith(marker) or marker.startswith(tail) for tail in tails)

    return {
        token.content
        for token in added
        if token.content in markers
        and token.content[0] in _WORD_ENDS
        and not (token.normalized or token.lstrip or token.single_word or is_overlapped(token.content))
    }


class TokenCache:
    """Safe to call from several threads."""

    def __init__(self, markers: Iterable[str], max_bytes: int = CACHE_BYTES) -> None:
        self._any_marker = re.compile("|".join(map(re.escape, markers)))
        self._known: LRUCache[bytes, array[int]] = LRUCache(max_bytes, _size)
        self._lock = threading.Lock()

    def encode(self, text: str, encode_all: Callable[[list[str]], list[list[int]]], scope: object) -> list[int]:
        """Only calls of the same `scope` share pieces."""
        prefix = hashlib.sha256(repr(scope).encode()).digest()
        cuts = [0, *(found.start() for found in self._any_marker.finditer(text)), len(text)]
        pieces = [text[start:end] for start, end in pairwise(cuts) if end > start]
        keys = [hashlib.sha256(prefix + piece.encode()).digest() for piece in pieces]
        with self._lock:
            found = {key: self._known[key] for key in keys if key in self._known}
        if missing := {key: piece for key, piece in zip(keys, pieces, strict=True) if key not in found}:
            new = {key: array("i", ids) for key, ids in zip(missing, encode_all([*missing.values()]), strict=True)}
            found |= new
            with self._lock:
                self._known.update({key: ids for key, ids in new.items() if _size(ids) <= self._known.maxsize})
        token_ids = array("i")
        for key in keys:
            token_ids += found[key]
        return token_ids.tolist()


def _size(token_ids: "array[int]") -> int:
    return sys.getsizeof(token_ids) + _ENTRY_BYTES
