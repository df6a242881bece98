"""Ends a thought that has used its budget: the reply goes on as if the model had written the end marker."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from gateway.conversation import ThinkingBudget
from gateway.events import EngineChunk, TokenScore

Deliver = Callable[[EngineChunk], None]
GoOn = Callable[[list[int], Deliver], Coroutine[Any, Any, None]]  # generates after the tokens that it is given


class Thought:
    """One choice's."""

    def __init__(self, budget: ThinkingBudget, made: list[int], decode: Callable[[list[int]], str]) -> None:
        self._budget = budget
        self._decode = decode
        self._made = list(made)
        self._is_settled = len(made) > budget.tokens
        self._is_overdue = False
        self._settle()

    async def run(self, go_on: GoOn, deliver: Deliver, choice: int, has_logprobs: bool) -> None:
        def deliver_within_budget(chunk: EngineChunk) -> None:
            if not self._is_overdue:
                deliver(self._within_budget(chunk))
                if self._is_overdue:
                    thinking.cancel()

        if not self._is_overdue:
            async with asyncio.TaskGroup() as group:
                thinking = group.create_task(go_on(list(self._made), deliver_within_budget))
        if self._is_overdue:
            closing = self._budget.closing
            deliver(EngineChunk(closing, choice, logprobs=[TokenScore(0.0)] * len(closing) if has_logprobs else None))
            await go_on(self._made + closing, deliver)

    def _within_budget(self, chunk: EngineChunk) -> EngineChunk:
        if self._is_settled:
            return chunk
        room = self._budget.tokens - len(self._made)
        self._made += chunk.token_ids[:room]
        if not (chunk.finish_reason and len(chunk.token_ids) <= room):
            self._settle()
        if self._is_overdue:
            chunk.token_ids, chunk.finish_reason = chunk.token_ids[:room], None
            chunk.logprobs = chunk.logprobs and chunk.logprobs[:room]
        return chunk

    def _settle(self) -> None:
        if not self._is_settled and len(self._made) == self._budget.tokens:
            text, self._is_settled = self._decode(self._made), True
            self._is_overdue = self._budget.start in text and not any(end in text for end in self._budget.ends)
