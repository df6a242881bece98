"""All that the ingress takes from Ray, apart from its models' handles. A test can run it with another of these."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ray import serve

from deployments.cluster import ray_internals
from deployments.cluster.actors import Actors
from deployments.cluster.replica_status import ReplicaStatus


@dataclass(frozen=True)
class Runtime:
    app_name: str
    replicas: ReplicaStatus
    actors: Actors
    request_log: Path
    fast_path: bool  # HAProxy and Serve's throughput mode

    @classmethod
    def of_this_replica(cls) -> Self:
        context = serve.get_replica_context()
        log = ray_internals.serve_log_folder() / f"requests_{context.replica_id.unique_id}.jsonl"
        return cls(context.app_name, ReplicaStatus(context.app_name), Actors(), log, ray_internals.is_on_fast_path())
