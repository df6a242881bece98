"""A request gets its reply from the first of its models that gives one."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import NamedTuple, Self

from msgspec.structs import replace

from deployments.ingress.catalog.catalog import Catalog
from deployments.ingress.catalog.local import UnloadedModel
from deployments.ingress.catalog.registry import Model
from deployments.ingress.catalog.upstream import Upstream
from deployments.ingress.pipeline.attempt import Attempt
from deployments.ingress.pipeline.prepare import Preparer
from deployments.ingress.pipeline.reply import Headers
from deployments.ingress.pipeline.route import RoutedRequest
from deployments.ingress.streams.buffer import StreamBuffer, Write
from deployments.util.failures import expected_or_internal
from gateway.access.rate_limits import TokenDemand
from gateway.conversation import Opened, ReplyPlan
from gateway.errors import GUARD_BLOCKED, GUARD_FAILED, MODEL_CHANGED, Blame, GatewayError, internal
from gateway.explain.causes import cause_of
from gateway.routing.pool import Backend

_CHANGE_PAUSE_S = 0.1
_OF_GUARDS = (GUARD_BLOCKED, GUARD_FAILED)


class _Candidate(NamedTuple):
    name: str
    model: Model
    is_asked: bool  # it is the model that the client asked for, and no fallback


class _Failure(NamedTuple):
    candidate: _Candidate
    error: GatewayError


class FallbackChain:
    """This is the `ModelReply` of one call of a model. It makes attempts until one has output or none is left."""

    _candidate: _Candidate
    _attempt: Attempt

    def __init__(self, routed: RoutedRequest, preparer: Preparer, catalog: Catalog) -> None:
        self._routed = routed
        self._preparer = preparer
        self._catalog = catalog
        self._untried = deque(_candidates_of(routed))
        self._tried_backends: frozenset[Backend] = frozenset()
        self._failures: list[_Failure] = []
        self.failure = b""

    @classmethod
    async def prepare(cls, routed: RoutedRequest, preparer: Preparer, catalog: Catalog) -> Self:
        chain = cls(routed, preparer, catalog)
        if not chain._untried[0].is_asked:
            routed.request.pass_over(routed.first_name, "It is resting after its latest failures.")
        await chain._prepare_next(opened=None)
        routed.request.add_attempt(chain._attempt.result)
        return chain

    @property
    def plan(self) -> ReplyPlan:
        return self._attempt.plan

    @property
    def headers(self) -> Headers:
        return self._attempt.headers

    @property
    def model(self) -> str:
        """Return the name of the model that is being tried."""
        return self._candidate.name

    @property
    def journal_inputs(self) -> Sequence[bytes]:
        return self._attempt.journal_inputs

    def demand(self) -> TokenDemand | None:
        return self._attempt.demand()

    async def whole(self) -> bytes:
        async with aclosing(self.pieces()) as pieces:
            return b"".join([data async for data in pieces])

    async def pieces(self, heartbeats: bool = True, write: Write | None = None) -> AsyncGenerator[bytes, None]:
        quiet_since = time.monotonic()
        direct_write = None  # only after the first piece, which makes the reader send its headers
        while True:
            quiet_s = time.monotonic() - quiet_since
            has_fallback = bool(self._untried) or self._attempt.spare_backends > 1
            self._attempt.result.begin()
            with self._catalog.activities[self.model]:
                async with self._attempt.running(heartbeats, quiet_s, has_fallback) as buffer:
                    has_ended = False
                    while not has_ended:
                        data = await buffer.take(direct_write)
                        has_ended = buffer.has_ended
                        if has_ended and buffer.error and not data:
                            break  # an empty piece would release the headers ahead of the error
                        yield data
                        direct_write = write
            if buffer.error is None:
                return
            quiet_since = buffer.last_put_at or quiet_since
            await self._recover(buffer.error, buffer)

    async def _recover(self, error: GatewayError, buffer: StreamBuffer) -> None:
        """Prepare another attempt after one that has failed, or raise the error that the client gets."""
        is_outdated = not buffer.is_committed and self._is_outdated(error)
        cause = self._attempt.result.fail(error)
        if not is_outdated and error.blame in (Blame.MODEL, Blame.OUTPUT):
            self._catalog.activities[self.model].note_failure(cause, self._attempt.result.backend)

        has_other_way = self._routed.has_fallbacks or is_outdated or self._attempt.spare_backends > 0
        if buffer.is_committed or not has_other_way:
            self.failure = buffer.failure
            raise error

        reply_format = self._routed.operation.reply
        opened = None
        if reply_format.opened_by:
            opened = reply_format.opened_by(self.plan, buffer.last_output)
        try:
            await self._fall_back(error, opened)
        except Exception as failure:
            final_error = expected_or_internal(failure, "A fallback")
            self.failure = reply_format.failure_event(final_error, replace(self.plan, opened=opened), b"")
            raise final_error from None

    async def _fall_back(self, error: GatewayError, opened: Opened | None) -> None:
        candidate = self._candidate
        failed = self._attempt
        # A fallback's refusal ends nothing, since it may refuse what the asked model would take, such as a long prompt.
        is_refused = error.blame is Blame.CALLER and candidate.is_asked
        if error.blame is Blame.GATEWAY or is_refused:
            raise error
        self._failures.append(_Failure(candidate, error))
        self._tried_backends |= failed.tried_backends

        if self._is_outdated(error):
            await asyncio.sleep(_CHANGE_PAUSE_S)  # it may be the replica that is out of date, until Serve stops it
            newest = await self._catalog.newest(candidate.name, self._routed.key)
            self._untried.appendleft(candidate._replace(model=newest))
        elif failed.spare_backends and error.blame is not Blame.CALLER:
            self._untried.appendleft(candidate)

        failed.result.give_way()
        await self._prepare_next(opened)
        self._routed.request.add_attempt(self._attempt.result, instead_of=failed.result)

    async def _prepare_next(self, opened: Opened | None) -> None:
        """Prepare the next model that can take the request. A fallback that cannot is passed over."""
        while self._untried:
            candidate = self._untried.popleft()
            try:
                self._attempt = await self._preparer.attempt(
                    self._routed, candidate.name, candidate.model, opened, self._tried_backends
                )
            except GatewayError as error:
                if self._untried and (not candidate.is_asked or isinstance(candidate.model, UnloadedModel)):
                    self._routed.request.pass_over(candidate.name, cause_of(error, is_relayed=False))
                if not candidate.is_asked:
                    if error.code in _OF_GUARDS and not self._routed.caller.is_batch:  # a batch waits for its model
                        self._failures.append(_Failure(candidate, error))
                    continue
                if not isinstance(candidate.model, UnloadedModel):
                    raise
                self._failures.append(_Failure(candidate, error))
            else:
                self._candidate = candidate
                return
        raise _error_to_report(self._failures)

    def _is_outdated(self, error: GatewayError) -> bool:
        """Tell whether the request should be built again, for the version that has replaced its model."""
        if error.code != MODEL_CHANGED or self._attempt.result.is_relayed:
            return False
        deadline = self._routed.caller.began_at + self._routed.config.queue_timeout_s
        return time.monotonic() < deadline


def _candidates_of(routed: RoutedRequest) -> list[_Candidate]:
    """List the models in the order of their tries. An upstream that is cooling down goes last, but is still tried."""
    asked = routed.first_model
    candidates = [_Candidate(name, model, model is asked) for name, model in routed.models.items()]
    return sorted(candidates, key=_is_cooling_down)


def _is_cooling_down(candidate: _Candidate) -> bool:
    return isinstance(candidate.model, Upstream) and candidate.model.is_cooling_down


def _error_to_report(failures: list[_Failure]) -> GatewayError:
    """Pick a guard's refusal if that has ended the chain.

    Otherwise pick the last error of the model that was asked for, or else the first of a fallback.
    """
    if failures and failures[-1].error.code in _OF_GUARDS:
        return failures[-1].error
    for failure in reversed(failures):
        if failure.candidate.is_asked:
            return failure.error
    if failures:
        return failures[0].error
    return internal()
