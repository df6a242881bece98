"""A `Standby` actor keeps its node's fork server running, and tells the controller what only that node can see."""

import asyncio

import ray

from deployments.engine.settings import EnginePlan
from deployments.standby import fork_server, launcher
from deployments.standby.environment import environment_for
from gateway.config.models import ModelSpec
from gateway.config.weights import weight_bytes

_FIRST_PAUSE_S = 1
_LONGEST_PAUSE_S = 600


class Standby:
    async def python(self) -> str:
        """Return the command that starts a worker through the standby, as Ray's `py_executable`."""
        return launcher.command()

    async def weight_bytes(self, model: ModelSpec) -> int | None:
        return await asyncio.to_thread(weight_bytes, model.source, model.engine.get("revision"), model.hub_options)

    async def run(self, plan: EnginePlan) -> None:
        """Run the fork server for replicas like those of the plan. This never returns."""
        context = ray.get_runtime_context()
        environment = environment_for(plan, context.runtime_env.get("env_vars", {}))
        command = fork_server.command(context.get_node_id())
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
