"""An `AttemptResult` is what one attempt has done. It holds no prompt, so it may outlive the attempt."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from deployments.cluster.destination import Destination
from gateway.errors import GatewayError
from gateway.events import Usage
from gateway.explain.causes import cause_of
from gateway.explain.misses import EndedTurn
from gateway.explain.story import AttemptStory, Failover

# A router that is new hears of every replica only after its first call has begun.
_NO_START_S = 0.25


@dataclass(slots=True, eq=False)
class AttemptResult:
    """Its times are of the monotonic clock."""

    model: str  # the name of a local model, a LoRA or an upstream
    is_relayed: bool = False
    choices: int = 1
    stream: int | None = None  # its number in the stream adapter
    destination: Destination | None = None  # of its last call to a replica
    backend: str = ""  # the address of its upstream
    usage: Usage = field(default_factory=lambda: Usage(0, 0, 0))
    is_estimate: bool = False
    failovers: int = 0
    repairs: int = 0
    turn: EndedTurn | None = None

    began_at: float = field(default_factory=time.monotonic)
    replica_ready_at: float | None = None  # of its first replica
    started_at: float | None = None
    first_token_at: float | None = None
    pauses: list[Failover] = field(default_factory=list)
    accepted_as: str | None = None  # the content type of an upstream's reply, once that has had a good status
    failure: tuple[int, str | None] | None = None  # its status and code
    cause: str | None = None
    failed_at: float | None = None  # if the request has gone on without it

    @property
    def has_cost_money(self) -> bool:
        """Tell whether an upstream has used tokens for it, which the operator pays for even if it has failed."""
        return self.is_relayed and self.usage != Usage(0, 0, 0)

    def begin(self) -> None:
        """Note that its model's work begins, which may be long after it was prepared."""
        self.began_at = time.monotonic()

    def accept(self, headers: Iterable[tuple[str, str]]) -> None:
        """Note that its upstream has answered with a good status."""
        self.accepted_as = next((value for name, value in headers if name.lower() == "content-type"), "")

    def fail(self, error: GatewayError) -> str:
        """Note its failure, and return the cause."""
        self.failure = (error.status, error.code)
        self.cause = cause_of(error, self.is_relayed, self.accepted_as)
        return self.cause

    def give_way(self) -> None:
        """Note that the request goes on with another attempt."""
        self.failed_at = time.monotonic()

    def story(self, arrived_at: float) -> AttemptStory:
        def since_arrival(moment: float | None) -> float | None:
            if moment is None:
                return None
            return moment - arrived_at

        place = self.backend
        engine_began_at = None
        taken_at = None
        if self.first_token_at:  # only that tells how long the engine's own queue took
            engine_began_at = self.started_at
        else:
            taken_at = self.started_at
        if self.destination:
            place = self.destination.replica or ""
            if self.stream is None:  # embeddings and speech do not stream their tokens
                engine_began_at = self.destination.sent_at

        ready_at = self.replica_ready_at
        if ready_at is not None and ready_at - self.began_at < _NO_START_S:
            ready_at = None
        return AttemptStory(
            model=self.model,
            place=place,
            is_relayed=self.is_relayed,
            began_s=self.began_at - arrived_at,
            replica_ready_s=since_arrival(ready_at),
            engine_began_s=since_arrival(engine_began_at),
            first_token_s=since_arrival(self.first_token_at),
            failed_s=since_arrival(self.failed_at),
            cause=self.cause,
            failovers=self.pauses,
            taken_s=since_arrival(taken_at),
        )
