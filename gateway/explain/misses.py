"""This module says why a prompt was read again, by comparing its hashes with those of the turn before."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from gateway.conversation import CacheComparison
from gateway.explain.prompt_hashes import PromptHashes, common_bytes
from gateway.explain.story import CacheMiss, MissReason

# A shorter prompt, or a smaller miss, costs too little to be worth a record.
FEWEST_TOKENS = 64
_ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}


class SeenTurn(Struct, array_like=True, gc=False):
    """This is a prompt that an engine has read. It is stored by position, so add fields only at the end."""

    hashes: PromptHashes
    tokens: int
    request_id: str = ""
    replica: str | None = None
    read_at: float = 0  # in Unix seconds, when its first token came


class EndedTurn(Struct, gc=False):
    """This goes to the store with a request's record, where its miss is worked out."""

    seen: SeenTurn
    anchors: list[str]  # see `anchors_of`
    id_of_reply: str | None
    began_at: float  # in Unix seconds
    cached_tokens: int
    block_tokens: int  # The engine caches only whole blocks. This is 0 if it cannot have used its cache.


class _Change(NamedTuple):
    reason: MissReason
    message: int | None = None  # among those after the system prompt


def miss_of(turn: EndedTurn, known: Iterable[SeenTurn]) -> CacheMiss | None:
    """Return why the turn has missed the cache, or None if it has not. `known` has the turns under its anchors."""
    seen = turn.seen
    if not turn.block_tokens:
        return None
    earlier = _previous_of(turn, known)
    if earlier is None:
        return _as_new(turn)

    change = _first_change(earlier.hashes, seen.hashes)
    alike, has_parted = _tokens_alike(earlier, seen)
    expected = min(earlier.tokens, seen.tokens - 1)
    # Two requests that differ only in their last message are two questions, and no two turns.
    is_sibling = change is not None and _is_in_last_message(change, earlier.hashes, seen.hashes)
    if is_sibling or not (change or has_parted):
        expected = min(expected, alike)
    missed = _in_whole_blocks(expected, turn) - turn.cached_tokens
    if missed < FEWEST_TOKENS:
        return _as_new(turn) if is_sibling else None

    miss = CacheMiss("evicted", missed, earlier.request_id, earlier.replica)
    # If the prompt has changed and its blocks are gone too, the cause of the larger part is named.
    lost_by_change = _in_whole_blocks(expected, turn) - _in_whole_blocks(alike, turn)
    if 2 * lost_by_change >= missed:
        _blame(miss, change or _Change("template"), seen.hashes)
    elif earlier.replica != seen.replica:
        miss.reason = "moved"
    return miss


def comparison_of(earlier: SeenTurn, later: SeenTurn, block_tokens: int) -> CacheComparison:
    """Compare a prompt with the one that its client has named, before any engine has seen it."""
    reusable = min(earlier.tokens, later.tokens)
    if earlier.hashes.model != later.hashes.model:
        return CacheComparison("model_changed", reusable, earlier.tokens)

    alike, has_parted = _tokens_alike(earlier, later)
    missed = max(reusable - alike, 0)
    change = _first_change(earlier.hashes, later.hashes)
    if change:
        return CacheComparison(change.reason, missed, earlier.tokens)
    if not has_parted:
        if not block_tokens:
            return CacheComparison("unavailable")
        sure = min(alike, later.tokens - 1) // block_tokens * block_tokens
        return CacheComparison("unchanged", 0, earlier.tokens, sure)
    if earlier.hashes.effort != later.hashes.effort:
        return CacheComparison("effort_changed", missed, earlier.tokens)
    return CacheComparison("template", missed, earlier.tokens)


def _previous_of(turn: EndedTurn, known: Iterable[SeenTurn]) -> SeenTurn | None:
    """Return the latest turn of the conversation that the engine had read when this one came."""
    hashes = turn.seen.hashes
    earlier = [seen for seen in known if seen.read_at <= turn.began_at]
    if "a" not in hashes.roles:  # Many conversations open with the same words, so only a repeat counts.
        earlier = [seen for seen in earlier if _first_change(seen.hashes, hashes) is None]

    own_messages = set(hashes.message_hashes)

    def likeness(seen: SeenTurn) -> tuple[int, float]:
        return len(own_messages.intersection(seen.hashes.message_hashes)), seen.read_at

    return max(earlier, key=likeness, default=None)


def _as_new(turn: EndedTurn) -> CacheMiss | None:
    read = turn.seen.tokens - turn.cached_tokens
    if read < FEWEST_TOKENS or _in_whole_blocks(turn.seen.tokens - 1, turn) <= turn.cached_tokens:
        return None
    return CacheMiss("new", read)


def _first_change(earlier: PromptHashes, later: PromptHashes) -> _Change | None:
    if earlier.system != later.system:
        return _Change("system_changed")
    if earlier.tools != later.tools:
        return _Change("tools_changed")
    if later.messages.startswith(earlier.messages):
        return None
    for position, (own, other) in enumerate(zip(earlier.message_hashes, later.message_hashes, strict=False)):
        if own != other:
            return _Change("messages_changed", position)
    return None  # The client has gone back to an earlier turn.


def _is_in_last_message(change: _Change, earlier: PromptHashes, later: PromptHashes) -> bool:
    return change.message == len(earlier.roles) - 1 == len(later.roles) - 1


def _tokens_alike(earlier: SeenTurn, later: SeenTurn) -> tuple[int, bool]:
    """Return about how many tokens the two prompts begin with alike, and whether they are known to part."""
    common, has_parted = common_bytes(earlier.hashes, later.hashes)
    shorter = min(earlier, later, key=lambda seen: seen.hashes.text_bytes)
    if has_parted:
        return shorter.tokens * common // shorter.hashes.text_bytes, True
    # The text after the last whole step has no hash. Few texts have more than a token for every two bytes.
    return max(shorter.tokens - (shorter.hashes.text_bytes - common) // 2, 0), False


def _in_whole_blocks(tokens: int, turn: EndedTurn) -> int:
    return tokens // turn.block_tokens * turn.block_tokens


def _blame(miss: CacheMiss, change: _Change, hashes: PromptHashes) -> None:
    miss.reason = change.reason
    if change.message is not None:
        miss.message = hashes.instructions + change.message
        miss.role = _ROLES[hashes.roles[change.message]]
