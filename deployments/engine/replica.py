"""This module is the Serve deployment of one model: how a replica starts, takes calls and stops."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import msgpack
from ray import serve

from deployments.cluster.destination import Destination, SameReplica
from deployments.cluster.draining import LEAVES_AT_ONCE, until_drained, until_told_to_give_way
from deployments.cluster.notes import ReplicaNotes
from deployments.cluster.pins import pinned, weights_in_folder
from deployments.engine.card_lock import card_lock
from deployments.engine.engine_thought import HARMONY_REASONING
from deployments.engine.environment import own_cards, prepare_process
from deployments.engine.evacuation import Call, Evacuation
from deployments.engine.fitting import start_with_slots_that_fit
from deployments.engine.generation import Generation
from deployments.engine.lora_files import lora_folder
from deployments.engine.processes import EngineProcesses
from deployments.engine.runner import Runner
from deployments.engine.settings import LOADED_LORAS, EnginePlan
from deployments.engine.startup import LogTail, reporting_progress, root_cause
from deployments.engine.uplink import Uplinks
from deployments.engine.use import CARDS, USE, UseCounter
from deployments.engine.vllm_spare_process import SpareProcess
from deployments.engine.watchdog import Watchdog
from deployments.link.messages import BATCH_PRIORITY, Fault, Job, PrefillJob
from deployments.util.gc_tuning import paused_garbage_collector, tune_garbage_collector
from deployments.util.log import keep_log_open, logger
from deployments.util.tasks import dead_tasks, spawn, supervise
from deployments.util.threads import favour_event_loop
from gateway.config.models import ModelSpec
from gateway.config.tasks import with_task
from gateway.conversation import Json, Prompt
from gateway.errors import ConfigError, GatewayError, model_changed
from gateway.formats.families import format_of
from gateway.pooling.inputs import PoolingInput
from gateway.preprocess.limits import ModelFacts
from gateway.routing.affinity import LoadReporter
from gateway.routing.prefix_hashes import PrefixHashes
from gateway.speech.whisper import Heard, Listening
from gateway.tokenizer import converted_for_engine, fingerprint, tokenizer_of
from gateway.vllm_versions import may_patch, refusing_changed_vllm

if TYPE_CHECKING:
    from deployments.engine.vllm_engine import Engine

Result = TypeVar("Result")


class EngineReplica:
    """A replica runs one vLLM engine. The ingress, decoders and Serve call its methods that have no underscore.

    vLLM is imported inside the methods, since it reads the environment on import and the ingress imports this module.
    """

    # Starting

    async def __init__(self, plan: EnginePlan, prefillers: Any = None) -> None:  # type: ignore[misc]
        keep_log_open()
        notes = ReplicaNotes.of_this_replica()
        log = LogTail()
        try:
            with reporting_progress(plan.model, notes.progress) as on_imported, paused_garbage_collector():
                self._plan = _settled(plan, notes.app)
                with refusing_changed_vllm("engine"):
                    self._engine = await self._start_engine(on_imported)
        except Exception as error:
            logger.exception("Model '%s' did not start.", plan.model.name)
            cause = root_cause(error, log)
            notes.failure(f"A replica did not start: {cause}")
            # vLLM's own exceptions would make the controller import vLLM to unpickle them.
            raise ConfigError(f"model '{plan.model.name}': {cause}") from None

        model = self._plan.model
        self._checkpoint = model.checkpoint
        self._reporter = LoadReporter()
        self._use = UseCounter()
        self._watchdog = Watchdog(model, self._engine, notes)
        self._runner = Runner(model, self._engine, self._uplinks, self._watchdog, prefillers)
        self._evacuation = Evacuation()
        supervise(self._leave_when_drained(), "the watch for a drain")
        supervise(self._leave_when_in_the_way(), "the watch for another model's turn")
        tune_garbage_collector()
        favour_event_loop()
        self._watchdog.start()

    async def _start_engine(self, on_imported: Callable[[], None]) -> "Engine":
        model = self._plan.model
        prepare_process(self._plan)
        spare = self._spare_process()
        from deployments.engine.vllm_engine import Engine

        on_imported()
        self._uplinks = Uplinks(model.name, fingerprint(tokenizer_of(model)))
        with ExitStack() as starting:
            if spare:
                starting.enter_context(spare.offered())
            engine = Engine(self._start_alone(), model.task)

        await engine.check_task()
        if weights_in_folder(model) not in (None, model.weights):
            raise ConfigError("its folder was changed while it was being loaded")
        return engine

    def _spare_process(self) -> SpareProcess | None:
        if SpareProcess.forked:
            return SpareProcess.forked
        if self._plan.device == "cpu" and self._plan.model.workers == 1 and may_patch():
            return SpareProcess.spawn()
        # A GPU engine's start is mostly its warm-up, so it starts in vLLM's usual way.
        return None

    def _start_alone(self) -> Any:
        """Start vLLM while no other engine starts on the same cards."""
        with card_lock(own_cards()):
            try:
                return self._start_llm()
            except Exception:
                # Otherwise the memory of its processes would come free while the next engine measures the card.
                EngineProcesses().kill_and_wait()
                raise

    def _start_llm(self) -> Any:
        from deployments.engine.vllm_arguments import engine_args
        from deployments.engine.vllm_start import start_llm

        model = self._plan.model
        settings = self._plan.settings
        if model.task == "generate":
            # With a reasoning parser, the engine holds a grammar back until the reasoning has ended.
            format = format_of(model, tokenizer_of(model), self._plan.chat_template)
            if format.vllm_reasoning_parser:
                settings["reasoning_parser"] = format.vllm_reasoning_parser
            if format.is_harmony:
                settings.setdefault("reasoning_config", HARMONY_REASONING)

        tokenizer_folder = converted_for_engine(model)
        if tokenizer_folder:
            settings["tokenizer"] = tokenizer_folder

        settings["served_model_name"] = model.name
        device = self._plan.device
        return start_with_slots_that_fit(lambda fitted: start_llm(engine_args(model.source, fitted), device), settings)

    # Calls from the ingress and from decoders. The router reads `to`, `at` and `prefix` to choose the replica.

    async def describe(self, to: Destination) -> tuple[ModelSpec, ModelFacts]:
        return self._plan.model, self._engine.facts

    async def generate(self, encoded_job: bytes, to: Destination, prefix: PrefixHashes, priority: int) -> Fault | None:
        """Run a job. Its tokens travel on the link, and this call stays open until the last is sent."""
        job = msgpack.decode(encoded_job, type=Job)
        job.priority = priority
        generation = Generation(self._runner, job, prefix, self._lora)
        call = Call(priority != BATCH_PRIORITY, generation.seconds_left, generation.may_pause)
        return await self._serve(generation.run, to, prefix, call)

    async def prefill(
        self, encoded: bytes, to: Destination, prefix: PrefixHashes, priority: int
    ) -> Json | Fault | None:
        """Read a prompt for a decoder, and return where the decoder can fetch its cache."""
        job = msgpack.decode(encoded, type=PrefillJob)
        work = partial(self._runner.prefill, job, prefix, priority, self._lora)
        return await self._serve(work, to, prefix, Call(priority != BATCH_PRIORITY))

    async def release(self, id: str, at: SameReplica) -> None:
        """Drop a prompt that was given to `prefill`, since its decoder will not fetch it."""
        # The engine answers only between two steps, which is too long for the caller to wait.
        spawn(self._engine.transfers.release(id), detached=True)

    async def pool(self, shard: bytes, to: Destination, prefix: PrefixHashes, priority: int) -> list[bytes] | Fault:
        """Return a vector of embeddings or scores for each input of the shard."""
        inputs = msgpack.decode(shard, type=list[PoolingInput])
        work = partial(self._runner.pool, inputs, priority)
        return await self._serve(work, to, prefix, Call(priority != BATCH_PRIORITY))

    async def listen(self, encoded: bytes, to: Destination, prefix: PrefixHashes, priority: int) -> Heard | Fault:
        """Return the tokens for one clip of a recording."""
        job = msgpack.decode(encoded, type=Listening)
        return await self._serve(partial(self._engine.listen, job, priority), to, prefix, Call(is_live=True))

    async def expand(self, encoded: bytes, to: Destination, prefix: PrefixHashes, priority: int) -> list[int] | Fault:
        """Return a prompt's ids together with those of its images."""
        prompt = msgpack.decode(encoded, type=Prompt)
        work = partial(self._runner.expand, prompt.token_ids, prompt.images)
        expanded = await self._serve(work, to, prefix, Call(priority != BATCH_PRIORITY))
        if isinstance(expanded, Fault):
            return expanded
        token_ids: list[int] = expanded["prompt_token_ids"]
        return token_ids

    async def _serve(
        self,
        work: Callable[[], Awaitable[Result]],
        to: Destination,
        prefix: PrefixHashes,
        call: Call,
    ) -> Result | Fault:
        """Do the work of one call, and count it for the router. Return a failure, since Serve logs what is raised."""
        if to.checkpoint != self._checkpoint:
            return Fault.of(model_changed())

        self._reporter.note(prefix, time.monotonic())
        self._reporter.running += 1
        try:
            async with self._evacuation.movable(call):
                with self._use.call(call.is_live):
                    return await work()
        except Exception as error:
            return Fault.of(self._runner.as_gateway_error(error))
        finally:
            self._reporter.running -= 1

    @serve.multiplexed(max_num_models_per_replica=LOADED_LORAS)  # type: ignore[untyped-decorator]
    async def _lora(self, lora: str) -> Any:
        """Load the LoRA that a job names. Serve's own model id is not used, since a client's header can set it."""
        try:
            folder = await asyncio.to_thread(lora_folder, lora, self._plan.model)
            loaded = await self._engine.load_lora(lora, folder)
            is_local = lora.startswith(f"{folder}@")
            if is_local:
                # This raises if the folder was overwritten while the engine read it.
                await asyncio.to_thread(lora_folder, lora, self._plan.model)
            return loaded
        except GatewayError:
            raise
        except Exception:
            logger.exception("The LoRA at %s did not load.", lora)
            raise GatewayError("The LoRA did not load. The gateway's log has the cause.", 500, "lora_failed") from None

    # Calls from Serve

    async def record_replica_metadata(self) -> dict[str, Any]:
        return {**LEAVES_AT_ONCE, CARDS: own_cards()}

    async def record_routing_stats(self) -> dict[str, Any]:
        return self._reporter.report(time.monotonic()) | {"checkpoint": self._checkpoint, USE: self._use.report()}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self._runner.report_load()._asdict()

    async def check_health(self) -> None:
        """Raise if Serve should replace this replica."""
        dead = dead_tasks()
        if dead:
            raise RuntimeError(f"This replica cannot serve, since {dead[0]} has died.")

    async def _leave_when_drained(self) -> None:
        self._evacuation.begin(await until_drained())

    async def _leave_when_in_the_way(self) -> None:
        self._evacuation.give_way(await until_told_to_give_way())

    async def __del__(self) -> None:
        has_started = hasattr(self, "_watchdog")
        if has_started:
            self._watchdog.stop()
            self._engine.shutdown()


def _settled(plan: EnginePlan, app: str) -> EnginePlan:
    """Return the plan with its model pinned to a commit, and with the model's task worked out."""
    model = with_task(pinned(plan.model, app))
    if model.prefill and model.task != "generate":
        raise ConfigError(f"`prefill` cannot be used with `task: {model.task}`")
    return replace(plan, model=model)
