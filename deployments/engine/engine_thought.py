"""vLLM can end a thought at its budget itself, which saves a hybrid or sliding-window model from reading it again.

Its rule is not quite ours. It would close a thought in the middle of a tool call, and also one that the answer opens.
So its tokens are taken only while they are those that `BudgetedThought` would give.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from deployments.engine.sequence import Deliver, GoOn
from deployments.engine.thinking_budget import closing_chunk, is_still_thinking
from gateway.conversation import ThinkingBudget
from gateway.events import EngineChunk, TokenScore

# This is vLLM's `reasoning_config` for gpt-oss, whose parser names no markers.
HARMONY_REASONING = {"reasoning_start_str": "<|channel|>analysis<|message|>", "reasoning_end_str": "<|end|>"}


class ThoughtMarkers(NamedTuple):
    """The engine finds a thought by these ids, in the prompt as well as in the reply."""

    start: list[int]
    end: list[int]

    def open_for(self, token_ids: list[int]) -> int | None:
        """Return how many of the last tokens are in a thought, or None if they do not end in one."""
        for length in range(len(token_ids), 0, -1):
            if _ends_with(token_ids, length, self.end):
                return None
            if _ends_with(token_ids, length, self.start):
                return len(token_ids) - length
        return None

    def engine_budget(self, budget: ThinkingBudget, prompt: list[int]) -> int | None:
        """Return the `thinking_token_budget` that ends the thought where `budget` does, if there is one."""
        in_prompt = self.open_for(prompt)
        if in_prompt is not None and not budget.start:
            return in_prompt + budget.tokens
        if in_prompt is None and budget.start and budget.tokens >= len(self.start):
            return budget.tokens - len(self.start)
        return None


def _ends_with(token_ids: list[int], length: int, marker: list[int]) -> bool:
    return token_ids[length - 1] == marker[-1] and token_ids[max(length - len(marker), 0) : length] == marker


class EngineThought:
    """This follows one choice that the engine generates with a budget of its own. `made` must be within the budget."""

    def __init__(
        self,
        budget: ThinkingBudget,
        markers: ThoughtMarkers,
        prompt: list[int],
        made: list[int],
        decode: Callable[[list[int]], str],
    ) -> None:
        self._budget = budget
        self._markers = markers
        self._prompt = prompt
        self._decode = decode
        self._made = list(made)
        self._owed: list[int] = []  # the part of the closing that must come next
        self._may_go_wrong = False  # The engine could now close a thought that is not to be closed.
        self._has_parted = False

    async def run(self, go_on: GoOn, deliver: Deliver, choice: int, has_logprobs: bool) -> list[int] | None:
        """Return None once the reply has ended, or else its tokens so far. It must then go on with no budget."""

        def deliver_agreed(chunk: EngineChunk) -> None:
            if self._has_parted:
                return
            count = self._take(chunk)
            if count == len(chunk.token_ids):
                deliver(chunk)
                return

            self._has_parted = True
            work.cancel()
            if count:
                deliver(_first(count, chunk))

        async with asyncio.TaskGroup() as group:
            work = group.create_task(go_on(list(self._made), deliver_agreed))

        if not self._has_parted:
            return None
        if self._owed:
            deliver(closing_chunk(self._owed, choice, has_logprobs))
        return self._made + self._owed

    def _take(self, chunk: EngineChunk) -> int:
        """Add the chunk's tokens to the reply as far as they are right, and return how many those are."""
        for index, token_id in enumerate(chunk.token_ids):
            if len(self._made) == self._budget.tokens:
                self._reach_budget()
            if self._may_go_wrong:
                return index

            if self._owed:
                # A closing never ends a reply, even if the request has named it as a stop token.
                is_stop = chunk.finish_reason == "stop" and index == len(chunk.token_ids) - 1
                if token_id != self._owed[0] or is_stop:
                    return index
                del self._owed[0]
                if chunk.logprobs:
                    chunk.logprobs[index] = TokenScore(0.0)

            self._made.append(token_id)
            if len(self._made) > self._budget.tokens:
                self._may_go_wrong = _ends_with(self._made, len(self._made), self._markers.start)
        return len(chunk.token_ids)

    def _reach_budget(self) -> None:
        if is_still_thinking(self._budget, self._decode(self._made)):
            self._owed = list(self._budget.closing)
        else:
            self._may_go_wrong = self._markers.open_for(self._prompt + self._made) is not None


def _first(count: int, chunk: EngineChunk) -> EngineChunk:
    start = replace(chunk, token_ids=chunk.token_ids[:count], finish_reason=None)
    if chunk.logprobs:
        start.logprobs = chunk.logprobs[:count]
    return start
