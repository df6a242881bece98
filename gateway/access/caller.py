"""A `Caller` says who asks, and under which config."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.access.keys import Key
from gateway.config.live import LiveConfig
from gateway.events import Usage


class Replay(NamedTuple):
    """This marks a request that `raygate replay` has made from a capture."""

    guarded_as: Key  # that was captured
    scored_tokens: int = 0  # If given, the prompt is token ids, and ends with a reply of this length to be scored.


@dataclass(frozen=True, slots=True, eq=False)
class Caller:
    """These are the facts of one request that are known when it arrives, and that never change."""

    request_id: str
    key: Key
    config: LiveConfig  # a later change does not reach a request that has begun
    user: str = ""  # the end user, if a header names one
    traceparent: Mapping[str, str] = field(default_factory=dict)
    has_rivals: bool = False  # the gateway has other keys to be fair to
    is_batch: bool = False  # it may use only spare capacity
    is_resumed: bool = False  # another ingress began the work
    billed_before: Usage = field(default_factory=lambda: Usage(0, 0, 0))  # by the ingresses that had the work before
    began_at: float = field(default_factory=time.monotonic)
    replay: Replay | None = None

    @property
    def is_captured(self) -> bool:
        """Tell whether its prompt and reply are stored. The key's setting comes first, and then its team's."""
        if self.replay:
            return False
        for holder in self.key.holders:
            if holder.capture is not None:
                return holder.capture
        return self.config.capture
