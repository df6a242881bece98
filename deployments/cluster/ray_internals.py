"""This module wraps the names of Ray's that are not public. Only it and the `_patches` modules may use one.

tests/cluster/test_ray_internals.py states what is assumed of each. Run it first when Ray's version changes.
"""

import math
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import ray._private.state
import ray._private.thirdparty.pynvml
import ray._private.worker
from ray import serve
from ray._common.utils import get_default_system_temp_dir
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray._private.resource_and_label_spec import ResourceAndLabelSpec
from ray._private.services import canonicalize_bootstrap_address
from ray._private.utils import estimate_available_memory
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION, GetClusterStatusReply  # type: ignore[attr-defined]
from ray.core.generated.gcs_pb2 import GcsNodeInfo, WorkerTableData  # type: ignore[attr-defined]
from ray.exceptions import RayError, RpcError
from ray.serve._private import constants
from ray.serve._private.api import serve_start
from ray.serve._private.deploy_utils import get_app_code_version
from ray.serve._private.logging_utils import get_serve_logs_dir
from ray.serve._private.usage import ServeUsageTag
from ray.serve._private.utils import get_capacity_adjusted_num_replicas
from ray.serve.config import gRPCOptions
from ray.serve.context import _cached_client_from_current_session, _get_global_client, _get_serve_request_context
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica
from ray.serve.schema import ServeApplicationSchema, ServeDeploySchema

from deployments.cluster.host_watch import Endpoint

Result = TypeVar("Result")

# This has no type, since the module makes its error classes on import.
pynvml: Any = ray._private.thirdparty.pynvml
_NAMESPACE = b"raygate"
_HEAD_TIMEOUT_S = 10
_MAX_GRPC_BYTES = 3 << 20  # Serve's gRPC calls take 4 MiB. Larger ones go as actor calls, through the object store.


def is_on_fast_path() -> bool:
    return bool(constants.RAY_SERVE_ENABLE_HA_PROXY and constants.RAY_SERVE_THROUGHPUT_OPTIMIZED)


def serve_details(timeout_s: float | None = None) -> dict[str, Any] | None:
    """Return what `GET /api/serve/applications/` gives, or None if Serve is not running.

    This blocks. It raises a TimeoutError if the controller takes too long, and a RayError if that has died.
    """
    if not _cached_client_from_current_session():
        _wait_for_controller(timeout_s)
    client = _get_global_client(raise_if_no_controller_running=False)
    if not client:
        return None
    details: dict[str, Any] = ray.get(client._controller.get_serve_instance_details.remote(), timeout=timeout_s)
    return details


def _wait_for_controller(timeout_s: float | None) -> None:
    """A new client of Serve calls the controller with no deadline, so it is made only once the controller answers."""
    try:
        controller = ray.get_actor(constants.SERVE_CONTROLLER_NAME, namespace=constants.SERVE_NAMESPACE)
    except ValueError:  # Serve is not running
        return
    ray.get(controller.get_root_url.remote(), timeout=timeout_s)


def call_in_controller(timeout_s: float, function: Callable[..., Result], *arguments: object) -> Result:
    """Run a function on the loop of Serve's controller, which is also its first argument. This blocks."""
    client: Any = _get_global_client()
    result: Result = ray.get(client._controller.__ray_call__.remote(function, *arguments), timeout=timeout_s)
    return result


def head_address(address: str) -> str | None:
    """Return the `host:port` that `ray.init` would connect to, or None for a new cluster or a Ray Client's URL."""
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if "://" in address:
        return None
    return canonicalize_bootstrap_address(address)


@contextmanager
def _head() -> Iterator[Any]:
    """Give the client of the head's GCS. A call that the head does not answer in time raises a TimeoutError."""
    worker: Any = ray._private.worker.global_worker
    try:
        yield worker.gcs_client
    except (RpcError, TimeoutError) as error:
        raise TimeoutError("Ray's head does not answer") from error


def remote_node_endpoints() -> dict[str, Endpoint]:
    """Return where the raylet of each live node on another host listens. This blocks."""
    own_address = ray.util.get_node_ip_address()
    endpoints = {}
    for node in node_records():
        if node.state == GcsNodeInfo.ALIVE and node.node_manager_address != own_address:
            endpoints[node.node_id.hex()] = Endpoint(node.node_manager_address, node.node_manager_port)
    return endpoints


def exporter_endpoints() -> list[Endpoint]:
    """Return where each live node serves its metrics. This blocks."""
    alive = [node for node in node_records() if node.state == GcsNodeInfo.ALIVE]
    return [Endpoint(node.node_manager_address, node.metrics_export_port) for node in alive]


