"""This module shows a running vLLM engine in the gateway's terms. Import it only once the environment is set."""

import itertools
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, NamedTuple

from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind, SamplingParams

from deployments.engine.engine_thought import ThoughtMarkers
from deployments.engine.sequence import Deliver, SequenceRequest
from deployments.engine.vllm_fast_path import TokenFastPath
from deployments.engine.vllm_holding import Holds, rereads_replies
from deployments.engine.vllm_images import ImageExpander
from deployments.engine.vllm_metrics import EngineMetrics
from deployments.engine.vllm_outputs import NO_TOKEN_LEFT, chunk_of, queued_s_of, refusal_of
from deployments.engine.vllm_pooling import Pooler
from deployments.engine.vllm_scheduler import (
    HAS_MARKERS,
    LARK,
    MADE_TOKENS,
    OVER_BUDGET,
    TOKEN_BUDGET,
    has_our_scheduler,
)
from deployments.engine.vllm_speech import listen
from deployments.engine.vllm_step_checks import StepChecks, refusal_of_setting, sampling_defaults_of
from deployments.engine.vllm_transfers import Transfers
from deployments.link.messages import Job
from deployments.util.threads import compute
from gateway.conversation import Constraint
from gateway.errors import ConfigError, GatewayError, invalid, overloaded, unavailable
from gateway.events import EngineChunk
from gateway.formats.backends import feature_beyond_xgrammar
from gateway.formats.tags import schema_as_tag
from gateway.formats.vllm_grammars import structured_outputs
from gateway.preprocess.limits import ModelFacts
from gateway.vllm_versions import installed_version, may_patch, untested_warning

# This takes the place of a grammar for llguidance. It only makes vLLM ask the scheduler for a grammar.
_STAND_IN = Constraint("regex", "a")
_VLLM_TASKS = {"generate": "generate", "embed": "embed", "rerank": "classify", "transcribe": "transcription"}


class EngineLoad(NamedTuple):
    sequences: int
    queued: int  # how many of the sequences wait in the engine's queue
    cache_share: float  # the share of the KV cache that the running ones hold


