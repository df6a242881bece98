"""Lets a grammar go on in the middle of a reply. This runs in vLLM's engine process.

vLLM starts a grammar at a request's first new token. A resumed request has its earlier tokens in its prompt.
"""

from copy import copy
from typing import Any

SCHEDULER = f"{__name__}.resuming_scheduler"
MADE_TOKENS = "raygate_made_tokens"  # in a request's `extra_args`: how many of the prompt's last ids are the reply's


def resuming_scheduler(vllm_config: Any, structured_output_manager: Any, **others: Any) -> Any:
    """Stands in for a class, and returns the scheduler that vLLM would have chosen."""
    resume_grammars(structured_output_manager)
    usual = copy(vllm_config.scheduler_config)
    usual.scheduler_cls = None
    scheduler = usual.get_scheduler_cls()
    return scheduler(vllm_config=vllm_config, structured_output_manager=structured_output_manager, **others)


def resume_grammars(manager: Any) -> None:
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
