"""`raygate serve` imports vLLM while Ray starts, in a standby that ends once the first replicas are up.

A replica and its engine are both forks of it, so they make one import between them, and share its memory. On a GPU, a
start is mostly the engine's warm-up, so there they start in vLLM's usual way.
"""

import os
import secrets
import subprocess
from collections.abc import Callable

from deployments.cli.config.serve_file import ServeFile
from deployments.cluster.applications import BUILD_GATEWAY, BUILD_MODEL
from deployments.cluster.placement import Nodes, place
from deployments.engine.settings import EnginePlan
from deployments.standby import fork_server
from deployments.standby.environment import environment_for, import_kind
from deployments.standby.first_replicas import KIND_VARIABLE
from deployments.standby.launcher import HEAD_START
from gateway.config.models import ModelSpec
from gateway.vllm_versions import may_patch


def begin_head_start(file: ServeFile, machine: Nodes) -> Callable[[], None]:
    """Call this before Ray starts, so that its processes learn of it. Return the function that ends it."""
    plan = _plan_of_all(file, machine)
    if plan is None:
        return lambda: None

    os.environ[HEAD_START] = secrets.token_hex(16)
    os.environ[KIND_VARIABLE] = import_kind(plan)
    standby = subprocess.Popen(
        fork_server.command(os.environ[HEAD_START]),
        env=environment_for(plan, file.controller_variables),
        stdin=subprocess.PIPE,
        # A replica that finds no standby makes the same imports, and logs what is wrong with them.
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )

    def end() -> None:
        standby.kill()
        standby.wait()

    return end


def _plan_of_all(file: ServeFile, machine: Nodes) -> EnginePlan | None:
    """Return a plan whose imports suit every replica, or None if there is to be no head start."""
    if not file.pools or not may_patch():
        return None
    if not all(_is_plain(file, pool) for pool in file.pools):
        return None

    first, *others = place(file.pools, [None] * len(file.pools), machine)
    if first.device != "cpu" or any(import_kind(plan) != import_kind(first) for plan in others):
        return None
    return first


def _is_plain(file: ServeFile, pool: ModelSpec) -> bool:
    """Say whether a pool has raygate's own replicas in raygate's own environment, and no standby that stays."""
    app = file.apps[file.app_of(pool)]
    options = file.options_of(pool)
    has_environment = app.get("runtime_env") or (options.get("ray_actor_options") or {}).get("runtime_env")
    gives_way = (options.get("autoscaling_config") or {}).get("min_replicas") == 0
    return app["import_path"] in (BUILD_GATEWAY, BUILD_MODEL) and not has_environment and not gives_way
