"""`Requests` does the work of `/admin/requests`, `/admin/cache_misses` and `raygate request`."""

import asyncio
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Connection

from deployments.captures.writer import CaptureWriter
from deployments.store import requests
from deployments.store.current import CurrentStore
from deployments.usage.recorder import WRITTEN_WITHIN_S, Recorder
from gateway.conversation import Json
from gateway.errors import GatewayError
from gateway.explain.query import Filter
from gateway.usage.records import printable

Result = TypeVar("Result")
Fields = Mapping[str, Any]


class Requests:
    def __init__(self, store: CurrentStore, recorder: Recorder, captures: CaptureWriter) -> None:
        self._store = store
        self._recorder = recorder
        self._captures = captures
        self._turn = asyncio.Lock()  # so that searches cannot take all of the store's threads

    async def listed(self, query: Fields) -> Json:
        return await self._read(partial(requests.listed, wanted=Filter.of(query, time.time())))

    async def cache_misses(self, query: Fields) -> Json:
        return await self._read(partial(requests.cache_misses, wanted=Filter.of(query, time.time())))

    async def details(self, id: str, query: Fields) -> Json:
        id = printable(id)
        find = partial(requests.details, id=id, wanted=Filter.of(query, time.time()))
        await self._captures.flush()
        found = await self._read(find)
        if found is None:
            await asyncio.sleep(WRITTEN_WITHIN_S)  # it may just have ended at another ingress
            found = await self._read(find)
        if found is None:
            message = (
                f"No request has the id '{id}'. A request's id is in its reply's header `x-request-id`. "
                "It is found from when it has ended until `usage.ttl_s` is over, if it asked for a model."
            )
            raise GatewayError(message, 404, "request_not_found", "id")
        return found

    async def _read(self, work: Callable[[Connection], Result]) -> Result:
        store = self._store.for_route("Requests are")
        async with self._turn:
            await self._recorder.flush()
            return await store.read(work)
