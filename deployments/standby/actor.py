"""A `Standby` actor keeps its node's fork server running, and tells the controller what only that node can see."""

import asyncio
import os
import shlex
import sys

import ray

from deployments.engine.environment import set_hub_defaults
from deployments.engine.settings import EnginePlan
from deployments.engine.vllm_spare_process import openmp_preload
from deployments.standby import fork_server, launcher
from gateway.config.models import ModelSpec
from gateway.config.weights import weight_bytes

# A replica sets these for itself, and vLLM reads them only when it starts an engine.
_OF_EACH_REPLICA = ("OMP_NUM_THREADS", "VLLM_V1_OUTPUT_PROC_CHUNK_SIZE", "VLLM_SSM_CONV_STATE_LAYOUT")
_FIRST_PAUSE_S = 1
_LONGEST_PAUSE_S = 600


class Standby:
    async def python(self) -> str:
        """Return the command that starts a worker through the standby, as Ray's `py_executable`."""
        return shlex.join(launcher.command())

    async def weight_bytes(self, model: ModelSpec) -> int | None:
        return await asyncio.to_thread(weight_bytes, model.source, model.engine.get("revision"), model.hub_options)

    async def run(self, plan: EnginePlan) -> None:
        """Run the fork server for replicas like those of the plan. This never returns."""
        environment = _environment_for(plan)
        command = [sys.executable, "-m", fork_server.__name__, ray.get_runtime_context().get_node_id()]
        pause_s = _FIRST_PAUSE_S
        while True:
            # The pipe closes when this actor ends, however it ends.
            server = await asyncio.create_subprocess_exec(*command, stdin=asyncio.subprocess.PIPE, env=environment)
            status = await server.wait()
            if status == fork_server.UNFIT:
                await asyncio.Future()
            if status != 0:
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def _environment_for(plan: EnginePlan) -> dict[str, str]:
    """Return the variables that a replica of the plan has when it imports vLLM."""
    # The token itself is left out, since it is one model's.
    engine = {name: value for name, value in plan.model.engine.items() if name != "hf_token"}
    set_hub_defaults(plan.model.model_copy(update={"engine": engine}))

    defaults = plan.environment()
    if plan.device == "cpu":
        defaults |= openmp_preload()
    environment = defaults | dict(os.environ)

    users_variables = ray.get_runtime_context().runtime_env.get("env_vars", {})
    for name in _OF_EACH_REPLICA:
        if name not in users_variables:
            environment.pop(name, None)
    return environment | {"PYTHONPATH": os.pathsep.join(sys.path)}