class Engine:
    """A replica reaches vLLM only through this. It generates by itself, and has a part for each other kind of work."""

    def __init__(self, llm: Any, task: str = "generate") -> None:
        self._llm = llm
        self._task = task
        self._fast_path: TokenFastPath | None = None
        if may_patch():
            self._fast_path = TokenFastPath(llm.output_processor)
        grammars = llm.vllm_config.structured_outputs_config
        self._bounds_whitespace = grammars.backend == "xgrammar" and not grammars.disable_any_whitespace
        self._lora_ids = itertools.count(1)
        self.facts = _facts_of(llm, task)
        self.pooler = Pooler(llm, _VLLM_TASKS[task])
        self.listen = partial(listen, llm)
        self.images = ImageExpander(llm)
        self.transfers = Transfers(llm)
        self.step_checks = StepChecks(llm, self.facts)

        # These keep a reply in the engine. Most models need neither, since their cache gives it back.
        self.holds: Holds | None = None
        self.thought_markers: ThoughtMarkers | None = None
        if task == "generate" and has_our_scheduler(llm) and rereads_replies(llm.vllm_config):
            self.holds = Holds(llm)
            self.thought_markers = _thought_markers_of(llm.vllm_config.reasoning_config)

    async def check_task(self) -> None:
        supported = await self._llm.get_supported_tasks()
        if _VLLM_TASKS[self._task] in supported:
            return

        problem = f"this model cannot `{self._task}`"
        others = [f"`{task}`" for task, vllm_task in _VLLM_TASKS.items() if vllm_task in supported]
        if others:
            problem += f". It can {' or '.join(others)}"
        raise ConfigError(f"task: {problem}")

    @property
    def is_dead(self) -> bool:
        return bool(self._llm.errored)

    @property
    def load(self) -> EngineLoad:
        last_steps = EngineMetrics.latest.values()
        return EngineLoad(
            sequences=self._llm.get_num_unfinished_requests(),
            queued=sum(step.num_waiting_reqs for step in last_steps),
            cache_share=max((step.kv_cache_usage for step in last_steps), default=0),
        )

    async def ping(self) -> None:
        """Return once every rank has answered. This never raises, since a dead engine shows in `is_dead`."""
        with suppress(Exception):
            if may_patch():
                await self._llm.engine_core.get_supported_tasks_async()
            else:
                await self._llm.is_paused()  # the public call that goes to the engine and changes nothing

    def shutdown(self) -> None:
        self._llm.shutdown()

    async def load_lora(self, source: str, folder: str) -> Any:
        """Load a LoRA ahead of any request for it, since one that fails to load inside a step kills the engine."""
        lora = LoRARequest(source, next(self._lora_ids), folder)
        await self._llm.add_lora(lora)
        return lora

    async def generate(self, request: SequenceRequest, deliver: Deliver, on_first: Deliver = lambda _: None) -> None:
        """Run one sequence. `on_first` sees its first chunk before that is delivered. Cancelling the call aborts it."""
        id = request.id
        prompt = request.prompt
        constraint = self._constraint_of(request)
        if request.transfer:
            self.transfers.hold_until_sent(id, request.transfer)

        try:
            params = _sampling_params(request, constraint)
            async with aclosing(self._submit(id, request, prompt, params)) as outputs:
                is_first = True
                async for output in outputs:
                    if constraint and output.outputs[0].finish_reason == "error":
                        self._check_stop_tokens(params, output.outputs[0])

                    is_small = not output.prompt_logprobs
                    chunk = await compute(is_small, partial(chunk_of, output, request.choice, prompt, params))
                    if request.transfer:
                        chunk.cached_tokens = request.transfer.use.cached
                        chunk.cache_writes = request.transfer.use.added

                    if is_first:
                        is_first = False
                        chunk.queued_s = queued_s_of(output)
                        on_first(chunk)
                        if params.num_logprobs is None:
                            self._take_fast_path(id, request.choice, deliver)
                    deliver(chunk)
        except VLLMClientError as error:
            raise refusal_of_setting(error, request.settings) or refusal_of(error, request.job.constraint) from None
        except GracefulHTTPError as error:
            raise overloaded(error.message) from None
        finally:
            if self._fast_path:
                self._fast_path.receivers.pop(id, None)
            self.transfers.release_if_unsent(id)

    def can_resume(self, job: Job, settings: dict[str, Any]) -> bool:
        """Say whether a job's reply can go on from its tokens so far, as it must after a failover or a pause."""
        has_penalty = settings.get("presence_penalty") or settings.get("frequency_penalty")
        return has_our_scheduler(self._llm) or not (job.constraint or has_penalty)

    def _constraint_of(self, request: SequenceRequest) -> Constraint | None:
        """Return the constraint to give to vLLM."""
        job = request.job
        if not has_our_scheduler(self._llm):
            self._check_without_our_scheduler(request)
        elif job.constraint and job.lark:
            return _STAND_IN
        if job.constraint and self._bounds_whitespace:
            return schema_as_tag(job.constraint)
        return job.constraint

    def _check_without_our_scheduler(self, request: SequenceRequest) -> None:
        """Refuse what vLLM's own scheduler would get wrong."""
        job = request.job
        reason = "this model does not run on raygate's scheduler"
        if not may_patch():
            reason = f"raygate was not tested on vLLM {installed_version()}"

        can_resume = self.can_resume(job, request.settings)
        if request.made and not can_resume:
            message = f"The model's replica was lost, and a grammar or a penalty cannot be resumed, since {reason}."
            raise unavailable(message, "not_resumed")
        if job.thinking_budget and not can_resume:
            message = f"A thinking budget cannot be used with a grammar, a forced call or a penalty, since {reason}."
            raise GatewayError(message, 400, "unsupported_parameter")
        if job.constraint and job.lark:
            feature = feature_beyond_xgrammar(job.constraint)
            if feature:
                message = f"The schema has {feature}, which cannot be enforced, since {reason}."
                raise GatewayError(message, 400, "unsupported_parameter")

    def _submit(self, id: str, request: SequenceRequest, prompt: list[int], params: Any) -> AsyncGenerator[Any, None]:
        job = request.job
        engine_input = tokens_input(prompt, cache_salt=job.cache_salt)
        if request.expanded:
            engine_input |= request.expanded
            engine_input["prompt_token_ids"] = prompt
        elif job.constraint:
            # vLLM checks an input that has no type in a thread, so the grammar's check does not block the loop.
            del engine_input["type"]

        parser_options = None
        if job.reasoning_switches:
            parser_options = {"chat_template_kwargs": job.reasoning_switches}

        outputs: AsyncGenerator[Any, None] = self._llm.generate(
            engine_input,
            params,
            id,
            lora_request=request.lora,
            priority=request.priority,
            data_parallel_rank=request.rank,
            reasoning_ended=job.reasoning_switches is None,
            reasoning_parser_kwargs=parser_options,
        )
        return outputs

    def _take_fast_path(self, id: str, choice: int, deliver: Deliver) -> None:
        if self._fast_path:
            self._fast_path.receivers[id] = lambda token_ids: deliver(EngineChunk(token_ids, choice))

    def _check_stop_tokens(self, params: Any, failed: Any) -> None:
        """Blame the request's stop tokens for a failed grammar, if one of them is text that the grammar may need.

        A grammar cannot use a stop token as text. The model's own stop tokens are added tokens, which no grammar needs.
        """
        if not params.stop_token_ids or failed.stop_reason == OVER_BUDGET:
            return
        tokenizer = self._llm.renderer.tokenizer
        added = {*tokenizer.get_added_vocab().values(), *tokenizer.all_special_ids}
        if set(params.stop_token_ids) - added:
            raise invalid("stop_token_ids", NO_TOKEN_LEFT)


