"""This module reads `/v1/messages`."""

from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import AliasChoices, Field

from gateway.conversation import (
    CacheQuestion,
    Constraint,
    Conversation,
    Delivery,
    Dialogue,
    Ending,
    Message,
    Tool,
    ToolChoice,
)
from gateway.errors import invalid, unsupported
from gateway.protocols.anthropic.blocks import ToolChanges, WireMessage, is_summary, system_messages
from gateway.protocols.anthropic.client_tools import client_tool
from gateway.protocols.common.dropped import leave_out
from gateway.protocols.common.fields import (
    ANY_OBJECT,
    THINKING_OFF,
    CacheSalt,
    Count,
    Effort,
    ModelName,
    Parts,
    SamplingFields,
    Stops,
    output_limit_field,
    refuse_unsupported,
    schema_constraint,
    template_variables,
)
from gateway.protocols.common.known_parts import read_once, recalled
from gateway.protocols.common.tools import choose_tools, without_hosted_tool
from gateway.protocols.common.unread import OTHER_SETTINGS, OTHER_TOOL_FIELDS, USUAL_SETTINGS, Unread
from gateway.protocols.common.wire import WireModel
from gateway.sse.payloads import object_at

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {"container": (), "mcp_servers": ([],), "compaction": ()}
# These fields are about billing, logs or speed.
_NO_EFFECT = ("metadata", "service_tier", "speed", "billing_policy", "fallback_credit_token")


class WireTool(WireModel):
    unread = Unread(
        no_effect=["eager_input_streaming"],
        usual={"allowed_callers": (["direct"],), "enable_zoom": (False,)},
        refused=OTHER_TOOL_FIELDS,
    )

    type: str = "custom"  # any other is one of Anthropic's own
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False
    cache_control: Any = None
    display_width_px: int | None = None
    display_height_px: int | None = None

    def account_for(self, param: str) -> None:
        if self.type == "custom" or self._client_tool():  # a hosted tool is named as a whole
            super().account_for(param)

    def neutral(self, param: str) -> Tool | None:
        """Return the tool as a model sees it, or None if it is hosted."""
        if self.type == "function":
            raise invalid(param, "this is OpenAI's form. Here a tool has `name` and `input_schema`")
        if self.type == "custom":
            if self.name is None:
                raise invalid(f"{param}.name", "it is required")
            return Tool(self.name, self.description, self.input_schema, self.strict)
        tool = self._client_tool()
        if tool is None:
            without_hosted_tool(self.type, param)
            return None
        self.account_for_unused(param, "description", "input_schema")
        return replace(tool, strict=self.strict)

    def _client_tool(self) -> Tool | None:
        return client_tool(self.type, self.name, (self.display_width_px, self.display_height_px))


