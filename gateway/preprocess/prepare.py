"""A request as all that an engine needs. The server and the library both call this, and it waits for nothing."""

from dataclasses import dataclass, replace

from gateway.chat_model import ChatModel
from gateway.conversation import Constraint, Conversation, Parsing, Prompt, ReplyPlan
from gateway.preprocess.limits import ModelFacts, check_fit, check_image_count, check_products
from gateway.preprocess.prompts import Bound
from gateway.protocols.common.protocol import Operation


@dataclass(frozen=True, slots=True)
class EngineRequest:
    operation: Operation
    conversation: Conversation
    prompts: list[Prompt]
    constraint: Constraint | None = None
    parsing: Parsing | None = None

    def reply_plan(self, id: str, now: float) -> ReplyPlan:
        conversation = self.conversation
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
            echoes=self.prompts if conversation.delivery.echo else [],
            parsing=self.parsing,
            is_cut=self.prompts[0].is_cut,
        )


def prepare(
    model: ChatModel, operation: Operation, conversation: Conversation, facts: ModelFacts | None = None
) -> EngineRequest:
    """Raises GatewayError for what the model cannot do. With `facts`, that includes a prompt that is too long."""
    return with_grammar(model, with_prompts(model, operation, conversation, facts))


def with_prompts(
    model: ChatModel, operation: Operation, conversation: Conversation, facts: ModelFacts | None = None
) -> EngineRequest:
    """The first half of `prepare`."""
    conversation = model.accept(conversation)
    if facts is None:
        prompts = model.prompts.build(conversation.input, salt=conversation.cache_salt)
    else:
        prompts = _fitting_prompts(model, conversation, facts, operation.input_param)
    check_products(prompts, conversation)
    return EngineRequest(operation, conversation, prompts)


def with_grammar(model: ChatModel, request: EngineRequest) -> EngineRequest:
    """The second half, which may compile a new grammar. The server runs that in threads of its own."""
    parsing, constraint = model.output.plan(request.conversation, request.prompts[0].token_ids)
    return replace(request, constraint=constraint, parsing=parsing)


def _fitting_prompts(model: ChatModel, conversation: Conversation, facts: ModelFacts, param: str) -> list[Prompt]:
    """The replica checks the fit again. Checking here too refuses a request before it queues."""
    room = facts.window - min(conversation.sampling.max_tokens or facts.window, facts.window // 4)
    prompts = model.prompts.build(conversation.input, room, Bound(facts.window, param), conversation.cache_salt)
    check_fit([prompt.token_ids for prompt in prompts], conversation.sampling, facts, param)
    if images := prompts[0].images:
        check_image_count(len(images), facts, images[-1].param)
    return prompts
