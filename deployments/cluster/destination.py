"""These arguments of a call tell the router where the call should go.

They are not in the router's module, since Serve pickles that by value and so makes a copy of each class in it.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class Destination:
    """This goes with a call to a model. The router runs in the caller's process, and fills in the rest."""

    checkpoint: str  # the version of the model that the work was built for
    replica: str | None = None
    # These are on the monotonic clock.
    replica_since: float | None = None  # when the router first heard of that replica
    sent_at: float | None = None

    def follow(self, other: "Destination") -> None:
        """Note where a call that did some of this one's work has gone. The first such call gives the times."""
        self.replica = other.replica
        self.replica_since = self.replica_since or other.replica_since
        self.sent_at = self.sent_at or other.sent_at


@dataclass(slots=True)
class SameReplica:
    """This goes with a call that follows up an earlier one, and so must go to the replica that got that."""

    replica: str
