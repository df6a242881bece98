"""What `deployments/cluster/ray_internals.py` assumes of Ray. A failure here names what a new Ray has changed.

The helpers that need a running Serve are also used by every end-to-end test.
"""

import ast
import asyncio
import importlib
import inspect
import os
import subprocess
import sys
from functools import reduce
from importlib.metadata import version
from types import SimpleNamespace

import httpx
import psutil
import pytest

from tests.support.server import ROOT, free_port

REVIEWED = "2.61"
FENCE = ROOT / "deployments/cluster/ray_internals.py"
FENCED = sorted(
    [FENCE, *(FENCE.with_name(f"{part}_patches.py") for part in ("controller", "placement", "proxy", "ray", "swap"))]
)
# Each name, with the parameters that we pass to it.
NAMES = {
    "ray.serve._private.api:serve_start": ["http_options", "proxy_location", "grpc_options", "controller_options"],
    "ray.serve._private.client:ServeControllerClient.deploy_apps": ["config", "_blocking"],
    "ray._common.utils:get_default_system_temp_dir": [],
    "ray._private.thirdparty.pynvml:nvmlInit": [],
    "ray._private.worker:global_worker.get_out_file_path": [],
    "ray._private.worker:global_worker.get_err_file_path": [],
    "ray._private.authentication.authentication_token_setup:ensure_token_if_auth_enabled": [],
    "ray._private.resource_and_label_spec:ResourceAndLabelSpec.resolve": ["is_head", "node_ip_address"],
    "ray._private.utils:estimate_available_memory": [],
    "ray.serve._private.logging_utils:get_serve_logs_dir": [],
    "ray.serve._private.utils:get_capacity_adjusted_num_replicas": ["num_replicas", "target_capacity"],
    "ray.serve._private.controller:ServeController.get_serve_instance_details": [],
    "ray.serve._private.controller:HAProxyManager.__ray_actor_class__": ["http_options"],
    "ray.serve._private.usage:ServeUsageTag.DEPLOYMENT_HANDLE_API_USED.record": [],
    "ray.serve._private.replica_result:ReplicaResult.get_async": [],
    "ray.serve.handle:DeploymentBroadcastResponse._fetch_replica_results_async": [],
    "ray._private.services:canonicalize_bootstrap_address": [],
    "ray._private.state:actors": ["actor_state_name"],
    "ray._private.state:state._connect_and_get_accessor": [],
    "ray.serve._private.deploy_utils:get_app_code_version": ["app_config"],
    "ray.serve:get_deployment_handle": ["_check_exists"],
    "ray._private.node:Node.start_api_server": ["include_dashboard", "raise_on_failure"],
    "ray._private.node:Node.start_monitor": [],
    "ray._private.node:Node.start_log_monitor": [],
    "ray._private.metrics_agent:PrometheusServiceDiscoveryWriter": ["gcs_address", "temp_dir", "session_dir"],
    "ray.serve._private.replica:start_asgi_http_server": [],
    "ray.serve._private.proxy_state:ProxyStateManager._get_target_nodes": ["proxy_nodes"],
    "ray._private.services:ConsolePopen": ["process_group"],
    "ray.serve._private.replica:Replica.perform_graceful_shutdown": [],
    "ray.serve._private.cluster_node_info_cache:ClusterNodeInfoCache.get_alive_node_ids": [],
    "ray.serve._private.deployment_state:ActorReplicaWrapper._resolve_active_probe": [],
    "ray.serve._private.deployment_state:DeploymentState.migrate_replicas_on_draining_nodes": ["compacting_node_id"],
    "ray.serve._private.deployment_state:DeploymentState._check_startup_replicas": ["original_state", "stop_on_slow"],
    "ray.serve._private.deployment_state:DeploymentState.stop_replicas": ["replicas_to_stop"],
    "ray.serve._private.deployment_state:DeploymentState._stop_replica": ["replica", "graceful_stop"],
    "ray.serve._private.deployment_state:DeploymentState._terminally_failed": [],
    "ray.serve._private.deployment_state:DeploymentStateManager._reserve_gang_placement_groups": [],
    "ray.serve._private.deployment_state:DeploymentStateManager.autoscale": ["deployment_id", "target_num_replicas"],
    "ray.serve._private.autoscaling_state:DeploymentAutoscalingState.apply_bounds": ["num_replicas"],
    "ray.serve._private.version:DeploymentVersion.requires_actor_restart": ["new_version"],
    "ray._common.utils:resources_from_ray_options": ["options_dict"],
    "ray.serve._private.proxy_state:ActorProxyWrapper.is_healthy": ["timeout_s"],
    "ray.serve._private.haproxy:HAProxyApi.has_alive_old_procs": [],
    "ray.experimental.internal_kv:_internal_kv_put": ["overwrite", "namespace"],
    "ray.experimental.internal_kv:_internal_kv_del": ["del_by_prefix", "namespace"],
    "ray._private.services:start_ray_process": ["command", "process_type", "env_updates"],
    "ray.serve.context:_cached_client_from_current_session": [],
    "ray.serve._private.controller:ServeController.get_root_url": [],
    "ray.serve.context:_get_global_client": ["raise_if_no_controller_running"],
    "ray.serve.context:_get_serve_request_context": [],
    "ray.serve.handle:DeploymentHandle.options": ["_by_reference"],
    "ray.serve.handle:DeploymentResponse._fetch_future_result_async": [],
    "ray.serve.handle:DeploymentResponseGenerator._fetch_future_result_async": [],
    "ray.serve.request_router:RequestRouter._fulfill_next_pending_request": ["replica", "request_metadata"],
    "ray.serve.request_router:RequestRouter._get_pending_request_matching_internal_request_id": ["request_metadata"],
}


