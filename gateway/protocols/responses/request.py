"""This module reads `/v1/responses`. `stored` has already filled in what a request takes from stored responses."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from gateway.conversation import CacheQuestion, Conversation, Delivery, Dialogue, Message
from gateway.errors import GatewayError, invalid, too_complex
from gateway.protocols.common.dropped import leave_out
from gateway.protocols.common.fields import (
    CacheSalt,
    Effort,
    ModelName,
    OutputLimit,
    SamplingFields,
    Stops,
    TopLogprobs,
    output_limit_field,
    refuse_unsupported,
    template_variables,
)
from gateway.protocols.common.known_parts import read_once
from gateway.protocols.common.unread import OTHER_SETTINGS, USUAL_SETTINGS, Unread
from gateway.protocols.common.wire import WireModel, json_text
from gateway.protocols.openai.constraints import StructuredOutputs, read_constraint
from gateway.protocols.openai.options import NO_EFFECT
from gateway.protocols.responses.body import repeated_from
from gateway.protocols.responses.conversations import own_conversation
from gateway.protocols.responses.items import Items, no_compaction, read_items
from gateway.protocols.responses.tools import ChoiceObject, WireTool, WireToolChoice, runnable
from gateway.protocols.responses.updates import TextFormat, Toolbox, Update
from gateway.sse.payloads import object_at, text_at

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {"background": (False,), "prompt": (), "moderation": ()}
_MAX_REPEATED_BYTES = 4 << 20
_LOGPROBS = "message.output_text.logprobs"
# A reply has its reasoning and its images in any case.
_INCLUDED = (_LOGPROBS, "reasoning.encrypted_content", "message.input_image.image_url")
_READ_BEFORE = ("background", "previous_response_id", "conversation")


class TextOptions(WireModel):
    format: TextFormat = TextFormat()
    verbosity: Effort | None = None


class ReasoningOptions(WireModel):
    unread = Unread(usual={"context": ("auto",), "mode": ("standard",)})

    effort: Effort | None = None
    summary: str | None = Field(None, validation_alias=AliasChoices("summary", "generate_summary"))


class ResponsesRequest(SamplingFields):
    is_whole_request = True
    unread = Unread(
        no_effect=[
            *NO_EFFECT,
            *_READ_BEFORE,
            "stream_options",
            "max_tool_calls",
            "background_options",
            "client_metadata",
        ],
        usual=USUAL_SETTINGS,
        refused=OTHER_SETTINGS,
    )

    model: ModelName
    input: Items = []
    instructions: str | None = None
    stream: bool = False
    tools: Annotated[list[WireTool], read_once("responses.tools")] = []
    tool_choice: WireToolChoice = ChoiceObject(type="mode")
    parallel_tool_calls: bool = True
    max_output_tokens: OutputLimit | None = output_limit_field("max_output_tokens")
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    include: list[str] = []
    top_logprobs: TopLogprobs = 0
    metadata: dict[str, Any] = {}
    truncation: Literal["auto", "disabled"] = "disabled"
    thinking_token_budget: int = Field(-1, ge=-1, lt=2**31)
    stop: Stops = Field([], validation_alias=AliasChoices("stop", "stop_sequences"))
    structured_outputs: StructuredOutputs | None = None
    chat_template_kwargs: dict[str, Any] = {}
    cache_salt: CacheSalt | None = None

    @property
    def _updates(self) -> list[Update]:
        """Return the history's updates, the latest first."""
        return [item.update for item in reversed(self.input) if item.update and item.type == item.update.type]

    @property
    def text_format(self) -> TextFormat:
        for update in self._updates:
            if update.text.format:
                return update.text.format
        return self.text.format

    @property
    def effort(self) -> str | None:
        for update in self._updates:
            if update.reasoning.effort:
                return update.reasoning.effort
        return self.reasoning.effort

    def dialogue(self) -> Dialogue:
        toolbox = Toolbox(list(runnable(self.tools, "tools")))
        messages = read_items(self.input, toolbox)
        if not messages:
            raise invalid("input", "it needs at least one message")
        if self.instructions:
            messages.insert(0, Message("system", self.instructions))

        tools = toolbox.tools
        variables = self.chat_template_kwargs
        if self.text.verbosity:
            variables = {"verbosity": self.text.verbosity} | variables
        return Dialogue(
            messages=messages,
            tools=tools,
            template_kwargs=template_variables(variables, None, self.effort),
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

    formatted = request.text_format.constraint()
    extra = read_constraint(None, request.structured_outputs)
    if formatted and extra:
        raise invalid("structured_outputs", "a request can have only one output constraint, including 'text.format'")

    if object_at(body, "prompt_cache_options").get("prewarm"):
        leave_out("prompt_cache_options.prewarm")
    for name in request.include:
        if name not in _INCLUDED:
            leave_out(f"include.{name}")

    repeated = json_text(repeated_from(body)).encode()
    if len(repeated) > _MAX_REPEATED_BYTES:
        raise too_complex(
            f"The instructions, tools and other fields that a response repeats may have {_MAX_REPEATED_BYTES} bytes."
        )

    logprobs = None
    if request.top_logprobs or _LOGPROBS in request.include:
        logprobs = request.top_logprobs
    return Conversation(
        model=request.model,
        input=request.dialogue(),
        sampling=request.sampling(request.max_output_tokens, logprobs),
        delivery=Delivery(
            stream=request.stream,
            stop=request.stop,
            repeated_fields=repeated,
            reasoning_as_summary=request.reasoning.summary not in (None, "none"),
        ),
        constraint=formatted or extra,
        cache_salt=request.cache_salt,
        constraint_param="structured_outputs" if extra else "text.format",
        is_strict=request.text_format.strict,
        cache_question=_cache_question(body),
    )


def _cache_question(body: dict[str, Any]) -> CacheQuestion:
    """Any response can be named later, so each request has a question."""
    earlier = text_at(object_at(body, "prompt_cache_options"), "comparison_response_id")
    return CacheQuestion(earlier.removeprefix("resp_") or None, "prompt_cache_options.comparison_response_id")
