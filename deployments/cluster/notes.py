"""Replicas leave notes in the cluster while Serve cannot call them: how far a start has come, and why one ended."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import orjson
import ray
from ray import serve

from deployments.cluster.ray_internals import read_shared, write_shared
from gateway.results import LastFailure

_WRITE_S = 2


class ReplicaNotes:
    def __init__(self, app: str, model: str, replica: str) -> None:
        self.app = app
        self.replica = replica
        self._model = model

    @classmethod
    def of_this_replica(cls) -> Self:
        context = serve.get_replica_context()
        return cls(context.app_name, context.deployment, context.replica_id.unique_id)

    def progress(self, stages: list[str] | None) -> None:
        """Note all the stages so far, so that a reader misses no short one. None removes the note."""
        note = orjson.dumps(stages) if stages else None
        _write(f"progress/{self.replica}", note)

    def failure(self, cause: str) -> None:
        failure = LastFailure(time=time.time(), cause=cause)
        _write(f"failure/{self.app}/{self._model}", orjson.dumps(failure))


def earlier_node_of_store(file: Path) -> str | None:
    """Note that this ingress has a SQLite store here. Return the address of the node before, if that was another."""
    app = serve.get_replica_context().app_name
    key = f"store/{app}/{file}"
    address = ray.util.get_node_ip_address()
    try:
        note = read_shared(key)
    except TimeoutError:
        return None
    _write(key, address.encode())
    if not note or note.decode() == address:
        return None
    return note.decode()


def _write(key: str, note: bytes | None) -> None:
    # A replica must not wait for a head that is gone, least of all one that is exiting so that its calls fail over.
    with suppress(TimeoutError):
        write_shared(key, note, _WRITE_S)


def progress_of(replica: str) -> list[str]:
    note = read_shared(f"progress/{replica}")
    if not note:
        return []
    return list(orjson.loads(note))


def last_failure_of(app: str, model: str) -> LastFailure | None:
    note = read_shared(f"failure/{app}/{model}")
    if not note:
        return None
    failure: LastFailure = orjson.loads(note)
    return failure