def _sampling_params(request: SequenceRequest, constraint: Constraint | None) -> Any:
    grammar = None
    if constraint:
        grammar = structured_outputs(constraint)

    return SamplingParams(
        **request.settings,
        structured_outputs=grammar,
        extra_args=_extra_args(request, constraint),
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        skip_clone=True,
    )


def _extra_args(request: SequenceRequest, constraint: Constraint | None) -> dict[str, Any] | None:
    """Return what our scheduler and the KV connector need to know of the request, or None if it is an ordinary one."""
    if not (request.made or constraint or request.transfer):
        return None

    job = request.job
    extra_args: dict[str, Any] = {MADE_TOKENS: len(request.made), TOKEN_BUDGET: job.grammar_token_s}
    if job.constraint and constraint is _STAND_IN:
        extra_args[LARK] = job.lark
        extra_args[HAS_MARKERS] = job.constraint.kind == "structural_tag"
    if request.transfer:
        extra_args["kv_transfer_params"] = request.transfer.source
    return extra_args


def _thought_markers_of(reasoning: Any) -> ThoughtMarkers | None:
    if not reasoning or not reasoning.enabled:
        return None
    return ThoughtMarkers(reasoning.reasoning_start_token_ids, reasoning.natural_reasoning_end_token_ids)


def _facts_of(llm: Any, task: str) -> ModelFacts:
    model = llm.model_config
    vocab_size = model.get_vocab_size()

    max_images = 0
    if llm.renderer.mm_processor:
        max_images = llm.renderer.mm_processor.info.allowed_mm_limits.get("image", 0)

    max_logprobs = model.max_logprobs
    if max_logprobs < 0:
        max_logprobs = vocab_size

    labels = []
    if task == "rerank":
        labels = [str(label) for _, label in sorted(model.hf_config.id2label.items())]

    cache_block = 0
    if llm.vllm_config.cache_config.enable_prefix_caching:
        cache_block = llm.vllm_config.cache_config.block_size

    encoder_config = model.encoder_config or {}
    return ModelFacts(
        window=model.max_model_len,
        vocab_size=vocab_size,
        slots=llm.scheduler_config.max_num_seqs * llm.vllm_config.parallel_config.data_parallel_size,
        sampling_defaults=sampling_defaults_of(llm),
        max_images=max_images,
        max_logprobs=max_logprobs,
        labels=labels,
        lowercases=bool(encoder_config.get("do_lower_case")),
        vllm_warning=untested_warning(),
        cache_block=cache_block,
    )
