"""This module turns a batch into token ids that fit the model's window, in shards for its replicas."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from gateway.errors import GatewayError, invalid
from gateway.pooling.batch import Batch, Item, Truncation
from gateway.preprocess.limits import ModelFacts, beyond_vocabulary
from gateway.preprocess.special_tokens import blind_copy
from gateway.tokenizer import Tokenizer, encode_all, special_ids

MAX_ITEM_CHARACTERS = 1 << 20

# A shard is small enough to spread a batch over replicas, and for its vectors to fit in one of Serve's messages.
_SHARD_ITEMS = 64
_SHARD_TOKENS = 16384

# Token ids count as another tokenizer's if this share of a sample changes when it is decoded and encoded again.
_SAMPLE_TOKENS = 512
_SHARE_CHANGED = 0.1

_LANGCHAIN = "Send text instead: with LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"


class PoolingInput(Struct, array_like=True, gc=False):
    """The ingress sends one of these to a replica for each item of a batch."""

    token_ids: list[int]
    second_segment: int | None = None  # where it starts, for a model that has segment ids
    dimensions: int | None = None
    cache_salt: str | None = None


class _SpecialTokens(NamedTuple):
    """A tokenizer puts these ids before, between and after its texts."""

    before: list[int]
    between: list[int]
    after: list[int]


class InputBuilder:
    """The ingress keeps one of these for each pooling model, to tokenize its batches.

    In a pair of texts, a separator that the caller types stays text. A lone text is the caller's own to lay out.
    """

    def __init__(self, tokenizer: Tokenizer, takes_pairs: bool, takes_any_ids: bool = False) -> None:
        self._takes_any_ids = takes_any_ids
        ids_read_as_text: set[int] = set()
        if takes_pairs:
            ids_read_as_text = special_ids(tokenizer)
        self._tokenizer = blind_copy(tokenizer.backend_tokenizer, ids_read_as_text)

        self._around_text = _special_tokens_in(self._tokenizer.encode("a"), is_pair=False)
        self._around_pair = _SpecialTokens([], [], [])
        self._segment_lead: int | None = None  # how many tokens ahead of the second text its segment starts
        if takes_pairs:
            probe = self._tokenizer.encode("a", "b")
            self._around_pair = _special_tokens_in(probe, is_pair=True)
            has_segments = "token_type_ids" in tokenizer.model_input_names and 1 in probe.type_ids
            if has_segments:
                self._segment_lead = probe.sequence_ids.index(1) - probe.type_ids.index(1)

    def shards(self, batch: Batch, facts: ModelFacts, cache_salt: str | None = None) -> list[list[PoolingInput]]:
        shards: list[list[PoolingInput]] = []
        shard_tokens = 0
        for pooling_input in self._inputs(batch, facts):
            pooling_input.cache_salt = cache_salt
            length = len(pooling_input.token_ids)
            has_room = shards and len(shards[-1]) < _SHARD_ITEMS and shard_tokens + length <= _SHARD_TOKENS
            if not has_room:
                shards.append([])
                shard_tokens = 0
            shards[-1].append(pooling_input)
            shard_tokens += length
        return shards

    def _inputs(self, batch: Batch, facts: ModelFacts) -> Iterator[PoolingInput]:
        queries: dict[str | None, list[int]] = {None: [], "": []}  # many items share a query
        for item in batch.items:
            if item.query is None and not item.content:
                raise invalid(item.param, "it is empty")
            if item.query is not None and not self._around_pair.between:
                raise _no_pairs()
            if item.query and item.query not in queries:
                queries[item.query] = self._encode(Item("query", item.query), facts)
            yield self._input_for(item, queries[item.query], batch, facts)

    def _input_for(self, item: Item, query: list[int], batch: Batch, facts: ModelFacts) -> PoolingInput:
        is_pair = item.query is not None
        before, between, after = self._around_pair if is_pair else self._around_text
        text = self._encode(item, facts)
        if not isinstance(item.content, str):
            before, text, after = self._split_callers_ids(text, item.param)

        if batch.truncation:
            had_text = bool(text)
            special_count = len(before) + len(between) + len(after)
            query, text = _truncated(query, text, batch.truncation, facts.window, special_count)
            if had_text and not text:
                raise invalid("truncate_prompt_tokens", "it leaves no room for the text")

        token_ids = [*before, *query, *between, *text, *after]
        if not token_ids:
            raise invalid(item.param, "it has no tokens")
        if len(token_ids) > facts.window:
            raise _too_long(batch, item, len(token_ids), facts.window)

        second_segment = None
        if is_pair and self._segment_lead is not None:
            text_start = len(before) + len(query) + len(between)
            second_segment = text_start - self._segment_lead
        return PoolingInput(token_ids, second_segment, item.dimensions)

    def _encode(self, item: Item, facts: ModelFacts) -> list[int]:
        content = item.content
        if not isinstance(content, str):
            if min(content) < 0 or max(content) >= facts.vocab_size:
                raise invalid(item.param, f"token ids of this model run from 0 to {facts.vocab_size - 1}. {_LANGCHAIN}")
            return content

        if len(content) > MAX_ITEM_CHARACTERS:
            raise invalid(item.param, f"it may have up to {MAX_ITEM_CHARACTERS} characters")
        if facts.lowercases:
            content = content.lower()
        token_ids = encode_all(self._tokenizer, [content])[0]
        highest_id = max(token_ids, default=0)
        if highest_id >= facts.vocab_size:
            raise beyond_vocabulary(item.param, highest_id)
        return token_ids

    def _split_callers_ids(self, token_ids: list[int], param: str) -> tuple[list[int], list[int], list[int]]:
        """Return the special tokens before a caller's text, the text, and the special tokens after it.

        Those tokens show that the ids are this tokenizer's. Other ids are refused, unless the model takes any.
        """
        before, _, after = self._around_text
        text = token_ids[len(before) : len(token_ids) - len(after)]
        has_special_tokens = bool(before or after) and before + text + after == token_ids

        # A special token on one side alone proves little, since to tiktoken a low id is a punctuation mark.
        has_both_sides = bool(before and after)
        are_own_ids = has_special_tokens and (has_both_sides or not self._look_foreign(text))
        if not are_own_ids and not self._takes_any_ids:
            problem = "these token ids lack this model's special tokens, so they may be another tokenizer's"
            raise invalid(param, f"{problem}. {_LANGCHAIN}. If they are its own, give the model `token_input: true`")

        if has_special_tokens:
            return before, text, after
        return [], token_ids, []

    def _look_foreign(self, token_ids: list[int]) -> bool:
        """Return whether the ids seem to be another tokenizer's.

        A tokenizer gives its own ids back for their text, except for a word that was cut at either end.
        """
        sample = token_ids[:_SAMPLE_TOKENS]
        text = self._tokenizer.decode(sample, skip_special_tokens=False)
        (encoded_again,) = encode_all(self._tokenizer, [text])
        changed = (Counter(sample[1:]) - Counter(encoded_again)).total()
        return "[unused" in text or changed > max(1, _SHARE_CHANGED * len(sample))


def _special_tokens_in(probe: Any, is_pair: bool) -> _SpecialTokens:
    """Return the special tokens in a tokenizer's encoding of one text, or of a pair."""
    special = _SpecialTokens([], [], [])
    gap = special.before
    for token_id, text_number in zip(probe.ids, probe.sequence_ids, strict=True):
        if text_number is None:
            gap.append(token_id)
        elif is_pair and text_number == 0:
            gap = special.between
        else:
            gap = special.after
    return special


def _truncated(
    query: list[int], text: list[int], truncation: Truncation, window: int, special_count: int
) -> tuple[list[int], list[int]]:
    """Cut a query and a text so that they fit together. The longer of the two gives way first."""
    limit = min(window, truncation.max_tokens or window)
    room = max(limit - special_count, 0)
    room_for_text = max(room - len(query), room // 2)
    text_length = min(len(text), truncation.max_item_tokens or room, room_for_text)

    query = query[: room - text_length]
    if truncation.keep == "start":
        return query, text[:text_length]
    return query, text[len(text) - text_length :]


def _no_pairs() -> GatewayError:
    message = (
        "This model's tokenizer puts nothing between a query and a document, so its scores would be wrong. "
        "Write the prompt that the model was trained on, and send it to /classify."
    )
    return GatewayError(message, 400, "unsupported_route", "model")


def _too_long(batch: Batch, item: Item, length: int, window: int) -> GatewayError:
    with_query = " with the query" if item.query else ""
    message = (
        f"This model's maximum context length is {window} tokens. '{item.param}' has {length}{with_query}. "
        f"Shorten it, or send {batch.how_to_truncate}."
    )
    return GatewayError(message, 400, "context_length_exceeded", item.param)
