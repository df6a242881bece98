"""This module runs in vLLM's engine process, and adds to the scheduler what vLLM has no setting for.

- Grammars get a second backend, go on in the middle of a resumed reply, and are ended if they are too slow.
- Penalties count a resumed reply's earlier tokens.
- A batch's sequences can be held out of the steps.
- A decoder can ask how much of a prompt it has cached, and a prefiller can drop a prompt that it has read.
"""

import os
import time
import weakref
from contextlib import suppress
from copy import copy
from functools import cache
from typing import Any

from deployments.engine.vllm_holding import add_holding
from deployments.engine.vllm_warnings import QuietSchedulerName
from gateway.vllm_versions import may_patch

SCHEDULER = f"{__name__}.resuming_scheduler"

# These are keys of a request's `extra_args`.
MADE_TOKENS = "raygate_made_tokens"  # how many of the prompt's last ids are the reply's
TOKEN_BUDGET = "raygate_grammar_token_s"  # the CPU time that the grammar may take for a token
LARK = "raygate_lark"  # a grammar for llguidance
HAS_MARKERS = "raygate_has_markers"  # whether that grammar names special tokens

# This is the `stop_reason` of a request whose grammar was too slow.
OVER_BUDGET = "raygate_grammar_over_budget"

# These are the names of the methods that are added to the engine.
CACHE_LOOKUP = "raygate_cache_lookup"
END_LEASE = "raygate_end_lease"

# A grammar starts with the budget of this many tokens, and can save up no more.
_SAVED_TOKENS = 25


def has_our_scheduler(llm: Any) -> bool:
    """Say whether the engine has these additions."""
    return bool(llm.scheduler_config.scheduler_cls == SCHEDULER)


def create_config(args: Any, usage_context: Any) -> Any:
    """Make an engine's config. Our scheduler gives way on an untested release, and to one that the model needs."""
    if args.scheduler_cls != SCHEDULER:
        return args.create_engine_config(usage_context)

    # Some models refuse to start if they find a scheduler named, and others would silently go without their own.
    args.scheduler_cls = None
    config = args.create_engine_config(usage_context)
    if may_patch() and config.scheduler_config.scheduler_cls is None:
        config.scheduler_config.scheduler_cls = QuietSchedulerName(SCHEDULER)
    return config


def has_v2_runner(scheduler_or_worker: Any) -> bool:
    """From 0.34 there is no other model runner, and so no attribute to tell them apart."""
    return bool(getattr(scheduler_or_worker, "use_v2_model_runner", True))


def resuming_scheduler(vllm_config: Any, structured_output_manager: Any, **others: Any) -> Any:
    """Return the scheduler that vLLM would have chosen, with the additions. vLLM calls this as if it were a class."""
    add_guidance(structured_output_manager)
    resume_grammars(structured_output_manager)
    limit_grammars(structured_output_manager)

    usual_config = copy(vllm_config.scheduler_config)
    usual_config.scheduler_cls = None
    usual_class = usual_config.get_scheduler_cls()

    if vllm_config.kv_transfer_config:
        add_cache_lookup()
        add_end_of_lease()
        use_all_cores()

    scheduler = usual_class(vllm_config=vllm_config, structured_output_manager=structured_output_manager, **others)
    if has_v2_runner(scheduler):
        resume_penalties(scheduler)
    add_holding(scheduler)
    return scheduler


def _extra_arg(params: Any, key: str) -> Any:
    if not params.extra_args:
        return None
    return params.extra_args.get(key)


def penalized_tokens(params: Any) -> int:
    """Return how many of a resumed request's last prompt ids its penalties must count as output."""
    if params is None or not (params.presence_penalty or params.frequency_penalty):
        return 0
    return int(_extra_arg(params, MADE_TOKENS) or 0)


def resume_penalties(scheduler: Any) -> None:
    """Tell the V2 runner of a resumed request as of a preempted one, whose prompt ends before its known tokens do."""
    schedule = scheduler.schedule

    def schedule_with_earlier_output(*arguments: Any, **named: Any) -> Any:
        step = schedule(*arguments, **named)
        for request in step.scheduled_new_reqs:
            count = penalized_tokens(request.sampling_params)
            if count:
                _count_as_output(request, count)
        return step

    scheduler.schedule = schedule_with_earlier_output


def _count_as_output(request: Any, count: int) -> None:
    request.prompt_token_ids = request.prompt_token_ids[:-count]

    # The runner counts both limits from the prompt's end.
    params = copy(request.sampling_params)
    params.max_tokens += count
    if params.min_tokens:
        params.min_tokens += count
    request.sampling_params = params


