"""A Chat or Completions request for an upstream of the same protocol."""

from msgspec.structs import replace

from gateway.conversation import Json, ReplyPlan
from gateway.errors import invalid
from gateway.protocols.common.signed_reasoning import signatures_in
from gateway.protocols.openai.options import MAX_CHOICES
from gateway.protocols.openai.upstream_request import limit_name
from gateway.protocols.upstream.format import ReplyOptions, one_choice, with_model
from gateway.protocols.upstream.request import Target, with_each, with_output_limit


def chat_request(request: Json, target: Target, has_fallbacks: bool) -> Json:
    body = with_model(request, target)
    return with_each(body, "messages", _without_foreign_reasoning) if has_fallbacks else body


def limit_chat(body: Json, target: Target) -> Json:
    return with_output_limit(body, target, limit_name(target))


def plan_chat(plan: ReplyPlan, options: ReplyOptions, request: Json) -> ReplyPlan:
    return replace(one_choice(plan, options, request), n=options.n)


def plan_completions(plan: ReplyPlan, options: ReplyOptions, request: Json) -> ReplyPlan:
    prompt = request.get("prompt")
    prompts = len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1
    if prompts * options.n > MAX_CHOICES:
        raise invalid("prompt", f"the number of prompts times 'n' may be at most {MAX_CHOICES}")
    return replace(plan_chat(plan, options, request), prompt_lengths=[0] * prompts)


def _without_foreign_reasoning(message: Json) -> Json:
    """Chat's own reasoning has no signature, so only what has one is known to be another model's."""
    is_foreign = signatures_in(message.get("reasoning_signature"))
    return {name: value for name, value in message.items() if not (is_foreign and name.startswith("reasoning"))}
