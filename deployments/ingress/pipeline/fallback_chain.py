"""A request's reply, from the first of its models that gives one."""

import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Self

from msgspec.structs import replace

from deployments.ingress.models.registry import Model
from deployments.ingress.models.upstream import Upstream
from deployments.ingress.pipeline.attempt import Attempt
from deployments.ingress.pipeline.pool import Pooling
from deployments.ingress.pipeline.prepare import Preparation
from deployments.ingress.streams.buffer import Write
from deployments.util.log import logger
from gateway.conversation import Opened, ReplyPlan
from gateway.errors import GatewayError, internal
from gateway.protocols import PROTOCOLS
from gateway.protocols.upstream.reader import BAD_FINISH

# The key and the account at an upstream are the operator's, so these are no mistake of the client's.
_UPSTREAM_FAULTS = (401, 402, 403, 408, 429)
_UPSTREAM_CODES = ("model_not_found", "invalid_api_key")
_OUR_FAULTS = ("store_unavailable", "adapter_lost", "slow_client")


def is_models_fault(error: GatewayError) -> bool:
    is_down = error.status >= 500 or error.status in _UPSTREAM_FAULTS or error.code in _UPSTREAM_CODES
    return is_down and error.code not in _OUR_FAULTS


class Answer:
    _model: Model
    _attempt: Attempt | Pooling

    def __init__(self, preparation: Preparation, models: dict[str, Model]) -> None:
        self._preparation = preparation
        self._asked = next(iter(models.values()))
        # One that rests is still tried when all else has failed.
        self._untried = deque(
            sorted(models.items(), key=lambda each: isinstance(each[1], Upstream) and each[1].is_cooling_down)
        )
        self._error: GatewayError | None = None
        self.failure = b""  # after `pieces` has raised: the error as the stream's last bytes

    @classmethod
    async def begin(cls, preparation: Preparation, models: dict[str, Model]) -> Self:
        answer = cls(preparation, models)
        await answer._prepare_next(None)
        return answer

    @property
    def plan(self) -> ReplyPlan:
        return self._attempt.plan

    @property
    def headers(self) -> list[tuple[str, str]]:
        return self._attempt.headers

    async def whole(self) -> bytes:
        async with aclosing(self.pieces()) as pieces:
            return b"".join([data async for data in pieces])

    async def pieces(self, heartbeats: bool = True, write: Write | None = None) -> AsyncGenerator[bytes, None]:
        """An empty piece releases the headers. Closing it aborts the model's work.

        After the first piece, any other may go to `write` instead, in its order.
        """
        quiet_since, direct = time.monotonic(), None
        while True:
            async with self._attempt.running(heartbeats, time.monotonic() - quiet_since, bool(self._untried)) as buffer:
                has_ended = False
                while not has_ended:
                    data = await buffer.take(direct)
                    has_ended = buffer.has_ended
                    if data or not (has_ended and buffer.error):
                        yield data
                        direct = write
            quiet_since = buffer.last_put_at or quiet_since
            self._note(buffer.error)
            if buffer.error is None:
                return
            if buffer.is_committed or not self._preparation.is_mixed:
                self.failure = buffer.failure
                raise buffer.error
            await self._fall_back(buffer.error, buffer.last_output)

    async def _fall_back(self, error: GatewayError, last_output: bytes) -> None:
        protocol = PROTOCOLS[self.plan.protocol]
        opened = protocol.opened_by(self.plan, last_output) if protocol.opened_by else None
        try:
            # A fallback may refuse what the asked model would have taken, such as a long prompt.
            if error.code in _OUR_FAULTS or (self._model is self._asked and not is_models_fault(error)):
                raise error
            self._error = error if self._model is self._asked else self._error or error
            await self._prepare_next(opened)
        except Exception as cause:
            if not isinstance(cause, GatewayError):
                logger.error("A fallback failed.", exc_info=cause)
            error = cause if isinstance(cause, GatewayError) else internal()
            self.failure = protocol.failure_event(error, replace(self.plan, opened=opened), b"")
            raise error from None

    async def _prepare_next(self, opened: Opened | None) -> None:
        """A fallback that cannot take the request is passed over. If none is left, the error is the asked model's."""
        while self._untried:
            name, model = self._untried.popleft()
            try:
                self._attempt = await self._preparation.attempt(model, opened)
            except GatewayError:
                if model is self._asked:
                    raise
            else:
                self._model, visit = model, self._preparation.visit
                visit.fallbacks += name != visit.model
                visit.model = name
                return
        raise self._error or internal()

    def _note(self, error: GatewayError | None) -> None:
        if isinstance(self._model, Upstream):
            if error is None:
                self._model.succeeded()
            elif is_models_fault(error) and error.code != BAD_FINISH:
                self._model.failed(error)
