"""A request as all that an engine needs. The server and the library both call this, and it waits for nothing."""

import re
from dataclasses import dataclass, replace

from msgspec import structs

from gateway.chat_model import ChatModel
from gateway.conversation import (
    Constraint,
    Conversation,
    Details,
    Dialogue,
    Grammar,
    Input,
    Parsing,
    Prompt,
    ReplyPlan,
    ThinkingBudget,
)
from gateway.errors import invalid
from gateway.formats.grammars import NO_ARGUMENTS
from gateway.preprocess.limits import ModelFacts, check_fit, check_image_count, check_products
from gateway.preprocess.prompts import ANY_WINDOW, Bound
from gateway.preprocess.truncation import cut_to, without_old_turns
from gateway.preprocess.unshown import unshown
from gateway.protocols.common.old_images import not_shown
from gateway.protocols.common.protocol import Operation
from gateway.protocols.common.wire import json_text

_BEGUN_JSON = re.compile(r"\s*(```\w*\s*)?[{\[]")


@dataclass(frozen=True, slots=True)
class EngineRequest:
    operation: Operation
    conversation: Conversation
    prompts: list[Prompt]
    constraint: Constraint | None = None
    parsing: Parsing | None = None
    grammar: Grammar | None = None  # the constraint, as the engine runs it
    thinking_budget: ThinkingBudget | None = None

    @property
    def dropped(self) -> frozenset[str]:
        """The places in the request of all that the model is not shown, and of the settings that are not obeyed."""
        return self.conversation.dropped | not_shown(self.conversation.input, self.prompts[0].images)

    def reply_plan(self, id: str, now: float) -> ReplyPlan:
        conversation, answer = self.conversation, self.conversation.constraint
        tools = conversation.input.callable_tools if isinstance(conversation.input, Dialogue) else []
        return ReplyPlan(
            operation=self.operation.name,
            id=id,
            created=int(now),
            model=conversation.model,
            prompt_lengths=[len(prompt.token_ids) for prompt in self.prompts],
            n=conversation.n,
            delivery=conversation.delivery,
            min_tokens=conversation.sampling.min_tokens,
            echo_only=conversation.sampling.max_tokens == 0,
            echoes=self._echoes(),
            echo_logprobs=None if isinstance(conversation.input, Dialogue) else conversation.sampling.logprobs,
            prompts=[Prompt(each.text, each.token_ids) for each in self.prompts]
            if conversation.delivery.details != Details()
            else [],
            parsing=self.parsing,
            is_cut=self.prompts[0].is_cut,
            schema=answer.value if answer and answer.kind == "json_schema" else None,
            call_schemas={
                (tool.namespace, tool.name): json_text(tool.parameters or NO_ARGUMENTS) for tool in tools if tool.strict
            },
        )

    def _echoes(self) -> list[Prompt]:
        """In Chat, only a last message of the assistant's is echoed."""
        source = self.conversation.input
        if not self.conversation.delivery.echo or not isinstance(source, Dialogue):
            return self.prompts if self.conversation.delivery.echo else []
        return [Prompt(last.text, [])] if (last := source.messages[-1]).role == "assistant" and last.text else []


def prepare(
    model: ChatModel, operation: Operation, conversation: Conversation, facts: ModelFacts | None = None
) -> EngineRequest:
    """Raises GatewayError for what the model cannot do. With `facts`, that includes a prompt that is too long."""
    return with_grammar(model, with_prompts(model, operation, conversation, facts))


def with_prompts(
    model: ChatModel, operation: Operation, conversation: Conversation, facts: ModelFacts | None = None
) -> EngineRequest:
    """The first half of `prepare`."""
    _check_prefill(conversation)
    conversation = accepted(model, conversation)
    if facts is None:
        prompts = _cut(model, conversation, model.prompts.build(conversation.input, salt=conversation.cache_salt), None)
    else:
        prompts = _fitting_prompts(model, conversation, facts, operation.input_param)
    check_products(prompts, conversation, model.prompts.vocab_size)
    return EngineRequest(operation, conversation, prompts)


def accepted(model: ChatModel, conversation: Conversation) -> Conversation:
    """Returns the request as this model takes it. Its `dropped` also has what the model's template cannot show."""
    dropped = conversation.dropped | unshown(model, conversation)
    return model.accept(structs.replace(conversation, dropped=dropped))


def _check_prefill(conversation: Conversation) -> None:
    """The grammar writes a whole value, so a client that put the prefill ahead of it would have broken JSON."""
    source = conversation.input
    constraint = conversation.constraint
    if not (constraint and constraint.kind == "json_schema"):
        return
    if isinstance(source, Dialogue) and source.ending == "continue":
        prefill = source.messages[-1].text
        if _BEGUN_JSON.match(prefill) or prefill.rstrip().endswith(("{", "[")):
            problem = "the model writes a whole JSON value, so the last message cannot begin one. Remove that prefill"
            raise invalid(conversation.constraint_param, problem)


def with_grammar(model: ChatModel, request: EngineRequest) -> EngineRequest:
    """The second half, which may compile a new grammar. The server runs that in threads of its own."""
    parsing, constraint = model.output.plan(request.conversation, request.prompts[0].token_ids)
    grammar = model.output.compile(constraint) if constraint else None
    budget = model.thinking_budget(request.conversation, parsing)
    return replace(request, constraint=constraint, parsing=parsing, grammar=grammar, thinking_budget=budget)


def _fitting_prompts(model: ChatModel, conversation: Conversation, facts: ModelFacts, param: str) -> list[Prompt]:
    """The replica checks the fit again. Checking here too refuses a request before it queues."""
    room = facts.window - min(conversation.sampling.max_tokens or facts.window, facts.window // 4)
    source, bound = conversation.input, ANY_WINDOW if conversation.cut else Bound(facts.window, param)

    def build(source: Input) -> list[Prompt]:
        return model.prompts.build(source, room, bound, conversation.cache_salt)

    if isinstance(source, Dialogue) and source.drops_old_turns:
        prompts = [without_old_turns(source, lambda each: build(each)[0], facts.window - 1, room)]
    else:
        prompts = _cut(model, conversation, build(source), facts.window)
    check_fit([prompt.token_ids for prompt in prompts], conversation.sampling, facts, param)
    if images := prompts[0].images:
        check_image_count(len(images), facts, images[-1].param)
    return prompts


def _cut(model: ChatModel, conversation: Conversation, prompts: list[Prompt], window: int | None) -> list[Prompt]:
    if (cut := conversation.cut) is None:
        return prompts
    room = window and max(window - (conversation.sampling.max_tokens or 1), window // 2)
    return [
        cut_to(prompt, cut, room, lambda token_ids: model.prompts.decode(token_ids, "prompt")) for prompt in prompts
    ]