def remote_endpoint_of(replica: RunningReplica) -> Endpoint | None:
    """Return where a replica takes Serve's calls, or None if that is on this host."""
    info = replica._replica_info
    if not info.node_ip or not info.port or info.node_ip == ray.util.get_node_ip_address():
        return None
    return Endpoint(info.node_ip, info.port)


def draining_nodes() -> dict[str, float]:
    """Return the Unix time at which each node that is being drained may be turned off. This blocks."""
    with _head() as head:
        deadlines_ms = head.get_draining_nodes(timeout=_HEAD_TIMEOUT_S)
    return {node: deadline_ms / 1000 or math.inf for node, deadline_ms in deadlines_ms.items()}


def drain_node(node: str, reason: str, deadline: float) -> None:
    """Have Ray start nothing more on the node, as on a spot notice. This blocks, and cannot be undone."""
    with _head() as head:
        head.drain_node(node, DRAIN_NODE_REASON_PREEMPTION, reason, round(1000 * deadline))


@lru_cache(1024)
def nodes_of_group(group: Any) -> frozenset[str]:
    """Return the nodes of a placement group that has been placed, or none for None. This blocks."""
    if group is None:
        return frozenset()
    return frozenset(ray.util.placement_group_table(group)["bundles_to_node_id"].values())


def proxy_has_requests(proxy: dict[str, Any]) -> bool:
    """Return whether a proxy of `serve_details` may still carry a request. This blocks."""
    try:
        actor = ray.get_actor(proxy["actor_name"], namespace=constants.SERVE_NAMESPACE)
        return bool(ray.get(actor.has_requests.remote(), timeout=_HEAD_TIMEOUT_S))
    except (AttributeError, ValueError, RayError):  # Only our own proxy has the method, and any may be ending.
        return True


def node_records() -> list[Any]:
    """Return the head's `GcsNodeInfo` of each node. Unlike `ray.nodes()`, it says when one died. This blocks."""
    with _head() as head:
        return list(head.get_all_node_info(timeout=_HEAD_TIMEOUT_S).values())


def autoscaler_state() -> Any:
    """Return the head's `GetClusterStatusReply`, which has what the autoscaler last said. This blocks."""
    with _head() as head:
        return GetClusterStatusReply.FromString(head.get_cluster_status(timeout_s=_HEAD_TIMEOUT_S))


def older_autoscaler_status() -> bytes | None:
    """Return the JSON that the first version of Ray's autoscaler writes. This blocks."""
    with _head() as head:
        status: bytes | None = head.internal_kv_get(DEBUG_AUTOSCALING_STATUS.encode(), None, timeout=_HEAD_TIMEOUT_S)
    return status


def dead_actors() -> list[dict[str, Any]]:
    """Return the head's record of each actor that has ended. This blocks."""
    return list(ray._private.state.actors(actor_state_name="DEAD").values())


def is_process_alive(worker_id: str) -> bool:
    """Return whether the head takes that driver or worker for alive. This blocks."""
    accessor = ray._private.state.state._connect_and_get_accessor()
    record = accessor.get_worker_info(ray.WorkerID(bytes.fromhex(worker_id)))
    return bool(record) and WorkerTableData.FromString(record).is_alive


def submit_config(schema: ServeDeploySchema) -> None:
    """Start Serve if it is not running, and hand it the config, as `serve run` does with a file."""
    client = serve_start(
        http_options=schema.http_options.model_dump(),
        proxy_location=schema.proxy_location,
        grpc_options=gRPCOptions(**schema.grpc_options.model_dump()),
        global_tracing_config=schema.tracing_config,
        controller_options=schema.controller_options,
    )
    client.deploy_apps(schema, _blocking=False)


def code_version(app: ServeApplicationSchema) -> str:
    """Return the hash whose change makes Serve build the application again and replace all of its replicas."""
    return get_app_code_version(app)


def handle_ahead_of(deployment: str, app: str) -> Any:
    """Return a handle of a deployment that need not exist yet. Calls wait for it. This may block."""
    # The first handle that a process uses tells the head so, with no deadline. That must not be on the event loop.
    ServeUsageTag.DEPLOYMENT_HANDLE_API_USED.record("1")
    return serve.get_deployment_handle(deployment, app, _check_exists=False)


def read_shared(key: str) -> bytes | None:
    """Read from the cluster's own key-value store, which outlives any replica.

    This and the writes below block, and raise a TimeoutError if the head does not answer.
    """
    with _head() as head:
        value: bytes | None = head.internal_kv_get(key.encode(), _NAMESPACE, timeout=_HEAD_TIMEOUT_S)
    return value


def write_shared(key: str, value: bytes | None, timeout_s: float = _HEAD_TIMEOUT_S) -> None:
    with _head() as head:
        if value is None:
            head.internal_kv_del(key.encode(), False, _NAMESPACE, timeout=timeout_s)
        else:
            head.internal_kv_put(key.encode(), value, True, _NAMESPACE, timeout=timeout_s)


