"""An embedding or rerank request in no protocol's terms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

MAX_ITEMS = 2048


class Item(NamedTuple):
    param: str  # its place in the request
    content: str | list[int]
    dimensions: int | None = None
    query: str | None = None  # it goes ahead of the content


class Pooled(NamedTuple):
    vectors: list[bytes]  # of little-endian float32 values, for each item
    tokens: int  # of all items
    labels: list[str]  # of a classifier


@dataclass(frozen=True, slots=True)
class Truncation:
    keep: Literal["start", "end"] = "start"
    max_tokens: int | None = None  # of a whole input
    max_item_tokens: int | None = None  # of an item's own text


@dataclass(frozen=True, slots=True)
class Batch:
    items: list[Item]
    body: Callable[[Pooled], Any]  # the reply
    truncation: Truncation | None
    how_to_truncate: str  # what the request would have to say
    dropped: frozenset[str] = frozenset()  # the fields that reading has left out
