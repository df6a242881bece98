"""Apart from the router, since Serve pickles that module by value and so makes a copy of each class in it."""

from dataclasses import dataclass


@dataclass(slots=True)
class Destination:
    """An argument of a call to a model. The router runs in the caller's process, and fills in `replica`."""

    checkpoint: str  # the version of the model that the work was built for
    replica: str | None = None


@dataclass(slots=True)
class SameReplica:
    """An argument of a call that follows up an earlier one, and so must go to the replica that got that."""

    replica: str
