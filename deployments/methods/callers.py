"""A caller sends a client's calls through the ingress's Serve handle, and cancels those that the user leaves."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayTaskError

from deployments.cluster.head import check_head
from deployments.cluster.ray_internals import through_object_store, until_replica_has_call
from deployments.methods.streams import AsyncStream, Stream
from gateway.errors import GatewayError

# A call that the ingress has not accepted after this long is in a queue, where cancelling it is safe.
_ACCEPTANCE_S = 1


class _Caller:
    def __init__(self, app_name: str = "raygate", address: str = "auto", *, api_key: str | None = None) -> None:
        if not isinstance(api_key, str | None):
            raise TypeError("api_key should be a string")
        self._api_key = api_key
        if not ray.is_initialized():
            check_head(address)
            ray.init(address=address, log_to_driver=False)

        # Inside a deployment, a handle would use gRPC, which limits the size of a message.
        self._handle = through_object_store(serve.get_app_handle(app_name))
        # Each Ray message is costly, so this method of the ingress sends all the chunks that are ready as one list.
        self._stream_in_groups = self._handle.options(stream=True, method_name="_stream_in_groups")
        self._with_key = self._handle.options(method_name="_call_with_key")

    def _send(self, method: str, arguments: list[Any]) -> Any:
        if self._api_key is None:
            return getattr(self._handle, method).remote(*arguments)
        return self._with_key.remote(self._api_key, method, *arguments)

    def _send_for_stream(self, method: str, arguments: list[Any]) -> Any:
        if self._api_key is None:
            return self._stream_in_groups.remote(method, *arguments)
        return self._stream_in_groups.remote(method, *arguments, self._api_key)


class BlockingCaller(_Caller):
    """This is the base of `Client`, whose methods all go through `_call` or `_stream`."""

    def _call(self, method: str, arguments: list[Any]) -> Any:
        response = self._send(method, arguments)
        with cancelled_on_exit(response):
            return response.result()

    def _stream(self, method: str, arguments: list[Any]) -> Stream[Any]:
        return Stream(self._chunks(method, arguments))

    def _chunks(self, method: str, arguments: list[Any]) -> Generator[Any, None, None]:
        response = self._send_for_stream(method, arguments)
        with cancelled_on_exit(response):
            for group in response:
                yield from group


class AsyncCaller(_Caller):
    """This is the base of `AsyncClient`, whose methods all go through `_call` or `_stream`."""

    async def _call(self, method: str, arguments: list[Any]) -> Any:
        response = self._send(method, arguments)
        with cancelled_on_exit(response):
            await _until_accepted(response)
            return await response

    def _stream(self, method: str, arguments: list[Any]) -> AsyncStream[Any]:
        return AsyncStream(self._chunks(method, arguments))

    async def _chunks(self, method: str, arguments: list[Any]) -> AsyncGenerator[Any, None]:
        response = self._send_for_stream(method, arguments)
        with cancelled_on_exit(response):
            await _until_accepted(response)
            async for group in response:
                for chunk in group:
                    yield chunk


@contextmanager
def cancelled_on_exit(response: Any) -> Iterator[None]:
    """Cancel the call if the block is left early, and take a GatewayError out of Ray's wrapper."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, GatewayError):
            raise error.cause from None
        response.cancel()
        raise


async def _until_accepted(response: Any) -> None:
    """Wait until the ingress has begun the call.

    Ray may lose a cancellation that arrives just as the call begins, so one that comes meanwhile is held back.
    """
    accepting = asyncio.ensure_future(until_replica_has_call(response))
    try:
        await asyncio.shield(accepting)
    except asyncio.CancelledError:
        with suppress(Exception):
            async with asyncio.timeout(_ACCEPTANCE_S):
                await accepting
        raise