@pytest.fixture
def internals():
    return importlib.import_module("deployments.cluster.ray_internals")


def test_this_ray_has_been_reviewed():
    assert version("ray").startswith(f"{REVIEWED}."), f"Check {FENCE.name} against this Ray, then change REVIEWED."


@pytest.mark.parametrize(("name", "parameters"), NAMES.items())
def test_the_name_exists_and_takes_our_arguments(name, parameters):
    module, path = name.split(":")
    function = reduce(getattr, path.split("."), importlib.import_module(module))
    assert set(parameters) <= inspect.signature(function).parameters.keys()


def test_serve_asks_a_deployment_for_its_asgi_app():
    from ray import serve
    from ray.serve._private.common import DeploymentID
    from ray.serve._private.config import DeploymentConfig
    from ray.serve._private.replica import UserCallableWrapper
    from starlette.applications import Starlette

    app = Starlette()

    class Deployment:
        def __serve_build_asgi_app__(self):
            return app

    class Served(serve.ingress()(Deployment)):
        def __del__(self):
            pass  # Serve's own is a coroutine, which only a replica awaits.

    async def start():
        wrapper = UserCallableWrapper(
            Served,
            (),
            {},
            deployment_id=DeploymentID("deployment", "app"),
            run_sync_methods_in_threadpool=False,
            run_user_code_in_separate_thread=False,
            local_testing_mode=True,
            deployment_config=DeploymentConfig(),
            actor_id="actor",
        )
        return await wrapper.initialize_callable()

    assert asyncio.run(start()) is app


def test_a_request_to_serves_http_server_can_write_straight_to_its_socket(monkeypatch):
    from ray.serve._private import replica
    from ray.serve.config import HTTPOptions

    from deployments.cluster.ray_patches import on_http_server
    from deployments.ingress.http.connection import QUICK_WRITE, HttpServer

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"usual, ", "more_body": True})
        assert scope[QUICK_WRITE](b"quick, ")
        await send({"type": "http.response.body", "body": b"usual"})

    async def ask(port):
        options = HTTPOptions(host="127.0.0.1", port=port)
        serving, server = await replica.start_asgi_http_server(app, options, event_loop=asyncio.get_running_loop())
        while not server.started:  # noqa: ASYNC110 - uvicorn offers only the flag
            await asyncio.sleep(0.01)
        async with httpx.AsyncClient(trust_env=False) as client:
            response = await client.get(f"http://127.0.0.1:{port}")
        server.should_exit = True
        await serving
        return response.text

    # This makes pytest undo the patch afterwards.
    monkeypatch.setattr(replica, "start_asgi_http_server", replica.start_asgi_http_server)
    on_http_server(HttpServer(asyncio.Event()).adapt)
    assert asyncio.run(ask(free_port())) == "usual, quick, usual"


