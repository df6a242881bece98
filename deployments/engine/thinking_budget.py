"""A thought that has used its budget is ended here. The reply goes on as if the model had written the end marker."""

import asyncio
from collections.abc import Callable

from deployments.engine.sequence import Deliver, GoOn
from gateway.conversation import ThinkingBudget
from gateway.events import EngineChunk, TokenScore


def is_still_thinking(budget: ThinkingBudget, reply: str) -> bool:
    has_begun = budget.start in reply
    has_ended = any(end in reply for end in budget.ends)
    return has_begun and not has_ended


def closing_chunk(token_ids: list[int], choice: int, has_logprobs: bool) -> EngineChunk:
    chunk = EngineChunk(token_ids, choice)
    if has_logprobs:
        chunk.logprobs = [TokenScore(0.0) for _ in token_ids]
    return chunk


class BudgetedThought:
    """This counts one choice's tokens up to the budget, and then looks once at whether the model is still thinking."""

    def __init__(self, budget: ThinkingBudget, made: list[int], decode: Callable[[list[int]], str]) -> None:
        self._budget = budget
        self._decode = decode
        self._made = list(made)
        self._is_settled = len(made) > budget.tokens  # The reply is past the point at which it could be cut.
        self._is_overdue = False  # The model was still thinking at that point.
        self._settle()

    async def run(self, go_on: GoOn, deliver: Deliver, choice: int, has_logprobs: bool) -> None:
        def deliver_within_budget(chunk: EngineChunk) -> None:
            if self._is_overdue:
                return
            deliver(self._within_budget(chunk))
            if self._is_overdue:
                thinking.cancel()

        if not self._is_overdue:
            async with asyncio.TaskGroup() as group:
                thinking = group.create_task(go_on(list(self._made), deliver_within_budget))

        if self._is_overdue:
            deliver(closing_chunk(self._budget.closing, choice, has_logprobs))
            await go_on(self._made + self._budget.closing, deliver)

    def _within_budget(self, chunk: EngineChunk) -> EngineChunk:
        """Return the chunk, cut at the budget if the model is still thinking there."""
        if self._is_settled:
            return chunk

        room = self._budget.tokens - len(self._made)
        self._made += chunk.token_ids[:room]
        ends_within_budget = chunk.finish_reason and len(chunk.token_ids) <= room
        if not ends_within_budget:
            self._settle()

        if self._is_overdue:
            chunk.token_ids = chunk.token_ids[:room]
            chunk.finish_reason = None
            if chunk.logprobs:
                chunk.logprobs = chunk.logprobs[:room]
        return chunk

    def _settle(self) -> None:
        if self._is_settled or len(self._made) != self._budget.tokens:
            return
        self._is_settled = True
        self._is_overdue = is_still_thinking(self._budget, self._decode(self._made))
