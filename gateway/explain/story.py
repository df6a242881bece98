"""A story is what the store keeps of a request beside its usage. It holds no prompt.

Its times are in seconds since the request arrived. It is stored by position, so add fields only at the end, and with a
default.
"""

from typing import Literal

from msgspec import Struct

MissReason = Literal["new", "system_changed", "tools_changed", "messages_changed", "template", "moved", "evicted"]


class _Stored(Struct, array_like=True, omit_defaults=True, gc=False):
    pass


class Failover(_Stored):
    """A call to a replica has ended early, and the reply has gone on with another."""

    at_s: float
    replica: str | None  # that it left
    cause: str
    resumed_s: float | None = None  # when its next token came


class AttemptStory(_Stored):
    model: str
    place: str  # its last replica, or its upstream's address
    is_relayed: bool
    began_s: float
    replica_ready_s: float | None = None  # given if its replica had yet to start
    engine_began_s: float | None = None
    first_token_s: float | None = None
    failed_s: float | None = None  # given if another attempt took its place
    cause: str | None = None  # of that failure
    failovers: list[Failover] = []
    taken_s: float | None = None  # when a replica took it, given if no token came


class CacheMiss(_Stored):
    reason: MissReason
    tokens: int  # that were read again, or for `new` read at all
    previous_request: str | None = None  # the conversation's turn that this one is compared with
    previous_replica: str | None = None
    message: int | None = None  # the first that has changed, counted from 0 in Chat's form
    role: str | None = None  # of that message


class Story(_Stored):
    route: str
    asked: str | None
    attempts: list[AttemptStory]
    limits_s: float = 0  # that it waited for its key's limits and budget
    guards_s: float = 0
    code: str | None = None
    cause: str | None = None
    cache_miss: CacheMiss | None = None
