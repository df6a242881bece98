"""A `SharedLimiter` keeps one ingress in touch with the rate limiter actor, and replaces one that is dead or frozen."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from ray.exceptions import RayError

from deployments.cluster.actors import Actors
from deployments.limits.actor import RateLimiterActor
from deployments.util.log import logger
from deployments.util.remote import remote
from gateway.access.rate_limits import Allowance

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_REPORT_PERIOD_S = 1
_ANSWER_S = 5  # After this, requests stop waiting for the limiter.
_FROZEN_S = 15
# From another node, a frozen limiter looks like a cut network, and other ingresses may still be using it.
_FROZEN_ELSEWHERE_S = 150
_RETRY_PAUSE_S = 0.05


class OutOfReach(Exception):
    """The limiter has not answered in time."""


class SharedLimiter:
    def __init__(self, name: str, actors: Actors, ingress: str, held: dict[int, Allowance | None]) -> None:
        self._name = name
        self._actors = actors
        self._ingress = ingress
        self._held = held
        self._actor: Any = None
        self._node: str | None = None  # the actor's, once it has said so
        self._is_found = asyncio.Event()
        self._lost_at: float | None = None

    @property
    def problem(self) -> str | None:
        if self._lost_at is None:
            return None
        silent_s = time.monotonic() - self._lost_at
        return f"it has not answered for {silent_s:.0f} s, so this ingress counts by itself"

    async def ask(
        self,
        method: Callable[Concatenate[RateLimiterActor, str, Arguments], Result],
        *arguments: Arguments.args,
        **named: Arguments.kwargs,
    ) -> Result:
        """Call a method whose first argument names the ingress. Raise OutOfReach if no limiter answers in time."""
        if self._lost_at is not None:
            raise OutOfReach
        try:
            async with asyncio.timeout(_ANSWER_S):
                while True:
                    actor = self._actor
                    if actor is None:  # One that has just been found may be lost again before this task runs.
                        await self._is_found.wait()
                        continue
                    try:
                        return await remote(actor, method)(self._ingress, *arguments, **named)
                    except RayError:
                        self._forget(actor)
        except TimeoutError:
            self._note_silence()
            raise OutOfReach from None

    def tell(
        self,
        method: Callable[Concatenate[RateLimiterActor, str, Arguments], None],
        *arguments: Arguments.args,
        **named: Arguments.kwargs,
    ) -> None:
        """Call a method and do not wait. The next report makes up for a call that is not sent."""
        if self._actor and self._lost_at is None:
            remote(self._actor, method)(self._ingress, *arguments, **named)

    async def keep_reporting(self) -> None:
        """Keep telling the limiter which requests are open, so that a new one learns of them."""
        while True:
            actor = self._actor
            try:
                if actor is None:
                    actor = await asyncio.to_thread(self._actors.find_or_start, RateLimiterActor, self._name)
                    self._actor = actor
                    self._is_found.set()
                await self._report_to(actor)
            except (RayError, ValueError):  # ValueError if it died just after Ray had found it
                self._forget(actor)
            await asyncio.sleep(_REPORT_PERIOD_S if self._actor else _RETRY_PAUSE_S)

    async def _report_to(self, actor: Any) -> None:
        answer = asyncio.ensure_future(remote(actor, RateLimiterActor.report)(self._ingress, self._held))
        limit_s = _FROZEN_S if self._node == self._actors.node_id() else _FROZEN_ELSEWHERE_S
        try:
            # The wait is cut into short ones, so that a pause of this process is not counted against the limiter.
            for _ in range(round(limit_s / _ANSWER_S)):
                await asyncio.wait([answer], timeout=_ANSWER_S)
                if answer.done():
                    self._node = answer.result()
                    self._lost_at = None
                    return
                self._note_silence()
        finally:
            answer.cancel()

        logger.error("The rate limiter has not answered for %d s, so it is replaced.", limit_s)
        await asyncio.to_thread(self._actors.kill, actor)
        self._forget(actor)

    def _forget(self, actor: Any) -> None:
        if actor is self._actor:
            self._actor = None
            self._node = None
            self._is_found.clear()

    def _note_silence(self) -> None:
        if self._lost_at is None:
            self._lost_at = time.monotonic() - _ANSWER_S
            logger.warning("The rate limiter does not answer, so this ingress counts limits by itself.")