class WireToolChoice(WireModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def neutral(self, tools: list[Tool]) -> ToolChoice:
        if self.type == "tool":
            return choose_tools(tools, "required", [self.name], parallel=False)
        self.account_for_unused("tool_choice", "name")
        parallel = not self.disable_parallel_tool_use
        if self.type == "any":
            return choose_tools(tools, "required", parallel=parallel)
        return choose_tools(tools, self.type, parallel=parallel)


class WireThinking(WireModel):
    unread = Unread(usual={"display": ("summarized",)})

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Count | None = None


class OutputFormat(WireModel):
    type: Literal["json_schema", "json_object"]
    body: dict[str, Any] | None = Field(None, alias="schema")


class OutputConfig(WireModel):
    effort: Effort | None = None
    format: OutputFormat | None = None


class ContextEdit(WireModel):
    type: str = ""
    keep: Any = None

    def account_for(self, param: str) -> None:
        if self.keep not in ("all", {"type": "all"}):
            leave_out(f"context_management.{self.type or 'edits'}")


class ContextManagement(WireModel):
    edits: list[ContextEdit] = []


class Diagnostics(WireModel):
    previous_message_id: str | None = None

    def neutral(self) -> CacheQuestion:
        earlier = self.previous_message_id or None
        return CacheQuestion(earlier and earlier.removeprefix("msg_"), "diagnostics")


class MessagesRequest(SamplingFields):
    is_whole_request = True
    unread = Unread(
        no_effect=_NO_EFFECT, usual={**USUAL_SETTINGS, "resumption": ({"type": "disabled"},)}, refused=OTHER_SETTINGS
    )

    model: ModelName
    messages: Annotated[list[WireMessage], Field(min_length=1), read_once("anthropic.messages")]
    system: Parts = []
    max_tokens: Count | None = output_limit_field("max_tokens")  # 0 only fills the cache
    stream: bool = False
    stop_sequences: Stops = Field([], validation_alias=AliasChoices("stop_sequences", "stop"))
    tools: Annotated[list[WireTool], read_once("anthropic.tools")] = []
    tool_choice: WireToolChoice = WireToolChoice()
    thinking: WireThinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    context_management: ContextManagement = ContextManagement()
    chat_template_kwargs: dict[str, Any] = {}
    cache_salt: CacheSalt | None = None
    diagnostics: Diagnostics | None = None
    cache_control: Any = None

    @property
    def asks_for_cache(self) -> bool:
        """Return whether it has a cache mark.

        An engine caches every prompt. As at Anthropic, only a request with a mark is told of writes to the cache.
        """
        if self.cache_control or any(tool.cache_control for tool in self.tools):
            return True
        blocks = list(self.system)
        for message in self.messages:
            blocks += message.blocks
        return any(block.get("cache_control") for block in blocks)

    def constraint(self) -> Constraint | None:
        format = self.output_config.format or self.output_format
        if format is None:
            return None
        if format.body is not None:
            return schema_constraint(format.body)
        if format.type == "json_schema":
            raise invalid("output_config.format.schema", "it is required")
        return ANY_OBJECT

    def dialogue(self) -> Dialogue:
        messages = self._messages()
        tools = self._tools()

        ending: Ending = "new_turn"
        last = messages[-1]
        if last.role == "assistant" and not last.tool_calls:
            if last.text or len(messages) == 1:
                ending = "continue"
            else:
                messages.pop()  # an empty prefill asks for nothing

        thinks = None
        budget = None
        if self.thinking:
            thinks = self.thinking.type not in THINKING_OFF
            budget = self.thinking.budget_tokens

        return Dialogue(
            messages=system_messages(self.system) + messages,
            tools=tools,
            ending=ending,
            template_kwargs=template_variables(self.chat_template_kwargs, thinks, self._latest_effort()),
            tool_choice=self.tool_choice.neutral(tools),
            thinking_budget=budget,
        )

    def _latest_effort(self) -> str | None:
        for turn in reversed(self.messages):
            if turn.output_config.effort:
                return turn.output_config.effort
        return self.output_config.effort

    def _messages(self) -> list[Message]:
        start = max((index for index, turn in enumerate(self.messages) if recalled(is_summary, turn)), default=0)
        last_user = max((index for index, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        messages: list[Message] = []
        for index, turn in enumerate(self.messages[start:], start):
            is_cleared = turn.clear_at == "next_user_message" and index < last_user
            if not is_cleared:
                messages += recalled(WireMessage.neutral, turn, f"messages[{index}]")
        if not messages:
            raise invalid("messages", "it needs a message that has content")
        return messages

    def _tools(self) -> list[Tool]:
        """Return the tools that the model sees. A deferred one waits for a search to find it, if a search can run."""
        changes = ToolChanges(self.messages)
        found = {self.tool_choice.name, *changes.found}
        can_search = not any(tool.type.startswith("tool_search") for tool in self.tools)
        tools: list[Tool] = []
        for param, tool in self._declared_tools(changes).items():
            if tool.name in changes.removed:
                continue
            is_hidden = tool.defer_loading and can_search and tool.name not in found
            neutral = tool.neutral(param)
            if neutral and not is_hidden:
                tools.append(neutral)
        return tools

    def _declared_tools(self, changes: ToolChanges) -> dict[str, WireTool]:
        """Return the tools by their places. One that the history defines replaces the request's of the same name."""
        declared = {}
        for index, tool in enumerate(self.tools):
            if tool.name not in changes.defined:
                declared[f"tools[{index}]"] = tool
        for index, definition in enumerate(changes.defined.values(), len(self.tools)):
            param = f"tools[{index}]"
            added = WireTool.read(definition, param)
            added.account_for(param)
            declared[param] = added
        return declared


def read(body: dict[str, Any]) -> Conversation:
    refuse_unsupported(body, _UNSUPPORTED)
    if object_at(body, "thread").get("previous_message_id"):
        raise unsupported("thread", "This gateway keeps no threads. Send the whole conversation.")
    if object_at(body, "resumption").get("token"):
        raise unsupported("resumption", "This gateway cannot resume a turn from a token.")

    request = MessagesRequest.read(body)
    if request.output_config.format and request.output_format:
        leave_out("output_format")
    if any(edit.type.startswith("compact") for edit in request.context_management.edits):
        raise unsupported("context_management", "This gateway does not support server-side compaction.")

    cache_question = None
    if request.diagnostics:
        cache_question = request.diagnostics.neutral()
    constraint = request.constraint()
    return Conversation(
        model=request.model,
        input=request.dialogue(),
        sampling=request.sampling(request.max_tokens),
        delivery=Delivery(
            stream=request.stream, stop=request.stop_sequences, shows_cache_writes=request.asks_for_cache
        ),
        constraint=constraint,
        cache_salt=request.cache_salt,
        constraint_param="output_config.format",
        cache_question=cache_question,
    )
