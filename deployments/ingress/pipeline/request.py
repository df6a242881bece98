"""An `OpenRequest` gathers the outcome of one request, from its arrival until it is accounted for.

A request is three things, and each has one writer. The `Caller` is frozen. Each attempt writes its own
`AttemptResult`. The `OpenRequest` is told of both, and alone makes the `RequestOutcome`.
"""

import asyncio
import time
from collections.abc import Callable
from copy import copy
from types import TracebackType
from typing import Self

from deployments.ingress.pipeline.attempt_result import AttemptResult
from deployments.usage.bill import Bill
from deployments.util.log import logger
from deployments.util.stopwatch import Stopwatch
from gateway.access.caller import Caller
from gateway.captures.drafts import Draft
from gateway.errors import CLIENT_LEFT, GatewayError, internal
from gateway.events import Usage
from gateway.explain.causes import cause_of
from gateway.explain.story import Story
from gateway.protocols.common.protocol import Operation
from gateway.usage.outcome import PaidFailure, RequestOutcome, sums_of
from gateway.usage.records import Sums, printable

_STATS_POLL_S = 0.01


class OpenRequest:
    """It ends when its `with` block has ended and the stream adapter has reported on all of its streams."""

    def __init__(self, caller: Caller, bill: Bill, route: str, on_end: Callable[["OpenRequest"], None]) -> None:
        self.caller = caller
        self.bill = bill
        self._on_end = on_end
        self._holds = 1  # its `with` block, and each stream that has not been reported on
        self._has_successor = False
        self._is_handed_over = False

        self._route = route
        self._operation: Operation | None = None
        self._user = caller.user
        self._asked: str | None = None
        self._model: str | None = None

        self._attempts: list[AttemptResult] = []
        self._replaced: set[AttemptResult] = set()  # by a fallback, whose usage alone the client is told
        self._passed_over: tuple[AttemptResult, ...] = ()  # the models that were never called
        self._fallbacks = 0

        self.limits_wait = Stopwatch()
        self.guards_wait = Stopwatch()
        self.draft: Draft | None = None  # of its capture, which its last attempt gives

        self._status = 200
        self._code: str | None = None
        self._cause: str | None = None

    # What the request turns out to be

    def note_route(self, route: str) -> None:
        """Note the route's pattern, which must never be the client's own path."""
        self._route = route

    def note_operation(self, operation: Operation) -> None:
        """Note that the request runs a model, and so gets a usage record."""
        self._operation = operation

    def note_user(self, user: str) -> None:
        """Note the end user that the body names, unless a header has named one."""
        self._user = self._user or user

    def note_asked(self, name: str | None) -> None:
        """Note the model's name as the client wrote it."""
        self._asked = name

    def note_model(self, name: str) -> None:
        """Note the model that the name leads to."""
        self._model = name

    def add_attempt(self, result: AttemptResult, instead_of: AttemptResult | None = None) -> None:
        """Count an attempt. The one that it replaces no longer counts as the request's usage."""
        self._attempts.append(result)
        if instead_of:
            self._replaced.add(instead_of)
        if result.model != self._model:
            self._fallbacks += 1
        self._model = result.model

    def pass_over(self, model: str, cause: str) -> None:
        """Note a model that gets no attempt, so that the request goes on to the next."""
        now = time.monotonic()
        self._passed_over += (AttemptResult(model, began_at=now, failed_at=now, cause=cause),)

    # How it ends

    def fail(self, error: GatewayError) -> None:
        """Note an error, also one that comes after the headers have gone out with status 200."""
        self._status = error.status
        self._code = error.code
        # After a fallback, the error may be any attempt's, and an upstream's message may quote the prompt.
        for attempt in reversed(self._attempts):
            if attempt.failure == (error.status, error.code):
                self._cause = attempt.cause
                return
        has_relayed = any(attempt.is_relayed for attempt in self._attempts)
        self._cause = cause_of(error, has_relayed)

    def note_cancelled(self) -> None:
        self._status = CLIENT_LEFT

    def note_handed_over(self) -> None:
        """Note that another ingress finishes the work, and counts it as a request."""
        self._is_handed_over = True

    def successor(self) -> Self:
        """Return a request that takes this one's place. This one then ends with no outcome."""
        assert not self._attempts, "an attempt reports to the request that it began with"
        successor = copy(self)
        successor._attempts = []
        successor._replaced = set()
        self._has_successor = True
        return successor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error:
            self._note_exception(error)
        self.release()

    def hold(self) -> None:
        """Keep the request open until `release` is called."""
        self._holds += 1

    def release(self) -> None:
        self._holds -= 1
        if self._holds:
            return
        try:
            self._on_end(self)
        except Exception:  # its caller may be the reader of all streams
            logger.exception("A request could not be accounted for.")

    async def streams_have_ended(self) -> None:
        """Wait until the usage is whole. Call this inside the `with` block."""
        while self._holds > 1:  # noqa: ASYNC110 - only a hand-over waits for it
            await asyncio.sleep(_STATS_POLL_S)

    def _note_exception(self, error: BaseException) -> None:
        if isinstance(error, asyncio.CancelledError):
            # Serve keeps a cancellation for a while, and its frames would hold on to the prompt.
            error.__traceback__ = None
        if self._status == CLIENT_LEFT:
            return
        if isinstance(error, GatewayError):
            self.fail(error)
        elif isinstance(error, Exception):
            self.fail(internal())
        elif self._status == 200:
            self.note_cancelled()

    # What is known of it

    @property
    def runs_model(self) -> bool:
        return self._operation is not None

    @property
    def user(self) -> str:
        return self._user

    @property
    def is_ok(self) -> bool:
        return self._status == 200

    @property
    def last_attempt(self) -> AttemptResult:
        """Return the last attempt's result, or an empty one if there has been none."""
        if self._attempts:
            return self._attempts[-1]
        return AttemptResult(self._model or "")

    @property
    def usage(self) -> Usage:
        """Sum the last attempt of each call of a model. Only a compaction makes several calls."""
        usage = Usage(0, 0, 0)
        for attempt in self._billed_attempts():
            usage += attempt.usage
        return usage

    @property
    def spent(self) -> Sums:
        """Return what it has taken of its key's budget so far, with each attempt at its own model's price."""
        spent = Sums()
        for attempt in [*self._billed_attempts(), *self._paid_failures()]:
            spent += sums_of(attempt.usage, self.caller.config.price_of(attempt.model))
        return spent

    @property
    def has_cost_money(self) -> bool:
        return any(attempt.has_cost_money for attempt in [*self._billed_attempts(), *self._paid_failures()])

    def outcome(self) -> RequestOutcome | None:
        if self._has_successor:
            return None
        last = self.last_attempt
        replica = None
        if last.destination:
            replica = last.destination.replica
        paid_failures = [PaidFailure(paid.model, paid.backend, paid.usage) for paid in self._paid_failures()]
        return RequestOutcome(
            caller=self.caller,
            route=self._route,
            operation=self._operation,
            user=self._user,
            asked=self._asked,
            model=self._model,
            replica=replica,
            backend=last.backend,
            status=self._status,
            code=self._code,
            cause=self._cause,
            is_handed_over=self._is_handed_over,
            usage=self.usage,
            is_estimate=any(attempt.is_estimate for attempt in self._billed_attempts()),
            paid_failures=tuple(paid_failures),
            choices=last.choices,
            failovers=sum(attempt.failovers for attempt in self._attempts),
            fallbacks=self._fallbacks,
            repairs=sum(attempt.repairs for attempt in self._attempts),
            started_at=last.started_at,
            first_token_at=last.first_token_at,
            ended_at=time.monotonic(),
            story=self._story(),
            turn=last.turn,
        )

    def _story(self) -> Story | None:
        if not self.runs_model:
            return None
        attempts = self._attempts
        if self._passed_over:
            attempts = sorted([*attempts, *self._passed_over], key=lambda attempt: attempt.began_at)
        return Story(
            route=self._route,
            asked=self._asked and printable(self._asked),
            attempts=[attempt.story(self.caller.began_at) for attempt in attempts],
            limits_s=self.limits_wait.seconds,
            guards_s=self.guards_wait.seconds,
            code=self._code and printable(self._code),
            cause=self._cause,
        )

    def _billed_attempts(self) -> list[AttemptResult]:
        return [attempt for attempt in self._attempts if attempt not in self._replaced]

    def _paid_failures(self) -> list[AttemptResult]:
        if not self.caller.key.has_budget:
            return []
        return [attempt for attempt in self._attempts if attempt in self._replaced and attempt.has_cost_money]
