"""`Guards` shows a request to the guards of the model that is about to get it."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from yarl import URL

from deployments.cluster.ray_internals import through_object_store
from deployments.ingress.catalog.access import Access
from deployments.ingress.catalog.upstream_http import Connections, Receiver
from deployments.util.log import logger
from deployments.util.threads import compute
from gateway.access.caller import Caller
from gateway.config.guards import GuardConfig
from gateway.config.upstreams import Timeouts
from gateway.config.variables import guard_with_variables
from gateway.conversation import Json
from gateway.errors import GUARD_FAILED, Blame, GatewayError, unavailable
from gateway.guards.exchange import Inspection, UnusableAnswer
from gateway.protocols.common.json_slices import dump_in_slices, load_in_slices
from gateway.relay.endpoint import Incoming

_LARGEST_ANSWER_BYTES = 512 << 20
_JSON = {"content-type": "application/json", "user-agent": "raygate"}


class _Failed(Exception):
    """A guard has given no answer. The message quotes nothing of the request."""


class Guards:
    def __init__(self, app_handle: Callable[[str], Any], access: Access) -> None:
        self._app_handle = app_handle
        self._access = access
        self._guards: list[GuardConfig] = []
        self._connections = Connections()
        self._handles: dict[str, asyncio.Future[Any]] = {}  # by application
        self._failures: dict[str, str] = {}  # why a guard's last call has failed, by its name

    def configure(self, guards: list[GuardConfig]) -> None:
        """Take the guards, with their variables filled in."""
        if guards != self._guards:
            self._guards = guards
            self._failures = {}

    @property
    def warning(self) -> str | None:
        failures = [f"The guard '{name}' fails: {why}." for name, why in self._failures.items()]
        return " ".join(filter(None, [*failures, self._access.guard_warning])) or None

    async def close(self) -> None:
        await self._connections.close()

    def of(self, model: str, caller: Caller) -> list[GuardConfig]:
        """Return the guards that read this caller's requests for this model."""
        if not self._guards and not caller.config.guards:
            return []
        names = {model}
        lora = caller.config.adapters.get(model)
        if lora:
            names.add(lora.model)
        guards = {guard.name: guard for guard in self._guards if guard.applies_to(names, caller.key)}
        # A request that began before a change can still fall back to a model that has left the config with its guard.
        for guard in caller.config.guards:
            if guard.name not in guards and guard.applies_to(names, caller.key):
                guards[guard.name] = guard_with_variables(guard)
        return list(guards.values())

    async def checked(self, incoming: Incoming, model: str, caller: Caller, user: str, is_small: bool) -> Incoming:
        """Return the request as the model may have it, or raise. `incoming` must have its stored history filled in."""
        guards = self.of(model, caller)
        if not guards:
            return incoming

        inspection = await compute(is_small, partial(Inspection, incoming))
        for guard in guards:
            try:
                question = await compute(is_small, partial(inspection.question, guard, model, caller, user))
                answer = await self._ask(guard, question, is_small)
                self._failures.pop(guard.name, None)
                await compute(is_small, partial(inspection.obey, guard, answer))
            except (_Failed, UnusableAnswer) as failure:
                self._fail(guard, str(failure))
        return await compute(is_small, inspection.result)

    def _fail(self, guard: GuardConfig, why: str) -> None:
        if self._failures.get(guard.name) != why:
            self._failures[guard.name] = why
            logger.warning("The guard '%s' fails, and its `on_failure` is %s: %s.", guard.name, guard.on_failure, why)
        if guard.on_failure == "block":
            message = f"The guard '{guard.name}' could not check this request: {why}."
            raise unavailable(message, GUARD_FAILED, Blame.GATEWAY) from None

    async def _ask(self, guard: GuardConfig, question: Json, is_small: bool) -> Any:
        try:
            async with asyncio.timeout(guard.timeout_s):
                if guard.app:
                    return await self._call(guard.app, question)
                return await self._post(guard, question, is_small)
        except TimeoutError:
            raise _Failed(f"it has not answered within {guard.timeout_s:g} s") from None

    async def _post(self, guard: GuardConfig, question: Json, is_small: bool) -> Any:
        body = await compute(is_small, partial(dump_in_slices, question))
        answer = bytearray()

        async def take(data: bytes) -> None:
            answer.extend(data)
            if len(answer) > _LARGEST_ANSWER_BYTES:
                raise _Failed("its answer is too large")

        longer_s = min(2 * guard.timeout_s, 86400)  # the guard's own timeout comes first
        limits = Timeouts(connect_s=longer_s, first_byte_s=longer_s, idle_s=longer_s)
        receiver = Receiver(lambda _: None, take)
        try:
            await self._connections.call(URL(guard.url or ""), _JSON | guard.headers, body, limits, receiver)
            return await compute(is_small, partial(load_in_slices, bytes(answer)))
        except GatewayError as error:  # whose message may quote the request
            if error.code in ("upstream_unreachable", "upstream_timeout", "upstream_cut_off"):
                raise _Failed("the connection to it has failed") from None
            raise _Failed(f"it has answered with status {error.status}") from None
        except ValueError:
            raise _Failed("its answer is not JSON") from None

    async def _call(self, app: str, question: Json) -> Any:
        if app not in self._handles:
            self._handles[app] = asyncio.ensure_future(asyncio.to_thread(self._app_handle, app))
        finding = self._handles[app]
        try:
            handle = await asyncio.shield(finding)
        except Exception as error:
            self._handles.pop(app, None)
            raise _Failed(f"Serve does not find the application '{app}' ({type(error).__name__})") from None

        call = through_object_store(handle).remote(question)  # on this loop, to which the handle's router is tied
        try:
            return await call
        except asyncio.CancelledError:
            call.cancel()
            self._handles.pop(app, None)  # the application may have come back with another deployment
            raise
        except Exception as error:  # whose message may quote the request
            self._handles.pop(app, None)
            raise _Failed(f"its application has raised {type(error).__name__}") from None
