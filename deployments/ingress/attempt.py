"""One model's try at a request, from the moment the adapter is told of it until it has ended or its client has left."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from deployments.ingress.adapter_link import AdapterLink
from deployments.ingress.inbox import BeforeEnd, Inbox
from deployments.ingress.visit import Visit
from deployments.link.messages import Tally
from deployments.tasks import spawn
from gateway.config import LiveConfig
from gateway.conversation import ReplyPlan
from gateway.errors import GatewayError


@dataclass(slots=True)
class Attempt(ABC):
    # After a whole reply its call is about to return, and should: Serve counts a success, and a connection is kept.
    _GRACE_S: ClassVar[float] = 2

    plan: ReplyPlan
    link: AdapterLink
    config: LiveConfig
    visit: Visit
    before_end: BeforeEnd | None
    _has_fallback: bool = field(default=False, init=False)
    _calling: asyncio.Task[None] | None = field(default=None, init=False)

    @property
    def headers(self) -> list[tuple[str, str]]:
        return []

    @asynccontextmanager
    async def running(self, heartbeats: bool, quiet_s: float, has_fallback: bool) -> AsyncIterator[Inbox]:
        """Leaving before the reply is whole aborts the model's work."""
        inbox = Inbox(self.before_end)
        config = self.config if heartbeats else self.config.model_copy(update={"heartbeat_s": None})
        stream = self._open(config, inbox, quiet_s=quiet_s, holds_opening=has_fallback)
        self.visit.hold()
        self.visit.choices = self.plan.choices
        self.link.on_tally(stream, self._take_tally)
        self._has_fallback = has_fallback
        self._calling = spawn(self._call(stream))
        try:
            yield inbox
        finally:
            self.link.close(stream)
            self._ended(inbox.error)
            call = self._calling
            if call and (inbox.error or not inbox.has_ended):
                call.cancel()
            elif call and not call.done():
                timer = asyncio.get_running_loop().call_later(self._GRACE_S, call.cancel)
                call.add_done_callback(lambda _: timer.cancel())

    def _call_again(self, work: Coroutine[Any, Any, None]) -> None:
        if self._calling:
            self._calling.cancel()
        self._calling = spawn(work, detached=True)

    def _take_tally(self, tally: Tally) -> None:
        self.visit.add(tally)
        self.visit.release()

    def _ended(self, error: GatewayError | None) -> None:  # noqa: B027
        pass

    @abstractmethod
    def _open(self, config: LiveConfig, inbox: Inbox, **terms: Any) -> int: ...

    @abstractmethod
    async def _call(self, stream: int) -> None: ...
