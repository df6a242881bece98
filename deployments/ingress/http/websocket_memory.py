"""A WebSocket connection remembers the last response of each lane, so that a client can go on with no store."""

import asyncio
from collections import Counter
from typing import NamedTuple

from gateway.conversation import Json
from gateway.protocols.common.json_slices import dump_in_slices
from gateway.protocols.responses.stored import Record, record_of

BODIES_OF_KEY = 8  # times `limits.body_bytes`: what one key's connections may hold, as requests and as histories
_MAX_LANES = 32  # of one connection


class _Remembered(NamedTuple):
    record: Record
    size: int


class ConnectionMemory:
    def __init__(self, key_id: str, bytes_by_key: Counter[str]) -> None:
        self._key_id = key_id
        self._bytes_by_key = bytes_by_key  # of all connections
        self._latest: dict[str | None, _Remembered] = {}  # by lane

    def find(self, response_id: str) -> Record | None:
        for remembered in reversed(self._latest.values()):
            if remembered.record.response["id"] == response_id:
                return remembered.record
        return None

    async def remember(self, lane: str | None, response: Json, items: list[Json], body_bytes: int) -> None:
        """Keep the response if it fits. If it does not, the client has to send its whole history again."""
        self._forget(lane)
        try:
            remembered = await asyncio.to_thread(_measured, response, items)
        except ValueError:  # an upstream's response may lack its id or its output
            return
        if len(self._latest) == _MAX_LANES:
            self._forget(next(iter(self._latest)))
        if self._bytes_by_key[self._key_id] + remembered.size <= BODIES_OF_KEY * body_bytes:
            self._latest[lane] = remembered
            self._bytes_by_key[self._key_id] += remembered.size

    def forget_if_latest(self, lane: str | None, response_id: object) -> None:
        if lane in self._latest and self._latest[lane].record.response["id"] == response_id:
            self._forget(lane)

    def forget_all(self) -> None:
        for lane in list(self._latest):
            self._forget(lane)

    def _forget(self, lane: str | None) -> None:
        remembered = self._latest.pop(lane, None)
        if remembered:
            self._bytes_by_key[self._key_id] -= remembered.size


def _measured(response: Json, items: list[Json]) -> _Remembered:
    record = record_of({"id": response.get("id"), "output": response.get("output")}, items)
    return _Remembered(record, len(dump_in_slices([record.input, record.response])))
