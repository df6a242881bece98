"""Starts the ingress's adapter actor, and another whenever it dies."""

import asyncio
import tempfile
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deployments.adapter.actor import AdapterModel, StreamAdapter
from deployments.ingress.streams.adapter_link import AdapterLink
from deployments.link.channel import Channel
from deployments.util.log import logger
from deployments.util.tasks import spawn
from gateway.errors import unavailable

_START_TIMEOUT_S = 300
_REQUEST_WAIT_S = 60
_RETRY_DELAY_S = 1


class AdapterSupervisor:
    def __init__(self, models: dict[str, AdapterModel]) -> None:
        self._models = models
        self._is_up = asyncio.Event()
        self.actor: Any = None

    @property
    def is_up(self) -> bool:
        return self._is_up.is_set()

    async def start(self) -> None:
        await self._launch()
        self._keeping = spawn(self._keep())

    def stop(self) -> None:
        self._keeping.cancel()

    async def link(self) -> AdapterLink:
        if not self.is_up:
            try:
                await asyncio.wait_for(self._is_up.wait(), _REQUEST_WAIT_S)
            except TimeoutError:
                raise unavailable("The stream adapter is starting again.", "adapter_lost") from None
        return self._link

    async def _keep(self) -> None:
        while True:
            await self._link.run()
            self._is_up.clear()
            logger.error("The stream adapter was lost. Starting another.")
            while not self.is_up:
                try:
                    await self._launch()
                except Exception:
                    logger.exception("The stream adapter did not start.")
                    await asyncio.sleep(_RETRY_DELAY_S)

    async def _launch(self) -> None:
        if self.actor is not None:
            ray.kill(self.actor)
        this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor_class: Any = ray.remote(StreamAdapter)
        self.actor = actor_class.options(num_cpus=0, scheduling_strategy=this_node).remote(self._models)
        connected: asyncio.Future[Channel] = asyncio.get_running_loop().create_future()
        # The folder is private, and gone once the adapter has connected.
        with tempfile.TemporaryDirectory(prefix="raygate-") as folder:
            path = f"{folder}/adapter"
            server = await asyncio.start_unix_server(lambda *ends: connected.set_result(Channel(*ends)), path)
            try:
                async with asyncio.timeout(_START_TIMEOUT_S):
                    address = await self.actor.start.remote(path, ray.util.get_node_ip_address())
                    self._link = AdapterLink(await connected, address)
            finally:
                server.close()
        self._is_up.set()
