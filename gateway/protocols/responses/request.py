"""Reads `/v1/responses`. What a request takes from stored responses is filled in beforehand, by `stored`."""

from typing import Any, Literal

from pydantic import Field

from gateway.conversation import Constraint, Conversation, Delivery, Dialogue, Message
from gateway.errors import GatewayError, invalid, too_complex
from gateway.protocols.common.fields import (
    ANY_OBJECT,
    CacheSalt,
    Effort,
    ModelName,
    OutputLimit,
    SamplingFields,
    Stops,
    TopLogprobs,
    refuse_unsupported,
    schema_constraint,
    template_variables,
)
from gateway.protocols.common.wire import WireModel, json_text
from gateway.protocols.openai.constraints import StructuredOutputs, read_constraint
from gateway.protocols.responses.body import repeated_from
from gateway.protocols.responses.conversations import own_conversation
from gateway.protocols.responses.items import Items, no_compaction, read_items
from gateway.protocols.responses.tools import ChoiceObject, WireTool, WireToolChoice, runnable

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {"background": (False,), "prompt": (), "moderation": ()}
_MAX_REPEATED_BYTES = 4 << 20


class TextFormat(WireModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    body: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = False

    def constraint(self) -> Constraint | None:
        if self.type != "json_schema":
            return ANY_OBJECT if self.type == "json_object" else None
        if self.body is None:
            raise invalid("text.format.schema", "it is required")
        return schema_constraint(self.body)


class TextOptions(WireModel):
    format: TextFormat = TextFormat()


class ReasoningOptions(WireModel):
    effort: Effort | None = None


class ResponsesRequest(SamplingFields):
    model: ModelName
    input: Items = []
    instructions: str | None = None
    stream: bool = False
    tools: list[WireTool] = []
    tool_choice: WireToolChoice = ChoiceObject(type="mode")
    parallel_tool_calls: bool = True
    max_output_tokens: OutputLimit | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    include: list[str] = []
    top_logprobs: TopLogprobs = 0
    metadata: dict[str, Any] = {}
    truncation: Literal["auto", "disabled"] = "disabled"
    thinking_token_budget: int = Field(-1, ge=-1, lt=2**31)
    stop: Stops = []
    structured_outputs: StructuredOutputs | None = None
    chat_template_kwargs: dict[str, Any] = {}
    cache_salt: CacheSalt | None = None

    def dialogue(self) -> Dialogue:
        messages, brought = read_items(self.input)
        if not messages:
            raise invalid("input", "it needs at least one message")
        tools = list(runnable(self.tools, "tools"))
        declared = {tool.full_name for tool in tools}
        tools += {tool.full_name: tool for tool in brought if tool.full_name not in declared}.values()
        return Dialogue(
            messages=[Message("system", self.instructions), *messages] if self.instructions else messages,
            tools=tools,
            template_kwargs=template_variables(self.chat_template_kwargs, None, self.reasoning.effort),
            tool_choice=self.tool_choice.neutral(tools, self.parallel_tool_calls),
            thinking_budget=None if self.thinking_token_budget < 0 else self.thinking_token_budget,
            drops_old_turns=self.truncation == "auto",
        )


def read(body: dict[str, Any]) -> Conversation:
    refuse_unsupported(body, _UNSUPPORTED)
    if body.get("context_management"):
        raise no_compaction("context_management")
    if body.get("conversation") and not own_conversation(body["conversation"]):
        raise GatewayError("The conversation was not found.", 404, "conversation_not_found", "conversation")
    request = ResponsesRequest.read(body)
    formatted, extra = request.text.format.constraint(), read_constraint(None, request.structured_outputs)
    if formatted and extra:
        raise invalid("structured_outputs", "a request can have only one output constraint, including 'text.format'")
    wants_logprobs = request.top_logprobs or "message.output_text.logprobs" in request.include
    if len(repeated := json_text(repeated_from(body)).encode()) > _MAX_REPEATED_BYTES:
        raise too_complex(
            f"The instructions, tools and other fields that a response repeats may have {_MAX_REPEATED_BYTES} bytes."
        )
    return Conversation(
        model=request.model,
        input=request.dialogue(),
        sampling=request.sampling(request.max_output_tokens, request.top_logprobs if wants_logprobs else None),
        delivery=Delivery(stream=request.stream, stop=request.stop, repeated_fields=repeated),
        constraint=formatted or extra,
        cache_salt=request.cache_salt,
        constraint_param="structured_outputs" if extra else "text.format",
        is_strict=request.text.format.strict,
    )
