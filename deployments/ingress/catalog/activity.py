"""An `Activity` is what one ingress has seen of a model or an upstream: its open requests and its last failure."""

import time
from dataclasses import dataclass
from typing import Self

from gateway.errors import GUARD_BLOCKED, UPSTREAM_CREDENTIALS, Blame, GatewayError
from gateway.results import LastFailure

# The gateway wrote the messages of these errors. An upstream's own may quote the prompt.
_WORDED_HERE = (
    "upstream_unreachable",
    "upstream_timeout",
    "upstream_cut_off",
    "upstream_too_large",
    UPSTREAM_CREDENTIALS,
)


def cause_of(error: GatewayError, is_relayed: bool) -> str:
    """Describe an error for a log. A refusal's message is left out too, since it may quote a schema or a field."""
    if error.code == GUARD_BLOCKED:  # its reason may quote the prompt
        return "A guard has blocked the request."
    if is_relayed and error.code not in _WORDED_HERE and error.blame is not Blame.GATEWAY:
        return f"The upstream failed with status {error.status}."
    if error.blame is Blame.CALLER and error.status == 400:
        if error.param:
            return f"The request's '{error.param[:128]}' was refused."
        return "The request was refused."
    return error.message[:512]


@dataclass(slots=True)
class Activity:
    """A request is counted for the length of a `with` block."""

    requests: int = 0
    last_failure: LastFailure | None = None

    def __enter__(self) -> Self:
        self.requests += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.requests -= 1

    def note(self, error: GatewayError, is_relayed: bool) -> None:
        if error.blame in (Blame.MODEL, Blame.OUTPUT):
            self.last_failure = LastFailure(time=time.time(), cause=cause_of(error, is_relayed))
