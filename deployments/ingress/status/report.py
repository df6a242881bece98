"""An `IngressReport` is what one ingress says of itself, for `raygate status` and `/admin/status`."""

from typing import TypedDict

from gateway.results import LastFailure
from gateway.routing.pool import Experience


class ModelReport(TypedDict):
    source: str
    task: str | None
    requests: int
    slots: int | None  # of one replica
    replicas: int  # when the ingress last asked
    is_changing: bool
    problem: str | None
    vllm_warning: str | None  # from a replica
    last_failure: LastFailure | None


class UpstreamReport(TypedDict):
    backends: list[Experience]
    requests: int
    last_failure: LastFailure | None


class IngressReport(TypedDict):
    replica: str
    models: dict[str, ModelReport]
    upstreams: dict[str, UpstreamReport]
    requests: int
    is_draining: bool
    config_error: str | None
    unreachable: list[str]  # the replicas that it cannot reach
    troubles: dict[str, str]  # a sentence for each shared part that it has trouble with, such as "store"
