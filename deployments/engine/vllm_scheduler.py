"""Adds a second grammar backend, lets a grammar go on in the middle of a reply, and ends one that is too slow.

It makes penalties count a resumed reply's earlier tokens.
It also tells a decoder how much of a prompt it has cached, and lets a prefiller drop a prompt that it has read.
This runs in vLLM's engine process.
"""

import os
import time
import weakref
from contextlib import suppress
from copy import copy
from functools import cache
from typing import Any

SCHEDULER = f"{__name__}.resuming_scheduler"
MADE_TOKENS = "raygate_made_tokens"  # in a request's `extra_args`: how many of the prompt's last ids are the reply's
TOKEN_BUDGET = "raygate_grammar_token_s"  # there too: the CPU time that its grammar may take for a token
LARK, HAS_MARKERS = "raygate_lark", "raygate_has_markers"  # and there: a grammar for llguidance
OVER_BUDGET = "raygate_grammar_over_budget"  # a `stop_reason`
CACHE_LOOKUP, END_LEASE = "raygate_cache_lookup", "raygate_end_lease"
_SAVED_TOKENS = 25  # how many tokens' budget a grammar starts with, and can save up


def resuming_scheduler(vllm_config: Any, structured_output_manager: Any, **others: Any) -> Any:
    """Stands in for a class, and returns the scheduler that vLLM would have chosen."""
    add_guidance(structured_output_manager)
    resume_grammars(structured_output_manager)
    limit_grammars(structured_output_manager)
    usual = copy(vllm_config.scheduler_config)
    usual.scheduler_cls = None
    scheduler = usual.get_scheduler_cls()
    if vllm_config.kv_transfer_config:
        add_cache_lookup()
        add_end_of_lease()
        use_all_cores()
    made = scheduler(vllm_config=vllm_config, structured_output_manager=structured_output_manager, **others)
    if made.use_v2_model_runner:
        resume_penalties(made)
    return made


def penalized_tokens(params: Any) -> int:
    """Returns how many of a resumed request's last prompt ids its penalties must count as output."""
    if params is None or not (params.presence_penalty or params.frequency_penalty):
        return 0
    return int((params.extra_args or {}).get(MADE_TOKENS, 0))


def resume_penalties(scheduler: Any) -> None:
    """The V2 runner is told of such a request as of a preempted one, whose prompt ends before its known tokens do."""
    schedule = scheduler.schedule

    def schedule_with_earlier_output(*arguments: Any, **named: Any) -> Any:
        step = schedule(*arguments, **named)
        for request in step.scheduled_new_reqs:
            if count := penalized_tokens(request.sampling_params):
                request.prompt_token_ids = request.prompt_token_ids[:-count]
                params = request.sampling_params = copy(request.sampling_params)
                params.max_tokens += count  # the runner counts both limits from the prompt's end
                if params.min_tokens:
                    params.min_tokens += count
        return step

    scheduler.schedule = schedule_with_earlier_output


def add_cache_lookup() -> None:
    """A method of the engine, which a replica calls by its name."""
    from vllm.lora.request import LoRARequest
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.request import Request

    def look_up(core: Any, prompt: list[int], salt: str | None, lora: list[Any] | None) -> tuple[int, int]:
        """How many of its tokens are cached, and how many more will be once it has been read."""
        cache, hasher = core.scheduler.kv_cache_manager, core.request_block_hasher
        named = {"cache_salt": salt, "lora_request": lora and LoRARequest(*lora), "block_hasher": hasher}
        cached = cache.get_computed_blocks(Request("", prompt, SamplingParams(), None, **named))[1]
        return cached, len(prompt) - len(prompt) % core.scheduler.block_size - cached if cache.enable_caching else 0

    setattr(EngineCore, CACHE_LOOKUP, look_up)


def add_end_of_lease() -> None:
    """Another such method. A prefiller holds a finished request's blocks on a lease, which an abort does not end."""
    from vllm.v1.engine.core import EngineCore

    def end_lease(core: Any, id: str) -> None:
        for full_id, request in core.scheduler.requests.items():
            if full_id.startswith(id) and request.is_finished():
                core.scheduler.connector.connector_scheduler._reqs_need_send[full_id] = time.perf_counter()

    setattr(EngineCore, END_LEASE, end_lease)


def use_all_cores() -> None:
    """On a CPU, the NIXL connector has just pinned this process to the last core, as it does every other engine."""
    if len(os.sched_getaffinity(0)) == 1:
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), os.sched_getaffinity(os.getppid()))


def add_guidance(manager: Any) -> None:
    """vLLM keeps the backend of its first request."""
    from gateway.formats.guidance import GuidanceGrammar, GuidanceVocabulary

    create = manager._create_grammar

    @cache
    def vocabulary() -> GuidanceVocabulary:
        return GuidanceVocabulary.of(manager.tokenizer, manager.vllm_config.model_config.get_vocab_size())

    def create_with_either(request: Any) -> Any:
        params = request.sampling_params
        if lark := (params.extra_args or {}).get(LARK):
            return GuidanceGrammar(lark, vocabulary(), params.all_stop_token_ids, params.extra_args[HAS_MARKERS])
        return create(request)

    manager._create_grammar = create_with_either


def resume_grammars(manager: Any) -> None:
    """vLLM starts a grammar at a request's first new token. A resumed request has its earlier tokens in its prompt."""
    create = manager._create_grammar

    def create_and_advance(request: Any) -> Any:
        grammar = create(request)
        if count := (request.sampling_params.extra_args or {}).get(MADE_TOKENS):
            # On a copy, since the scheduler starts a request as soon as it has a grammar.
            replayed = copy(request)
            state = replayed.structured_output_request = copy(request.structured_output_request)
            state.grammar = grammar
            if not manager.accept_tokens(replayed, request.prompt_token_ids[-count:]):
                raise ValueError("the reply so far does not match its grammar")
            request.structured_output_request.reasoning_ended = state.reasoning_ended
        return grammar

    manager._create_grammar = create_and_advance


def limit_grammars(manager: Any) -> None:
    """Every stream of the engine waits while one grammar works out which tokens it allows."""
    create, accept = manager._create_grammar, manager.accept_tokens

    def create_timed(request: Any) -> Any:
        grammar = create(request)
        if budget_s := (request.sampling_params.extra_args or {}).get(TOKEN_BUDGET):
            grammar.fill_bitmask = _TimedFill(grammar, budget_s)
        return grammar

    def accept_within_budget(request: Any, token_ids: list[int]) -> bool:
        grammar = request.structured_output_request and request.structured_output_request.grammar
        fill = getattr(grammar, "fill_bitmask", None)
        if isinstance(fill, _TimedFill) and fill.left_s < 0 and not request.is_finished():
            request.stop_reason = OVER_BUDGET
            return False  # the scheduler then ends the request as an error
        return bool(accept(request, token_ids))

    manager._create_grammar, manager.accept_tokens = create_timed, accept_within_budget


class _TimedFill:
    def __init__(self, grammar: Any, budget_s: float) -> None:
        self._grammar = weakref.proxy(grammar)  # which holds this object
        self._fill = type(grammar).fill_bitmask
        self._budget_s = budget_s
        self.left_s = _SAVED_TOKENS * budget_s

    def __call__(self, bitmask: Any, index: int) -> None:
        began_at = time.thread_time()
        self._fill(self._grammar, bitmask, index)
        saved_s = min(self.left_s + self._budget_s, _SAVED_TOKENS * self._budget_s)
        self.left_s = saved_s - (time.thread_time() - began_at)