@pytest.mark.parametrize(
    ("routes", "proxy_states", "is_needed", "gives_up_port"),
    [
        ({}, [], False, False),
        ({"raygate": 1}, [], False, False),
        ({"raygate": 2}, [], True, False),
        ({"raygate": 1, "other": 1}, [], True, False),
        ({"raygate": 1}, ["STARTING"], True, False),
        ({"raygate": 1}, ["HEALTHY"], True, True),
    ],
)
def test_only_a_lone_ingress_goes_without_a_proxy(monkeypatch, routes, proxy_states, is_needed, gives_up_port):
    """tests/end_to_end/launch/test_port.py shows that a real controller asks this, and obeys."""
    from deployments.cluster import controller_hook, shared_port

    given_up = []
    monkeypatch.setenv(shared_port.SOCKET_VARIABLE, "unused")
    monkeypatch.setenv(shared_port.APP_VARIABLE, "raygate")
    monkeypatch.setattr(shared_port, "give_up", lambda: given_up.append(True))
    step = SimpleNamespace(routes=routes, proxy_states=proxy_states)

    assert controller_hook.ProxyGate().needs_proxies(step) == is_needed
    assert bool(given_up) == gives_up_port


@pytest.mark.parametrize(("value", "expected"), [("1", "True"), ("0", "False")])
def test_the_fast_path_follows_its_variables(value, expected):
    variables = {"RAY_SERVE_ENABLE_HA_PROXY": value, "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1"}
    code = "from deployments.cluster.ray_internals import is_on_fast_path; print(is_on_fast_path())"
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables, text=True).strip() == expected
    )


def test_a_notice_of_rays_stays_out_of_a_commands_output(monkeypatch, capsys):
    from ray._private import worker

    from deployments.cluster.ray_patches import print_notices_as_errors

    messages = iter([(None, {"job_id": None, "error_message": "A node has died."})])
    subscriber = SimpleNamespace(subscribe=lambda: None, poll=lambda: next(messages))
    driver = SimpleNamespace(gcs_error_subscriber=subscriber, current_job_id=worker.JobID.nil())
    stop = SimpleNamespace(is_set=iter([False, True]).__next__)

    monkeypatch.setattr(worker, "print_to_stdstream", worker.print_to_stdstream)
    print_notices_as_errors()
    worker.listen_error_messages(driver, stop)
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "A node has died." in printed.err


def test_the_helpers_that_need_no_cluster(internals):
    assert [internals.replicas_at_capacity(4, capacity) for capacity in (None, 50, 1, 0)] == [4, 2, 1, 0]
    assert internals.resources_of_this_machine()["CPU"] >= 1
    assert 0 < internals.free_memory_bytes() <= psutil.virtual_memory().total
    assert internals.current_request_id() == ""


def _private_uses(tree):
    overridden = {name.rpartition(".")[2] for name in NAMES if "._" in name.partition(":")[2]} | {"_by_reference"}
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(module=module, names=names):
                paths = [f"{module}.{alias.name}" for alias in names]
            case ast.Import(names=names):
                paths = [alias.name for alias in names]
            case ast.Attribute():
                paths = [ast.unparse(node)]
            case ast.keyword(arg=name) | ast.FunctionDef(name=name):
                paths = [name or ""]
            case _:
                continue
        for path in paths:
            if (path.startswith(("ray.", "serve.")) and "._" in path) or path.rpartition(".")[2] in overridden:
                yield path


def test_no_other_module_uses_a_private_name_of_rays():
    sources = [*ROOT.glob("deployments/**/*.py"), *ROOT.glob("gateway/**/*.py")]
    assert [path for path in sorted(sources) if any(_private_uses(ast.parse(path.read_text())))] == FENCED
