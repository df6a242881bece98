"""Keeps a model's control tokens as plain text when a caller types them.

Before the template runs, each one in the caller's text is swapped for a mask. What is left in the rendered
prompt is then the template's own. Those get secret stand-ins, the masks are swapped back, and a copy of the
tokenizer that knows only the stand-ins does the rest, so spacing and merges follow the tokenizer's own rules.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable
from itertools import groupby
from os.path import commonprefix
from typing import Any

import orjson
import tokenizers

from gateway.preprocess.token_cache import sure_splits
from gateway.tokenizer import Tokenizer, encode_all

_SLICE, _LONGEST_MARKER = 1 << 14, 1024
# Gemma's vocabulary has tokens for these. They stand in ordinary pages, so they are text.
_HTML_TAG = re.compile(
    r"</?(a|b|i|u|s|em|strong|sub|sup|code|span|div|ul|li|h[1-6]|blockquote|img|iframe|footer|html|body"
    r"|table|caption|thead|tbody|tfoot|tr|th|td)>"
)
_MARKER = re.compile(r"<\S.*>|\[\S.*\]|.*｜.*")


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """It matches the longest. Texts that begin alike share a branch, since a vocabulary can have thousands."""

    def branches(rests: list[str]) -> str:
        shared = commonprefix(rests)  # noqa: RUF071  (these are not paths)
        rests = [rest.removeprefix(shared) for rest in rests]
        groups = [list(group) for first, group in groupby(rests, lambda rest: rest[:1]) if first]
        if not groups:
            return re.escape(shared)
        optional = "?" if "" in rests else ""
        return f"{re.escape(shared)}(?:{'|'.join(map(branches, groups))}){optional}"

    return re.compile(branches(sorted(texts)) or "(?!)")


def _looks_like_marker(text: str) -> bool:
    """An added token that is not special may also be a word, or a run of spaces."""
    return bool(_MARKER.fullmatch(text)) and not _HTML_TAG.fullmatch(text)


def _replaced(pattern: re.Pattern[str], replace: Callable[[str], str], text: str) -> str:
    """As `sub`, but other threads run in between."""
    if len(text) <= _SLICE:
        return pattern.sub(lambda found: replace(found[0]), text)
    pieces, done = [], 0
    for start in range(0, len(text), _SLICE):
        for found in pattern.finditer(text, max(start, done), start + _SLICE + _LONGEST_MARKER):
            if found.start() < start + _SLICE:
                pieces += [text[done : found.start()], replace(found[0])]
                done = found.end()
    return "".join([*pieces, text[done:]])


def secret_digits() -> str:
    """Digits survive whatever a template does to text: JSON, repr, changes of case."""
    return f"{secrets.randbelow(10**30):030}"


def blind_copy(backend: Any, marker_ids: Collection[int]) -> Any:
    """A tokenizer that reads these added tokens as text, and neither pads nor truncates."""
    definition = orjson.loads(backend.to_str()) | {"truncation": None, "padding": None}
    for token in definition["added_tokens"]:
        token["special"] = token["id"] in marker_ids
    blind = tokenizers.Tokenizer.from_buffer(orjson.dumps(definition))
    blind.encode_special_tokens = True
    return blind


class MarkerGuard:
    def __init__(self, tokenizer: Tokenizer, plain_prompt: str) -> None:
        """`plain_prompt` is what the template writes. It reveals markers that the tokenizer does not call special."""
        backend = tokenizer.backend_tokenizer
        added = backend.get_added_tokens_decoder()
        texts = (token.content for token in added.values() if not token.special)
        in_template = {text for text in texts if text.strip() and text in plain_prompt}
        self._markers = {
            token_id: token
            for token_id, token in added.items()
            if token.special or token.content in in_template or _looks_like_marker(token.content)
        }
        self._ids = {token.content: token_id for token_id, token in self._markers.items()}
        self._any_marker = _any_of(self._ids)
        self._any_but_templates = _any_of(self._ids.keys() - in_template)
        self._mask = secret_digits()
        self._any_mask = re.compile(rf"{self._mask}(\d{{8}})")
        # A normalizer can turn look-alikes, which no mask catches, into these.
        self._has_look_alikes = backend.normalizer is not None and any(
            token.normalized for token in self._markers.values()
        )
        self._stand_in = secret_digits()
        self._blind = blind_copy(backend, self._markers.keys())
        self._real_ids = self._add_stand_ins(tokenizer.unk_token_id)

        # Where a prompt can be cut, with or without stand-ins.
        sure = sure_splits(backend, {marker for marker in self._ids if marker in plain_prompt})
        stand_ins = {self._stand_in_for(self._ids[marker]): marker for marker in sure}
        self.cut_markers = [stand_ins[each] for each in sure_splits(self._blind, stand_ins)]

    def mask(self, value: Any, from_model: bool = False) -> Any:
        """Masks every string in a JSON value.

        The model's own earlier text keeps the non-special markers that its template knows, and may look for there.
        """
        match value:
            case str():
                pattern = self._any_but_templates if from_model else self._any_marker
                return _replaced(pattern, lambda marker: f"{self._mask}{self._ids[marker]:08}", value)
            case list():
                return [self.mask(item, from_model) for item in value]
            case dict():
                return {self.mask(key, from_model): self.mask(item, from_model) for key, item in value.items()}
        return value

    def unmask(self, text: str) -> str:
        return self._any_mask.sub(lambda found: self._markers[int(found[1])].content, text)

    @property
    def marker_ids(self) -> Collection[int]:
        return self._markers.keys()

    def is_needed(self, rendered: str) -> bool:
        return self._has_look_alikes or self._mask in rendered

    def encode(self, rendered: list[str]) -> list[list[int]]:
        texts = [
            _replaced(self._any_marker, lambda marker: self._stand_in_for(self._ids[marker]), each) for each in rendered
        ]
        return [
            [real for token_id in token_ids for real in self._real_ids.get(token_id, (token_id,))]
            for token_ids in encode_all(self._blind, map(self.unmask, texts))
        ]

    def _stand_in_for(self, token_id: int) -> str:
        return f"<{self._stand_in}{token_id}>"

    def _add_stand_ins(self, unknown_id: int | None) -> dict[int, list[int]]:
        stand_ins = {
            token_id: tokenizers.AddedToken(
                self._stand_in_for(token_id),
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token_id, token in self._markers.items()
        }
        self._blind.add_tokens(list(stand_ins.values()))
        real_ids = {self._blind.token_to_id(token.content): [real] for real, token in stand_ins.items()}
        # A Unigram model also holds markers as ordinary pieces. Those are spelt out.
        for token_id, token in self._markers.items():
            if token_id != unknown_id:
                real_ids[token_id] = [
                    piece.id for letter in token.content for piece in self._blind.model.tokenize(letter)
                ]
        return real_ids
