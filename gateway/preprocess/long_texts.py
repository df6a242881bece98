"""Tokenizes long texts a slice at a time, since a tokenizer takes about a hundred times its input's memory."""

from collections.abc import Callable, Iterator
from itertools import chain, islice, pairwise
from re import finditer

EncodeAll = Callable[[list[str]], list[list[int]]]
_SLICE, _CONTEXT = 1 << 18, 256  # characters


def encode_in_slices(encode_all: EncodeAll, texts: list[str], slice_size: int = _SLICE) -> list[list[int]]:
    encoded: list[list[int]] = []
    for batch in _batches(texts, slice_size):
        encoded += [_encode_long(encode_all, batch[0], slice_size)] if len(batch[0]) > slice_size else encode_all(batch)
    return encoded


def _batches(texts: list[str], slice_size: int) -> Iterator[list[str]]:
    start = size = 0
    for place, text in enumerate(texts):
        if place > start and size + len(text) > slice_size:
            yield texts[start:place]
            start, size = place, 0
        size += len(text)
    yield from [texts[start:]] if texts else []


def _encode_long(encode_all: EncodeAll, text: str, slice_size: int) -> list[int]:
    """Each slice is read with some text ahead of it, so that it is not taken for the start of a text."""
    found = (_cut_near(encode_all, text, place) for place in range(slice_size, len(text) - 2 * _CONTEXT, slice_size))
    token_ids: list[int] = []
    for start, end in pairwise([0, *filter(None, found), len(text)]):
        context = text[max(start - _CONTEXT, 0) : start]
        ahead, whole = encode_all([context, context + text[start:end]])
        token_ids += whole[len(ahead) :]
    return token_ids


def _cut_near(encode_all: EncodeAll, text: str, place: int) -> int | None:
    """Where the text that follows changes no token ahead of it. That is best at the end of a word."""
    word_ends = (place + found.start() for found in finditer(r"(?<=\w)\W", text[place : place + _CONTEXT]))
    for cut in chain(islice(word_ends, 16), range(place, place + _CONTEXT)):
        ahead, around = encode_all([text[cut - _CONTEXT : cut], text[cut - _CONTEXT : cut + _CONTEXT]])
        if around[: len(ahead)] == ahead:
            return cut
    return None
