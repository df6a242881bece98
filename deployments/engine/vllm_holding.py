"""A held sequence stays in the engine with its cache, and takes part in no step.

That is how a batch is paused on a model whose cache cannot give back a sequence that has left. It uses the means by
which vLLM's scheduler makes a sequence sit out the steps of a pipeline.
"""

import asyncio
import sys
from typing import Any

from deployments.util.tasks import spawn

# These are the names of the methods that are added to the engine.
_HOLD = "raygate_hold"
_LACKS_ROOM = "raygate_lacks_room"
_ID_LENGTH = 32  # vLLM adds a suffix to a request's id.


def rereads_replies(config: Any) -> bool:
    """Say whether a reply that is sent to the engine again is read anew, and not found in the cache."""
    model = config.model_config
    keeps_only_latest_state = (
        model.is_hybrid or model.is_attention_free or model.get_sliding_window() or model.attention_chunk_size
    )
    return bool(keeps_only_latest_state or not config.cache_config.enable_prefix_caching)


class Holds:
    """The replica holds and releases sequences through this, by their request ids."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._changes: dict[str, bool] = {}
        self._sending: asyncio.Task[None] | None = None

    def set(self, id: str, is_held: bool) -> None:
        """Tell the engine soon. Changes that come together are one message."""
        self._changes[id] = is_held
        if self._sending is None or self._sending.done():
            self._sending = spawn(self._send_changes(), detached=True)

    async def lacks_room(self) -> bool:
        """Say whether, in the last step of any rank, a sequence could not start for lack of a slot or of cache."""
        return any(await self._llm.engine_core.call_utility_all_async(_LACKS_ROOM))

    async def _send_changes(self) -> None:
        while self._changes:
            changes = self._changes
            self._changes = {}
            await self._llm.engine_core.call_utility_all_async(_HOLD, changes)


class HoldingScheduler:
    """This is the engine's side. It adds nothing to a step until something has been held."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._schedule: Any = None
        self.lacks_room = False

    def hold(self, changes: dict[str, bool]) -> None:
        scheduler = self._scheduler
        if self._schedule is None:
            self._schedule = scheduler.schedule
            scheduler.schedule = self._schedule_and_look

        for id, request in scheduler.requests.items():
            is_held = changes.get(id[:_ID_LENGTH])
            if is_held:
                request.next_decode_eligible_step = sys.maxsize
            elif is_held is not None:
                # Its last step may still be in the pipeline.
                stages = scheduler.parallel_config.pipeline_parallel_size
                request.next_decode_eligible_step = scheduler.current_step + stages

    def _schedule_and_look(self, *arguments: Any, **named: Any) -> Any:
        scheduler = self._scheduler
        step = self._schedule(*arguments, **named)

        # A deferred request waits for its grammar or for a transfer, which more room would not hasten.
        _, waiting = scheduler.get_request_counts()
        has_unused_tokens = step.total_num_scheduled_tokens < scheduler.max_num_scheduled_tokens
        self.lacks_room = has_unused_tokens and waiting > len(scheduler.deferred_waiting)
        return step


def add_holding(scheduler: Any) -> None:
    """Add the methods that `Holds` calls to the engine of this process."""
    from vllm.v1.engine.core import EngineCore

    holding = HoldingScheduler(scheduler)
    setattr(EngineCore, _HOLD, lambda _, changes: holding.hold(changes))
    setattr(EngineCore, _LACKS_ROOM, lambda _: holding.lacks_room)
