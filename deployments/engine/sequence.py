"""These types pass between a generation, which decides what to generate, and the engine."""

import uuid
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from deployments.engine.remote_prefill import Transfer
from deployments.link.messages import Job
from gateway.events import EngineChunk

Deliver = Callable[[EngineChunk], None]
# This generates the rest of a reply after the tokens that it is given, and delivers each new chunk.
GoOn = Callable[[list[int], Deliver], Coroutine[Any, Any, None]]


@dataclass(slots=True)
class SequenceRequest:
    """This asks the engine for one choice of a job, from its start or from where an earlier run has left it."""

    job: Job
    choice: int
    settings: dict[str, Any]  # the sampling settings, under vLLM's names
    made: list[int] = field(default_factory=list)  # the reply's tokens so far
    lora: Any = None
    expanded: dict[str, Any] | None = None  # the engine's input, if the prompt has images
    rank: int | None = None  # the data-parallel rank that should run it
    transfer: Transfer | None = None  # given if a prefiller has read the prompt
    priority: int = 0  # in the engine's queue, where less is sooner
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def prompt(self) -> list[int]:
        """Return the ids that the engine reads: the job's prompt, and then the reply so far."""
        return self.job.prompts[self.choice // self.job.n] + self.made
