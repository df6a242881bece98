"""A typed client for the gateway's handle. Requests and results are those of the HTTP routes."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, Self, TypeVar

import ray
from ray import serve
from ray.exceptions import RayTaskError
from ray.serve.exceptions import RayServeException

from deployments.cluster.ray_internals import through_object_store, until_replica_has_call
from deployments.method_kinds import install
from deployments.methods import Methods
from gateway.errors import GatewayError

__all__ = ["AsyncClient", "AsyncStream", "Client", "Stream"]

Chunk = TypeVar("Chunk")

_ACCEPTANCE_S = 1  # a call that takes longer is in a queue, where cancelling is safe
_IN_GROUPS = "_stream_in_groups"


def _connect(app_name: str, address: str) -> Any:
    if not ray.is_initialized():
        ray.init(address=address, log_to_driver=False)
    return through_object_store(serve.get_app_handle(app_name))  # inside a deployment, the default is gRPC


@contextmanager
def _cancelled_on_exit(response: Any) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, GatewayError):
            raise error.cause from None
        response.cancel()
        raise


class _StreamCalls:
    """Asks for chunks in groups. An older gateway, or a user's application with the same methods, has no such call."""

    def __init__(self, handle: Any) -> None:
        self._single = handle.options(stream=True)
        self._grouped = self._single.options(method_name=_IN_GROUPS)

    @contextmanager
    def attempt(self, method: str, arguments: list[Any]) -> Iterator[Any]:
        """Swallows the error that shows there are no groups, so that the caller can try again."""
        if (grouped := self._grouped) is None:
            response = getattr(self._single, method).remote(*arguments)
        else:
            response = grouped.remote(method, *arguments)
        try:
            with _cancelled_on_exit(response):
                yield response
        except RayServeException as error:
            if grouped is None or f"'{_IN_GROUPS}' that does not exist" not in str(error):
                raise
            self._grouped = None


def _ungrouped(message: Any) -> list[Any]:
    return message if isinstance(message, list) else [message]


def _chunks(calls: _StreamCalls, method: str, arguments: list[Any]) -> Generator[Any, None, None]:
    while True:
        with calls.attempt(method, arguments) as response:
            for message in response:
                yield from _ungrouped(message)
            return


async def _accepted(response: Any) -> None:
    """Holds a cancellation back until the ingress has begun the call, since Ray may lose one that comes as it does."""
    accepting = asyncio.ensure_future(until_replica_has_call(response))
    try:
        await asyncio.shield(accepting)
    except asyncio.CancelledError:
        with suppress(Exception):
            async with asyncio.timeout(_ACCEPTANCE_S):
                await accepting
        raise


async def _async_chunks(calls: _StreamCalls, method: str, arguments: list[Any]) -> AsyncGenerator[Any, None]:
    while True:
        with calls.attempt(method, arguments) as response:
            await _accepted(response)
            async for message in response:
                for chunk in _ungrouped(message):
                    yield chunk
            return


class Stream(Generic[Chunk]):
    """Starts at the first read. Leaving its `with` block, closing it or dropping it cancels the generation."""

    def __init__(self, chunks: Generator[Chunk, None, None]) -> None:
        self._chunks = chunks

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        return next(self._chunks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the generation, if it has not ended."""
        self._chunks.close()


class AsyncStream(Generic[Chunk]):
    """Like Stream. Cancelling the task that reads it also cancels the generation."""

    def __init__(self, chunks: AsyncGenerator[Chunk, None]) -> None:
        self._chunks = chunks

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        return await anext(self._chunks)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Cancels the generation, if it has not ended."""
        await self._chunks.aclose()


class Client(Methods):
    """Connects to Ray at `address` unless this process already has. Its methods raise GatewayError."""

    def __init__(self, app_name: str = "raygate", address: str = "auto") -> None:
        self._handle = _connect(app_name, address)
        self._streams = _StreamCalls(self._handle)

    def _call(self, method: str, arguments: list[Any]) -> Any:
        response = getattr(self._handle, method).remote(*arguments)
        with _cancelled_on_exit(response):
            return response.result()

    def _stream(self, method: str, arguments: list[Any]) -> Stream[Any]:
        return Stream(_chunks(self._streams, method, arguments))


class AsyncClient(Methods):
    """Client for asyncio, and the one to use inside a Serve deployment."""

    def __init__(self, app_name: str = "raygate", address: str = "auto") -> None:
        self._handle = _connect(app_name, address)
        self._streams = _StreamCalls(self._handle)

    async def _call(self, method: str, arguments: list[Any]) -> Any:
        response = getattr(self._handle, method).remote(*arguments)
        with _cancelled_on_exit(response):
            await _accepted(response)
            return await response

    def _stream(self, method: str, arguments: list[Any]) -> AsyncStream[Any]:
        return AsyncStream(_async_chunks(self._streams, method, arguments))


install(Methods, Client, lambda name, method: method.for_client(name, Client))
install(Methods, AsyncClient, lambda name, method: method.for_client(name, AsyncClient))
