"""This module limits how much one key may keep in the store. Every call blocks."""

import time

from sqlalchemy import Connection

from deployments.store import objects, response_sizes
from gateway.access.caller import Caller
from gateway.errors import GatewayError

_AMPLE_BYTES = 256 << 20
_TRUSTED_S = 5
# Responses are stored unless a client says no. They leave this part of the limit to what a client has asked to keep.
_SPARED_PART = 0.1
_REMEMBERED_S = 3600


def check_room(connection: Connection, caller: Caller, more_bytes: int) -> int:
    """Raise if the key cannot store this much more. Return how much room it then has left."""
    limit = caller.config.limits.stored_bytes
    used = objects.bytes_of(connection, caller.key) + response_sizes.total_of(connection, caller.key.owner)
    room = limit - used - more_bytes
    if room < 0:
        message = (
            f"A key's responses, conversations, files and batches may take up to {limit} bytes. "
            "Delete some first, or have the operator raise `limits.stored_bytes`."
        )
        raise GatewayError(message, 413, "storage_full")
    return room


class RoomForResponses:
    """A key may store many responses each second. So while it has ample room, that is counted only now and then."""

    def __init__(self) -> None:
        self._ample_until: dict[tuple[str, int], float] = {}  # by the key's id and its limit
        self._full_key = ""
        self._warned_until = 0.0

    @property
    def warning(self) -> str | None:
        if time.monotonic() >= self._warned_until:
            return None
        return f"Responses of the key '{self._full_key}' are not stored, since it has reached `limits.stored_bytes`."

    def check(self, connection: Connection, caller: Caller, is_demanded: bool = True) -> None:
        limit = caller.config.limits.stored_bytes
        id_and_limit = (caller.key.id, limit)
        if time.monotonic() < self._ample_until.get(id_and_limit, 0):
            return

        spared = round(_SPARED_PART * limit)
        needed = 1 if is_demanded else 1 + spared
        try:
            room = needed + check_room(connection, caller, needed)
        except GatewayError:
            self._full_key = caller.key.name
            self._warned_until = time.monotonic() + _REMEMBERED_S
            raise
        if room > spared + _AMPLE_BYTES:
            self._ample_until[id_and_limit] = time.monotonic() + _TRUSTED_S
