"""This module limits how much one key may keep in the store. Every call blocks."""

import time

from sqlalchemy import Connection

from deployments.store import objects, response_sizes
from gateway.access.caller import Caller
from gateway.errors import GatewayError

_AMPLE_BYTES = 256 << 20
_TRUSTED_S = 5


def check_room(connection: Connection, caller: Caller, more_bytes: int) -> int:
    """Raise if the key cannot store this much more. Return how much room it then has left."""
    limit = caller.config.limits.stored_bytes
    used = objects.bytes_of(connection, caller.key) + response_sizes.total_of(connection, caller.key.owner)
    room = limit - used - more_bytes
    if room < 0:
        message = (
            f"A key's responses, conversations, files and batches may take up to {limit} bytes. Delete some first."
        )
        raise GatewayError(message, 413, "storage_full")
    return room


class RoomForResponses:
    """A key may store many responses each second. So while it has ample room, that is counted only now and then."""

    def __init__(self) -> None:
        self._ample_until: dict[tuple[str, int], float] = {}  # by the key's name and its limit

    def check(self, connection: Connection, caller: Caller) -> None:
        name_and_limit = (caller.key.name, caller.config.limits.stored_bytes)
        if time.monotonic() < self._ample_until.get(name_and_limit, 0):
            return
        if check_room(connection, caller, more_bytes=1) > _AMPLE_BYTES:
            self._ample_until[name_and_limit] = time.monotonic() + _TRUSTED_S
