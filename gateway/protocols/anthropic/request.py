"""Reads `/v1/messages`."""

from typing import Any, Literal

from msgspec.structs import replace
from pydantic import AliasChoices, Field

from gateway.conversation import Conversation, Delivery, Dialogue, Message, Tool, ToolChoice
from gateway.errors import invalid, unsupported
from gateway.protocols.anthropic.blocks import ToolChanges, WireMessage, system_messages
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
from gateway.protocols.common.tools import choose_tools, without_hosted_tool
from gateway.protocols.common.unread import OTHER_SETTINGS, OTHER_TOOL_FIELDS, USUAL_SETTINGS, Unread
from gateway.protocols.common.wire import WireModel
from gateway.sse.payloads import object_at

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {"container": (), "mcp_servers": ([],), "compaction": ()}
# They are about billing, logs or speed.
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
        """Returns None for a hosted tool."""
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
        return choose_tools(
            tools, "required" if self.type == "any" else self.type, None, not self.disable_parallel_tool_use
        )


class Thinking(WireModel):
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


class MessagesRequest(SamplingFields):
    is_whole_request = True
    unread = Unread(
        no_effect=_NO_EFFECT, usual={**USUAL_SETTINGS, "resumption": ({"type": "disabled"},)}, refused=OTHER_SETTINGS
    )

    model: ModelName
    messages: list[WireMessage] = Field(min_length=1)
    system: Parts = []
    max_tokens: Count | None = output_limit_field("max_tokens")  # 0 only fills the cache
    stream: bool = False
    stop_sequences: Stops = Field([], validation_alias=AliasChoices("stop_sequences", "stop"))
    tools: list[WireTool] = []
    tool_choice: WireToolChoice = WireToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    context_management: ContextManagement = ContextManagement()
    chat_template_kwargs: dict[str, Any] = {}
    cache_salt: CacheSalt | None = None
    cache_control: Any = None

    @property
    def asks_for_cache(self) -> bool:
        """As at Anthropic, only such a request is told of writes to the cache. An engine caches every prompt."""
        blocks = [*self.system, *(block for message in self.messages for block in message.blocks)]
        marks = [self.cache_control, *(tool.cache_control for tool in self.tools)]
        return any(marks) or any(block.get("cache_control") for block in blocks)

    def dialogue(self) -> Dialogue:
        messages = self._messages()
        last, tools = messages[-1], self._tools()
        is_prefill = last.role == "assistant" and not last.tool_calls
        if is_prefill and not last.text and len(messages) > 1:
            messages, is_prefill = messages[:-1], False
        thinks = self.thinking.type not in THINKING_OFF if self.thinking else None
        efforts = [self.output_config.effort, *(turn.output_config.effort for turn in self.messages)]
        effort = next(filter(None, reversed(efforts)), None)
        return Dialogue(
            messages=system_messages(self.system) + messages,
            tools=tools,
            ending="continue" if is_prefill else "new_turn",
            template_kwargs=template_variables(self.chat_template_kwargs, thinks, effort),
            tool_choice=self.tool_choice.neutral(tools),
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
        )

    def _messages(self) -> list[Message]:
        start = max((index for index, turn in enumerate(self.messages) if turn.is_summary), default=0)
        last_user = max((index for index, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        messages: list[Message] = []
        for index, turn in enumerate(self.messages[start:], start):
            is_cleared = turn.clear_at == "next_user_message" and index < last_user
            if not is_cleared:
                messages += turn.neutral(f"messages[{index}]")
        if not messages:
            raise invalid("messages", "it needs a message that has content")
        return messages

    def _tools(self) -> list[Tool]:
        """A deferred tool stays out of the prompt until a search has found it, unless no search can run."""
        changes = ToolChanges(self.messages)
        found = {self.tool_choice.name, *changes.found}
        declared = {
            f"tools[{index}]": tool for index, tool in enumerate(self.tools) if tool.name not in changes.defined
        }
        for index, definition in enumerate(changes.defined.values(), len(self.tools)):
            added = WireTool.read(definition, f"tools[{index}]")
            added.account_for(f"tools[{index}]")
            declared[f"tools[{index}]"] = added
        can_search = not any(tool.type.startswith("tool_search") for tool in self.tools)
        tools: list[Tool] = []
        for param, tool in declared.items():
            is_hidden = tool.defer_loading and can_search and tool.name not in found
            if tool.name in changes.removed:
                continue
            neutral = tool.neutral(param)
            if neutral and not is_hidden:
                tools.append(neutral)
        return tools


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
    constraint = None
    if format := request.output_config.format or request.output_format:
        if format.type == "json_schema" and format.body is None:
            raise invalid("output_config.format.schema", "it is required")
        constraint = ANY_OBJECT if format.body is None else schema_constraint(format.body)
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
    )
