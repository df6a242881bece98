"""Small embedding and rerank requests share calls, since a call costs about as much as a short input does.

Only what is already waiting is merged, so a lone request goes at once.
"""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import islice
from typing import NamedTuple

from deployments.cluster.destination import Destination
from deployments.util.tasks import spawn
from gateway.errors import GatewayError, Retry
from gateway.pooling.inputs import PoolingInput

Send = Callable[[list[PoolingInput], Destination], Awaitable[list[bytes]]]

_FULL_CALL = 64
_SMALL_TOKENS = 256


class _Waiter(NamedTuple):
    input: PoolingInput
    destination: Destination
    vector: asyncio.Future[bytes]


class Batcher:
    def __init__(self, send: Send, replicas: Callable[[], int]) -> None:
        self._send = send
        self._replicas = replicas
        self._waiting: dict[asyncio.Future[bytes], _Waiter] = {}
        self._calls: dict[asyncio.Task[None], list[_Waiter]] = {}

    async def pool(self, shard: list[PoolingInput], to: Destination) -> list[bytes]:
        if not _may_share_call(shard):
            return await self._send(shard, to)
        vector: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._waiting[vector] = _Waiter(shard[0], to, vector)
        self._dispatch()
        try:
            return [await vector]
        except asyncio.CancelledError:
            self._waiting.pop(vector, None)
            self._cancel_unwanted_calls()
            raise
        except GatewayError as error:
            if error.retry is not Retry.NO:
                raise
            return await self._send(shard, to)  # it may have been another's input that failed

    def _cancel_unwanted_calls(self) -> None:
        for call, waiters in self._calls.items():
            if all(waiter.vector.cancelled() for waiter in waiters):
                call.cancel()

    def _dispatch(self) -> None:
        # More calls than replicas would only make the engines' batches smaller.
        at_once = max(self._replicas(), 1)
        while self._waiting and (len(self._calls) < at_once or len(self._waiting) >= _FULL_CALL):
            waiters = list(islice(self._waiting.values(), _FULL_CALL))
            for waiter in waiters:
                del self._waiting[waiter.vector]
            call = spawn(self._call(waiters), detached=True)
            self._calls[call] = waiters
            call.add_done_callback(self._ended)

    def _ended(self, call: asyncio.Task[None]) -> None:
        del self._calls[call]
        self._dispatch()

    async def _call(self, waiters: list[_Waiter]) -> None:
        destination = waiters[0].destination
        try:
            vectors = await self._send([waiter.input for waiter in waiters], destination)
            for waiter, vector in zip(waiters, vectors, strict=True):
                if not waiter.vector.done():
                    waiter.vector.set_result(vector)
        except Exception as error:
            for waiter in waiters:
                if not waiter.vector.done():
                    waiter.vector.set_exception(error)
        for waiter in waiters:
            waiter.destination.follow(destination)


def _may_share_call(shard: list[PoolingInput]) -> bool:
    return len(shard) == 1 and len(shard[0].token_ids) <= _SMALL_TOKENS and not shard[0].dimensions
