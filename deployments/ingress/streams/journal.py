"""A `Journal` is what the ingress keeps of a stream, so that a new adapter can take over from a lost one."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from deployments.link.messages import Abort, CallEnded, Command, Open, Replay, StreamStats

_MAX_BYTES = 16 << 20
_MAX_REPLAYS = 2  # since it may be this very stream that ends adapters


@dataclass(slots=True)
class Journal:
    opening: Open
    take_stats: Callable[[StreamStats], None]
    opened_at: float = field(default_factory=time.monotonic)
    inputs: list[bytes] = field(default_factory=list)
    input_bytes: int = 0
    beats: list[int] = field(default_factory=list)
    sent_bytes: int = 0
    attempt: int = 0
    moves: int = 0
    endings: list[CallEnded | Abort] = field(default_factory=list)
    replays: int = 0

    @property
    def can_replay(self) -> bool:
        return self.input_bytes <= _MAX_BYTES and self.replays < _MAX_REPLAYS

    def take(self, data: bytes) -> None:
        self.input_bytes += len(data)
        if self.input_bytes <= _MAX_BYTES:
            self.inputs.append(data)
        else:
            self.inputs.clear()

    def replay(self) -> list[Command]:
        self.replays += 1
        so_far = Replay(self.inputs, self.beats, self.sent_bytes, self.attempt, self.moves)
        # A local stream goes on with a new call, which must not use up one of its failovers.
        return [replace(self.opening, replay=so_far, failovers=self.opening.failovers + self.replays), *self.endings]