def add_cache_lookup() -> None:
    """Add a method to the engine, which a decoder calls by its name."""
    from vllm.lora.request import LoRARequest
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.request import Request

    def look_up(core: Any, prompt: list[int], salt: str | None, lora_fields: list[Any] | None) -> tuple[int, int]:
        """Return how many of the prompt's tokens are cached, and how many more will be once it has been read."""
        lora = None
        if lora_fields:
            lora = LoRARequest(*lora_fields)
        request = Request(
            "",
            prompt,
            SamplingParams(),
            None,
            cache_salt=salt,
            lora_request=lora,
            block_hasher=core.request_block_hasher,
        )

        cache_manager = core.scheduler.kv_cache_manager
        cached = cache_manager.get_computed_blocks(request)[1]
        if not cache_manager.enable_caching:
            return cached, 0
        in_whole_blocks = len(prompt) - len(prompt) % core.scheduler.block_size
        return cached, in_whole_blocks - cached

    setattr(EngineCore, CACHE_LOOKUP, look_up)


def add_end_of_lease() -> None:
    """Add a method to the engine that frees a finished request's blocks. An abort does not end their lease."""
    from vllm.v1.engine.core import EngineCore

    def end_lease(core: Any, id: str) -> None:
        for full_id, request in core.scheduler.requests.items():
            if full_id.startswith(id) and request.is_finished():
                core.scheduler.connector.connector_scheduler._reqs_need_send[full_id] = time.perf_counter()

    setattr(EngineCore, END_LEASE, end_lease)


def use_all_cores() -> None:
    """Undo the NIXL connector's pinning. On a CPU, it pins every engine of the machine to the same last core."""
    if len(os.sched_getaffinity(0)) == 1:
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), os.sched_getaffinity(os.getppid()))


def add_guidance(manager: Any) -> None:
    """Let a request choose llguidance. vLLM's API has one backend for all of an engine's requests."""
    from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

    from gateway.formats.guidance import GuidanceGrammar, GuidanceVocabulary

    # vLLM asserts this of a grammar that waits for the end of a thought.
    StructuredOutputGrammar.register(GuidanceGrammar)
    create = manager._create_grammar

    @cache
    def vocabulary() -> GuidanceVocabulary:
        return GuidanceVocabulary.of(manager.tokenizer, manager.vllm_config.model_config.get_vocab_size())

    # From 0.35, vLLM also passes the request's backend, here and in the wrappers below.
    def create_with_either(request: Any, *backend: Any) -> Any:
        params = request.sampling_params
        lark = _extra_arg(params, LARK)
        if lark:
            return GuidanceGrammar(lark, vocabulary(), params.all_stop_token_ids, params.extra_args[HAS_MARKERS])
        return create(request, *backend)

    manager._create_grammar = create_with_either


def resume_grammars(manager: Any) -> None:
    """Advance a resumed request's grammar over the reply so far. vLLM would start it at the first new token."""
    create = manager._create_grammar

    def create_and_advance(request: Any, *backend: Any) -> Any:
        grammar = create(request, *backend)
        count = _extra_arg(request.sampling_params, MADE_TOKENS)
        if count:
            _advance(manager, grammar, request, count)
        return grammar

    manager._create_grammar = create_and_advance


def _advance(manager: Any, grammar: Any, request: Any, count: int) -> None:
    """Feed the last `count` ids of the prompt to the grammar."""
    # This works on a copy, since the scheduler starts a request as soon as it has a grammar.
    state = copy(request.structured_output_request)
    state.grammar = grammar
    replayed = copy(request)
    replayed.structured_output_request = state

    if not manager.accept_tokens(replayed, request.prompt_token_ids[-count:]):
        raise ValueError("the reply so far does not match its grammar")
    request.structured_output_request.reasoning_ended = state.reasoning_ended


def limit_grammars(manager: Any) -> None:
    """End a request whose grammar is slow, since every stream waits while it works out which tokens it allows."""
    create = manager._create_grammar
    accept = manager.accept_tokens

    def create_timed(request: Any, *backend: Any) -> Any:
        grammar = create(request, *backend)
        budget_s = _extra_arg(request.sampling_params, TOKEN_BUDGET)
        if budget_s:
            grammar.fill_bitmask = _TimedFill(grammar, budget_s)
        return grammar

    def accept_within_budget(request: Any, token_ids: list[int]) -> bool:
        state = request.structured_output_request
        fill = None
        if state:
            fill = getattr(state.grammar, "fill_bitmask", None)

        if isinstance(fill, _TimedFill) and fill.left_s < 0 and not request.is_finished():
            request.stop_reason = OVER_BUDGET
            return False  # The scheduler then ends the request as an error.
        return bool(accept(request, token_ids))

    manager._create_grammar = create_timed
    manager.accept_tokens = accept_within_budget


class _TimedFill:
    """This takes the place of a grammar's `fill_bitmask`, and keeps count of the CPU time that it has left."""

    def __init__(self, grammar: Any, budget_s: float) -> None:
        # The grammar holds this object, so a strong reference would make a cycle.
        self._grammar = weakref.proxy(grammar)
        self._fill = type(grammar).fill_bitmask
        self._budget_s = budget_s
        self.left_s = _SAVED_TOKENS * budget_s

    def __call__(self, bitmask: Any, index: int) -> None:
        began_at = time.thread_time()
        self._fill(self._grammar, bitmask, index)
        spent_s = time.thread_time() - began_at

        saved_s = min(self.left_s + self._budget_s, _SAVED_TOKENS * self._budget_s)
        self.left_s = saved_s - spent_s
