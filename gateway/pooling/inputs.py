"""A batch as token ids that fit the model's window, in shards for its replicas."""

from collections.abc import Iterator

from msgspec import Struct

from gateway.errors import GatewayError, invalid
from gateway.pooling.batch import Batch, Item, Truncation
from gateway.preprocess.limits import ModelFacts, check_token_ids
from gateway.preprocess.special_tokens import blind_copy
from gateway.tokenizer import Tokenizer, encode_all, special_ids

MAX_ITEM_CHARACTERS = 1 << 20
# Small enough to spread a batch over replicas, and for a shard's vectors to fit in one of Serve's messages.
_SHARD_ITEMS, _SHARD_TOKENS = 64, 16384


class PoolingInput(Struct, array_like=True, gc=False):
    token_ids: list[int]
    second_segment: int | None = None  # where it starts, for a model that has segment ids
    dimensions: int | None = None


class InputBuilder:
    """In a pair, a separator that the caller types stays text. A lone text is the caller's own to lay out."""

    def __init__(self, tokenizer: Tokenizer, takes_pairs: bool) -> None:
        self._tokenizer = blind_copy(tokenizer.backend_tokenizer, special_ids(tokenizer) if takes_pairs else ())
        probe = self._tokenizer.encode("a", "b" if takes_pairs else None)
        # What the tokenizer puts before, between and after the texts.
        self._frame: list[list[int]] = [[], [], []]
        gap = 0
        for token_id, sequence in zip(probe.ids, probe.sequence_ids, strict=True):
            if sequence is None:
                self._frame[gap].append(token_id)
            else:
                gap = sequence + 1 if takes_pairs else 2
        has_segments = takes_pairs and "token_type_ids" in tokenizer.model_input_names and 1 in probe.type_ids
        self._segment_lead = probe.sequence_ids.index(1) - probe.type_ids.index(1) if has_segments else None

    def shards(self, batch: Batch, facts: ModelFacts) -> list[list[PoolingInput]]:
        shards: list[list[PoolingInput]] = []
        tokens = 0
        for each in self._inputs(batch, facts):
            tokens += len(each.token_ids)
            if not shards or len(shards[-1]) == _SHARD_ITEMS or tokens > _SHARD_TOKENS:
                shards.append([])
                tokens = len(each.token_ids)
            shards[-1].append(each)
        return shards

    def _inputs(self, batch: Batch, facts: ModelFacts) -> Iterator[PoolingInput]:
        query = self._encode(Item("query", batch.query), facts) if batch.query else []
        for item in batch.items:
            is_text = isinstance(item.content, str)
            if not item.content and batch.query is None:
                raise invalid(item.param, "it is empty")
            before, between, after = self._frame if is_text else ([], [], [])
            extra = len(before) + len(between) + len(after)
            first, second = query, self._encode(item, facts)
            if batch.truncation:
                has_text = bool(second)
                first, second = _truncated(first, second, batch.truncation, facts.window, extra)
                if has_text and not second:
                    raise invalid("truncate_prompt_tokens", "it leaves no room for the text")
            if not (token_ids := [*before, *first, *between, *second, *after]):
                raise invalid(item.param, "it has no tokens")
            if len(token_ids) > facts.window:
                raise _too_long(batch, item, len(token_ids), facts.window)
            segment = None if self._segment_lead is None else len(before + first + between) - self._segment_lead
            yield PoolingInput(token_ids, segment, item.dimensions)

    def _encode(self, item: Item, facts: ModelFacts) -> list[int]:
        if not isinstance(text := item.content, str):
            check_token_ids(text, facts.vocab_size, item.param)
            return text
        if len(text) > MAX_ITEM_CHARACTERS:
            raise invalid(item.param, f"it may have up to {MAX_ITEM_CHARACTERS} characters")
        return encode_all(self._tokenizer, [text.lower() if facts.lowercases else text])[0]


def _truncated(
    query: list[int], text: list[int], how: Truncation, window: int, extra: int
) -> tuple[list[int], list[int]]:
    """The longer of the two gives way first."""
    room = max(min(window, how.max_tokens or window) - extra, 0)
    length = min(len(text), how.max_item_tokens or room, max(room - len(query), room // 2))
    return query[: room - length], text[:length] if how.keep == "start" else text[len(text) - length :]


def _too_long(batch: Batch, item: Item, length: int, window: int) -> GatewayError:
    message = (
        f"This model's maximum context length is {window} tokens. '{item.param}' has {length}"
        f"{' with the query' if batch.query else ''}. Shorten it, or send {batch.how_to_truncate}."
    )
    return GatewayError(message, 400, "context_length_exceeded", item.param)
