"""This module caches tokenized pieces, so that a conversation's next turn tokenizes only what is new.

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
from itertools import chain, islice, pairwise
from typing import Any

from cachetools import LRUCache

from gateway.tokenizer import Tokenizer

CACHE_BYTES = 64 << 20
_ENTRY_BYTES = 600  # its key, and its places in the cache's tables
_RUN_CHARACTERS = 1 << 13
_WORD_ENDS = frozenset(string.punctuation) - {"_"}
_ENCODING_METHODS = {"__call__", "encode", "_encode_plus", "_switch_to_input_mode"}


def reads_pieces_alone(tokenizer: Tokenizer) -> bool:
    """Return whether a tokenizer gives the same ids for a text's pieces as for the whole.

    It does not if it merges at random, reads special tokens as text, or has Python code that sees the whole text.
    """
    for tokenizer_class in type(tokenizer).__mro__:
        is_generic = tokenizer_class.__module__.startswith("transformers.tokeniz")
        if not is_generic and _ENCODING_METHODS & vars(tokenizer_class).keys():
            return False
    is_random = getattr(tokenizer.backend_tokenizer.model, "dropout", None)
    return not is_random and not tokenizer.split_special_tokens


def sure_splits(backend: Any, markers: Collection[str]) -> set[str]:
    """Return the markers at which a `tokenizers.Tokenizer` splits, whatever comes before them."""
    added = backend.get_added_tokens_decoder().values()
    added_texts = [token.content for token in added]

    sure = set()
    for token in added:
        if token.content not in markers or token.content[0] not in _WORD_ENDS:
            continue
        depends_on_context = token.normalized or token.lstrip or token.single_word
        if not depends_on_context and not _is_overlapped(token.content, added_texts):
            sure.add(token.content)
    return sure


def _is_overlapped(marker: str, added_texts: list[str]) -> bool:
    """Return whether another added token could take the marker's first characters, by starting earlier or by length."""
    for text in added_texts:
        for start, letter in enumerate(text):
            if letter != marker[0]:
                continue
            would_win = start > 0 or len(text) > len(marker)
            tail = text[start:]
            if would_win and (tail.startswith(marker) or marker.startswith(tail)):
                return True
    return False


class TokenCache:
    """A model's prompt builder keeps the ids of its prompts' pieces here. Several threads may call it at once."""

    def __init__(self, markers: Iterable[str], max_bytes: int = CACHE_BYTES) -> None:
        self._any_marker = re.compile("|".join(map(re.escape, markers)))
        self._known: LRUCache[bytes, array[int]] = LRUCache(max_bytes, _size)
        self._lock = threading.Lock()

    def encode(self, text: str, encode_all: Callable[[list[str]], list[list[int]]], scope: object) -> list[int]:
        """Tokenize a text, using `encode_all` for its new pieces. Only calls of the same `scope` share pieces."""
        prefix = hashlib.sha256(repr(scope).encode()).digest()

        # A history has many pieces, so they are looked up in runs. Only a run that is new is taken apart.
        def encode_runs(runs: list[str]) -> list["array[int]"]:
            pieces = [self._pieces_of(run) for run in runs]
            encoded = iter(self._known_or_new(list(chain.from_iterable(pieces)), prefix, encode_pieces))
            return [_joined(islice(encoded, len(of_run))) for of_run in pieces]

        def encode_pieces(pieces: list[str]) -> list["array[int]"]:
            return [array("i", token_ids) for token_ids in encode_all(pieces)]

        *runs, last_run = self._runs_of(text)
        # The last run is not kept, since the next turn will make it longer.
        return _joined([*self._known_or_new(runs, prefix, encode_runs), *encode_runs([last_run])]).tolist()

    def _known_or_new(
        self, texts: list[str], prefix: bytes, encode: Callable[[list[str]], list["array[int]"]]
    ) -> list["array[int]"]:
        keys = [hashlib.sha256(prefix + text.encode()).digest() for text in texts]
        with self._lock:
            found = {key: self._known[key] for key in keys if key in self._known}

        missing = {key: text for key, text in zip(keys, texts, strict=True) if key not in found}
        if missing:
            new = dict(zip(missing, encode(list(missing.values())), strict=True))
            found |= new
            self._remember(new)
        return [found[key] for key in keys]

    def _runs_of(self, text: str) -> list[str]:
        cuts = [0]
        while found := self._any_marker.search(text, cuts[-1] + _RUN_CHARACTERS):
            cuts.append(found.start())
        return [text[start:end] for start, end in pairwise([*cuts, len(text)])]

    def _pieces_of(self, text: str) -> list[str]:
        marker_starts = [found.start() for found in self._any_marker.finditer(text)]
        cuts = [0, *marker_starts, len(text)]
        return [text[start:end] for start, end in pairwise(cuts) if end > start]

    def _remember(self, new: "dict[bytes, array[int]]") -> None:
        with self._lock:
            for key, token_ids in new.items():
                if _size(token_ids) <= self._known.maxsize:
                    self._known[key] = token_ids


def _joined(pieces: Iterable["array[int]"]) -> "array[int]":
    token_ids = array("i")
    for piece in pieces:
        token_ids += piece
    return token_ids


def _size(token_ids: "array[int]") -> int:
    return sys.getsizeof(token_ids) + _ENTRY_BYTES
