"""Every wait on the database ends, since a host may vanish without closing its connections."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Deadlines:
    """These are the longest waits, in seconds. Each that depends on another comes after it."""

    connect_s: float = 4
    # The store tries again after this, so that a wait for a lock keeps none of its threads for long.
    lock_s: float = 0.25
    # PostgreSQL ends a write whose client is silent for this long. Its locks are then free before its leases run out.
    idle_s: float = 5
    statement_s: float = 8
    # The client gives up a connection that has been silent for this long.
    silence_s: float = 9
    # This covers all of one call of the store: the wait for a thread and for a connection, and each try.
    call_s: float = 10
    # A write whose commit has had no answer takes this much longer to find out what became of it.
    doubt_s: float = 5
