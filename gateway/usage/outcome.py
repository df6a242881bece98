"""A `RequestOutcome` is all that the usage records, the metrics, the traces and the log learn of a request."""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import astuple, replace

from gateway.access.caller import Caller
from gateway.errors import CLIENT_LEFT
from gateway.events import Usage
from gateway.explain.misses import EndedTurn
from gateway.explain.story import Story
from gateway.protocols.common.protocol import Operation
from gateway.usage.days import day_of
from gateway.usage.prices import Price
from gateway.usage.records import Group, Sums, UsageRecord, printable

_LABELS = {200: "ok", 401: "unauthorized", 429: "rate_limited", CLIENT_LEFT: "cancelled"}
_MOST_TOKENS = 2**32  # so that no upstream's claim can overflow a sum


class PaidFailure(NamedTuple):
    """This is an attempt that a fallback has replaced, and that its upstream may have billed all the same."""

    model: str
    backend: str
    usage: Usage


def sums_of(used: Usage, price: Price | None) -> Sums:
    """Return the tokens and their cost, as part of no request."""
    return Sums(
        input_tokens=used.prompt_tokens,
        cached_tokens=min(used.cached_tokens, used.prompt_tokens),
        output_tokens=used.output_tokens,
        reasoning_tokens=used.reasoning_tokens,
        cost=(price or Price()).cost_of(used),
        audio_seconds=used.audio_ms / 1000,
    )


@dataclass(frozen=True, slots=True)
class RequestOutcome:
    """It is made once, when its request has ended. It holds no prompt, and its times are of the monotonic clock."""

    caller: Caller
    route: str  # a pattern, never the client's own path
    operation: Operation | None  # if it runs a model
    user: str  # the end user: from a header, or else from the body
    asked: str | None  # the model's name, as the client wrote it
    model: str | None  # the last that was tried
    replica: str | None  # that got the last call, on a local model
    backend: str  # the address of the last call, on an upstream

    status: int
    code: str | None
    cause: str | None
    is_handed_over: bool  # the ingress that finishes the work counts it as a request

    usage: Usage
    is_estimate: bool
    paid_failures: tuple[PaidFailure, ...]  # only for a key with a budget, which they must not get past
    choices: int
    failovers: int
    fallbacks: int
    repairs: int

    started_at: float | None  # when the engine began on it
    first_token_at: float | None
    ended_at: float

    story: Story | None = None  # if it runs a model
    turn: EndedTurn | None = None

    @property
    def label(self) -> str:
        """Return the one word for this outcome in metrics, logs and records."""
        if self.code in ("overloaded", "timeout"):
            return "overloaded"
        if self.status in _LABELS:
            return _LABELS[self.status]
        if self.status >= 500:
            return "error"
        return "refused"

    @property
    def has_failed(self) -> bool:
        return self.status not in (200, CLIENT_LEFT)

    @property
    def cost(self) -> float:
        return self._sums().cost

    def since_arrival(self, moment: float | None) -> float | None:
        if moment is None:
            return None
        return moment - self.caller.began_at

    def usage_records(self, now: float) -> list[UsageRecord]:
        """Return what the store keeps: the request's record, and one for each paid failure. `now` is the Unix time."""
        own = self._own_record(now)
        records = [own]
        for failure in self.paid_failures:
            group = own.group._replace(model=failure.model)
            sums = sums_of(failure.usage, self.caller.config.price_of(failure.model))
            paid = replace(own, group=group, sums=sums, backend=failure.backend, estimated=True)
            records.append(replace(paid, story=None, turn=None))
        return records

    def _own_record(self, now: float) -> UsageRecord:
        caller = self.caller
        key = caller.key
        return UsageRecord(
            time=now,
            request_id=printable(caller.request_id),
            group=Group(key.name, day_of(now), self.model or "", printable(self.user), key.team or "", key.id),
            sums=self._sums(),
            backend=self.backend or self.replica or "",
            estimated=self.is_estimate,
            first_token_s=self.since_arrival(self.first_token_at),
            total_s=self.ended_at - caller.began_at,
            outcome=self.label,
            status=self.status,
            story=self.story,
            turn=self.turn,
        )

    def _sums(self) -> Sums:
        """Count a response that several ingresses have worked on as one request, and each of its tokens once."""
        sums = sums_of(self._unbilled_usage(), self.caller.config.price_of(self.model or ""))
        if not self.is_handed_over:
            sums += Sums(requests=1)
        if self.has_failed:
            sums += Sums(failures=1)
        return sums

    def _unbilled_usage(self) -> Usage:
        counts = []
        for count, billed in zip(astuple(self.usage), astuple(self.caller.billed_before), strict=True):
            unbilled = max(count - billed, 0)
            counts.append(min(unbilled, _MOST_TOKENS))
        return Usage(*counts)