def write_shared_once(key: str, value: bytes) -> None:
    """Write the value, unless the key already has one."""
    with _head() as head:
        head.internal_kv_put(key.encode(), value, False, _NAMESPACE, timeout=_HEAD_TIMEOUT_S)


def delete_shared(prefix: str) -> None:
    with _head() as head:
        head.internal_kv_del(prefix.encode(), True, _NAMESPACE, timeout=_HEAD_TIMEOUT_S)


def serve_log_folder() -> Path:
    return Path(get_serve_logs_dir())


def temp_folder() -> str:
    """Return where a new cluster would put its logs."""
    return str(get_default_system_temp_dir())


def worker_log_files() -> list[Path]:
    """Return the files that get the output of this process and its children."""
    worker = ray._private.worker.global_worker
    paths = [worker.get_out_file_path(), worker.get_err_file_path()]
    return [Path(path) for path in paths if path]


def current_request_id() -> str:
    return _get_serve_request_context().request_id


def through_object_store(handle: Any) -> Any:
    """Return the handle with actor calls in place of gRPC, whose messages stop at 4 MiB."""
    return handle.options(_by_reference=True)


def able_to_carry(handle: Any, size: int) -> Any:
    """Return a form of the handle that can carry a call of that many bytes."""
    if size > _MAX_GRPC_BYTES:
        return through_object_store(handle)
    return handle


async def until_replica_has_call(response: Any) -> None:
    """Wait until a replica has accepted the call for which a handle's `remote` returned `response`."""
    await response._fetch_future_result_async()


async def calls_of_broadcast(response: Any) -> list[Awaitable[Any]]:
    """Return each replica's own call. Serve's `results_async` drops all results if one replica is late."""
    return [result.get_async() for result in await response._fetch_replica_results_async()]


def resources_of_this_machine() -> dict[str, float]:
    """Return the resources that Ray would count if it started here."""
    resolved = ResourceAndLabelSpec().resolve(is_head=True, node_ip_address="127.0.0.1")
    return dict(resolved.to_resource_dict())


def free_memory_bytes() -> int:
    """Return the free memory, within a container's limit if there is one."""
    return int(estimate_available_memory())


def replicas_at_capacity(replicas: int, target_capacity: float | None) -> int:
    return get_capacity_adjusted_num_replicas(replicas, target_capacity)


def auth_headers() -> dict[str, str]:
    """Return the headers that Ray's own HTTP servers ask for."""
    return dict(get_auth_headers_if_auth_enabled({}))


def ensure_auth_token() -> None:
    ensure_token_if_auth_enabled()


class ExactRouter(RequestRouter):
    """This router gives a replica to the very call that it was chosen for.

    Serve's own router hangs on two calls of one request, and FIFOMixin may give the replica to some other request.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._by_metadata: WeakValueDictionary[int, PendingRequest] = WeakValueDictionary()

    @property
    def deployment_id(self) -> object:
        return self._deployment_id

    async def reconnect(self, replica: RunningReplica) -> None:
        """Give the replica's next calls a new connection. Any call on the old one ends."""
        channel: Any = replica._channel
        replica._channel = None
        replica._stub = None
        replica._grpc_replica_wrapper = None
        if channel:
            await channel.close()

    def skip_asking_for_load(self, replica: RunningReplica) -> None:
        """Let a call go to the replica with no question beforehand. A replica that is full still refuses it."""
        if self.replica_queue_len_cache.get(replica.replica_id) is None:
            self.on_new_queue_len_info(replica.replica_id, 0)

    def begin_choosing(self, request: PendingRequest) -> None:
        """Note the request that a replica is being chosen for. A subclass's `choose_replicas` must call this."""
        # Without a backoff, Serve spins while all replicas are full.
        request.routing_context.should_backoff = True
        self._by_metadata[id(request.metadata)] = request

    def on_assigned(self, request: PendingRequest, replica: RunningReplica) -> None:
        """Learn of an assignment at once. Serve's `on_request_routed` sees a burst only after all of it is routed."""

    def _fulfill_next_pending_request(self, replica: RunningReplica, request_metadata: Any = None) -> None:
        pending = self._get_pending_request_matching_internal_request_id(request_metadata)
        if pending:
            self.on_assigned(pending, replica)
        super()._fulfill_next_pending_request(replica, request_metadata)

    def _get_pending_request_matching_internal_request_id(self, request_metadata: Any = None) -> PendingRequest | None:
        pending = self._by_metadata.get(id(request_metadata))
        if pending is None or pending.future.done():
            return None
        return pending
