"""The `Runtime` is all that the ingress takes from Ray. A test can run the ingress with another."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from ray import serve

from deployments.cluster import ray_internals
from deployments.cluster.actors import Actors
from deployments.cluster.applications import model_app
from deployments.cluster.exporters import Exporters
from deployments.cluster.ingresses import ask_ingresses
from deployments.cluster.placement import Nodes
from deployments.cluster.reach import this_process
from deployments.cluster.replica_status import ReplicaStatus
from deployments.cluster.survey import Surveyor
from deployments.swapping import demand
from deployments.util.tasks import supervise


@dataclass(frozen=True)
class Runtime:
    app_name: str
    replica_id: str
    replicas: ReplicaStatus
    surveyor: Surveyor
    actors: Actors
    nodes: Callable[[], Nodes]
    handle_of: Callable[[str], Any]  # a model that has an application of its own
    app_handle: Callable[[str], Any]  # of someone else's application. It blocks, and raises if there is none.
    ask_ingresses: Callable[[str], Awaitable[list[Any]]]  # calls that method of each, this one too
    read_exporters: Callable[[], Awaitable[list[str]]]
    log_folder: Path  # Serve's
    fast_path: bool  # Serve's throughput mode, with no Python proxy

    @classmethod
    def of_this_replica(cls) -> Self:
        context = serve.get_replica_context()
        app = context.app_name
        actors = Actors()
        replicas = ReplicaStatus(app, this_process().silent_replicas)
        supervise(replicas.keep_current(actors.node_id()), "the count of replicas")
        reporting = demand.of_this_process().keep_reporting(
            context.replica_id.unique_id, replicas.has_models_that_give_way
        )
        supervise(reporting, "the reports to the scheduler")
        return cls(
            app_name=app,
            replica_id=context.replica_id.unique_id,
            replicas=replicas,
            surveyor=Surveyor(app, replicas),
            actors=actors,
            nodes=Nodes.live,
            handle_of=lambda model: ray_internals.handle_ahead_of(model, model_app(app, model)),
            app_handle=serve.get_app_handle,
            ask_ingresses=partial(ask_ingresses, app),
            read_exporters=Exporters().read,
            log_folder=ray_internals.serve_log_folder(),
            fast_path=ray_internals.is_on_fast_path(),
        )
