"""This module wraps the names of Ray's that are not public. No other module but `ray_patches` may use one.

tests/cluster/test_ray_internals.py states what is assumed of each. Run it first when Ray's version changes.
"""

import os
from collections.abc import Awaitable
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import ray._private.state
import ray._private.thirdparty.pynvml
import ray._private.worker
from ray import serve
from ray._common.utils import get_default_system_temp_dir
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray._private.resource_and_label_spec import ResourceAndLabelSpec
from ray._private.services import canonicalize_bootstrap_address
from ray._private.utils import estimate_available_memory
from ray.core.generated.gcs_pb2 import WorkerTableData  # type: ignore[attr-defined]
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put
from ray.serve._private import constants
from ray.serve._private.api import serve_start
from ray.serve._private.deploy_utils import get_app_code_version
from ray.serve._private.logging_utils import get_serve_logs_dir
from ray.serve._private.usage import ServeUsageTag
from ray.serve._private.utils import get_capacity_adjusted_num_replicas
from ray.serve.config import gRPCOptions
from ray.serve.context import _get_global_client, _get_serve_request_context
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica
from ray.serve.schema import ServeApplicationSchema, ServeDeploySchema

# This has no type, since the module makes its error classes on import.
pynvml: Any = ray._private.thirdparty.pynvml
_NAMESPACE = "raygate"
_MAX_GRPC_BYTES = 3 << 20  # Serve's gRPC calls take 4 MiB. Larger ones go as actor calls, through the object store.


def is_on_fast_path() -> bool:
    return bool(constants.RAY_SERVE_ENABLE_HA_PROXY and constants.RAY_SERVE_THROUGHPUT_OPTIMIZED)


def serve_details(timeout_s: float | None = None) -> dict[str, Any] | None:
    """Return what `GET /api/serve/applications/` gives, or None if Serve is not running.

    This blocks. It raises a TimeoutError if the controller takes too long, and a RayError if that has died.
    """
    client = _get_global_client(raise_if_no_controller_running=False)
    if not client:
        return None
    details: dict[str, Any] = ray.get(client._controller.get_serve_instance_details.remote(), timeout=timeout_s)
    return details


def head_address(address: str) -> str | None:
    """Return the `host:port` that `ray.init` would connect to, or None for a new cluster or a Ray Client's URL."""
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if "://" in address:
        return None
    return canonicalize_bootstrap_address(address)


def node_records() -> list[Any]:
    """Return the head's `GcsNodeInfo` of each node. Unlike `ray.nodes()`, it says when one died. This blocks."""
    worker: Any = ray._private.worker.global_worker
    return list(worker.gcs_client.get_all_node_info().values())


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
    """Read from the cluster's own key-value store, which outlives any replica. This blocks."""
    value: bytes | None = _internal_kv_get(key, namespace=_NAMESPACE)
    return value


def write_shared(key: str, value: bytes | None) -> None:
    if value is None:
        _internal_kv_del(key, namespace=_NAMESPACE)
    else:
        _internal_kv_put(key, value, namespace=_NAMESPACE)


def write_shared_once(key: str, value: bytes) -> None:
    """Write the value, unless the key already has one."""
    _internal_kv_put(key, value, overwrite=False, namespace=_NAMESPACE)


def delete_shared(prefix: str) -> None:
    _internal_kv_del(prefix, del_by_prefix=True, namespace=_NAMESPACE)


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
