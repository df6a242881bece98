"""The Serve deployment of one model."""

import asyncio
import os
from contextlib import aclosing
from typing import Any

import ray
from msgspec import msgpack

from deployments.engine.settings import EnginePlan
from deployments.engine.startup import root_cause
from deployments.engine.uplink import Uplink, Uplinks
from deployments.garbage import calm_collector
from deployments.link.messages import Entry, Fault, Job
from deployments.log import logger
from deployments.tasks import spawn
from gateway.config import ModelSpec
from gateway.errors import ConfigError, GatewayError, internal, unavailable
from gateway.formats.families import format_of
from gateway.preprocess.limits import ModelFacts, check_fit, settle_sampling
from gateway.tokenizer import fingerprint, tokenizer_of

_WATCH_PERIOD_S = 0.25


class EngineReplica:
    async def __init__(self, plan: EnginePlan) -> None:  # type: ignore[misc]
        self._plan = plan
        model = plan.model
        try:
            _prepare_process(plan)
            from deployments.engine.vllm_engine import Engine

            self._uplinks = Uplinks(model.name, fingerprint(tokenizer_of(model)))
            self._engine = Engine(self._start_llm())
        except Exception as error:
            logger.exception("Model '%s' did not start.", model.name)
            # vLLM's own exceptions would make the controller import vLLM to unpickle them.
            raise ConfigError(f"model '{model.name}': {root_cause(error)}") from None
        calm_collector()
        self._watchdog = spawn(self._exit_when_engine_dies())

    def _start_llm(self) -> Any:
        from deployments.engine.arguments import engine_args
        from deployments.engine.vllm_engine import start_llm

        model, settings = self._plan.model, self._plan.settings
        # With it the engine holds a grammar back until the reasoning has ended.
        if parser := format_of(model, tokenizer_of(model), self._plan.chat_template).reasoning_parser:
            settings |= {"reasoning_parser": parser}
        return start_llm(engine_args(model.source, settings), self._plan.device)

    async def describe(self) -> tuple[ModelSpec, ModelFacts]:
        return self._plan.model, self._engine.facts

    async def generate(self, encoded_job: bytes) -> Fault | None:
        """Stays open while tokens travel on the link. A failure is returned, since Serve logs what is raised."""
        job = msgpack.decode(encoded_job, type=Job)
        try:
            check_fit(job.prompts, job.sampling, self._engine.facts, job.input_param)
            link = await self._uplinks.to(job.adapter)
        except GatewayError as error:
            return Fault.of(error)
        try:
            await self._run_choices(job, link)
        except ExceptionGroup as errors:
            fault = Fault.of(self._blame(errors.exceptions[0]))
            link.send(Entry(job.stream, job.attempt, 0, None, fault))
            return fault
        return (
            None if link.is_open else Fault.of(unavailable("The link to the stream adapter was lost.", "link_failed"))
        )

    async def _run_choices(self, job: Job, link: Uplink) -> None:
        # Each choice is an engine request of its own, so that a stop string can end it alone.
        key = (job.stream, job.attempt)
        try:
            async with asyncio.TaskGroup() as group:
                choices = range(len(job.prompts) * job.n)
                link.sequences[key] = [group.create_task(self._run_choice(job, each, link)) for each in choices]
        finally:
            link.sequences.pop(key, None)

    async def _run_choice(self, job: Job, choice: int, link: Uplink) -> None:
        prompt = job.prompts[choice // job.n]
        settings = settle_sampling(job.sampling, len(prompt), self._engine.facts, choice % job.n)
        chunks = self._engine.generate(job, choice, settings)
        offset = 0
        async with aclosing(chunks):
            async for chunk in chunks:
                link.send(Entry(job.stream, job.attempt, offset, chunk))
                offset += len(chunk.token_ids)

    def _blame(self, error: Exception) -> GatewayError:
        if isinstance(error, GatewayError):
            return error
        if self._engine.is_dead:
            return unavailable("The model's engine died.", "replica_lost")
        logger.error("A generation failed.", exc_info=error)
        return internal()

    async def _exit_when_engine_dies(self) -> None:
        """Health checks would leave this replica in rotation for many seconds. A dead process leaves at once."""
        while not self._engine.is_dead:  # noqa: ASYNC110 - vLLM offers only the flag
            await asyncio.sleep(_WATCH_PERIOD_S)
        logger.error("The engine of model '%s' died, so this replica exits.", self._plan.model.name)
        await asyncio.sleep(_WATCH_PERIOD_S)  # lets the last frames out
        try:
            self._engine.shutdown()
        finally:
            os._exit(1)

    async def __del__(self) -> None:
        if hasattr(self, "_watchdog"):
            self._watchdog.cancel()
            self._engine.shutdown()


def _prepare_process(plan: EnginePlan) -> None:
    context = ray.get_runtime_context()
    if plan.gpus and not context.get_accelerator_ids().get("GPU"):
        raise ConfigError(
            f"its replica has no GPU. `ray_actor_options` replaces the built options whole: add `num_gpus: {plan.gpus}`"
        )
    # Ray sets OMP_NUM_THREADS from the actor's CPU share, which is not the user's choice unless the file says so.
    if plan.device == "cpu" and "OMP_NUM_THREADS" not in context.runtime_env.get("env_vars", {}):
        os.environ.pop("OMP_NUM_THREADS", None)
    for name, value in plan.environment().items():
        os.environ.setdefault(name, value)
