"""Reads `/v1/messages`."""

from typing import Any, Literal

from pydantic import Field

from gateway.conversation import Conversation, Delivery, Dialogue, Tool, ToolChoice
from gateway.errors import invalid, unsupported
from gateway.protocols.anthropic.blocks import ToolChanges, WireMessage, read_blocks, system_messages
from gateway.protocols.anthropic.client_tools import client_tool
from gateway.protocols.common.fields import (
    ANY_OBJECT,
    CacheSalt,
    Count,
    Effort,
    ModelName,
    OutputLimit,
    Parts,
    SamplingFields,
    Stops,
    refuse_unsupported,
    schema_constraint,
    template_variables,
)
from gateway.protocols.common.tools import choose_tools
from gateway.protocols.common.wire import WireModel

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {"container": (), "mcp_servers": ([],)}


class WireTool(WireModel):
    type: str = "custom"  # any other is one of Anthropic's own
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False
    cache_control: Any = None
    display_width_px: int | None = None
    display_height_px: int | None = None


class WireToolChoice(WireModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def neutral(self, tools: list[Tool]) -> ToolChoice:
        if self.type == "tool":
            return choose_tools(tools, "required", [self.name], parallel=False)
        return choose_tools(
            tools, "required" if self.type == "any" else self.type, None, not self.disable_parallel_tool_use
        )


class Thinking(WireModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class OutputFormat(WireModel):
    type: Literal["json_schema", "json_object"]
    body: dict[str, Any] | None = Field(None, alias="schema")


class OutputConfig(WireModel):
    effort: Effort | None = None
    format: OutputFormat | None = None


class ContextEdit(WireModel):
    type: str = ""


class ContextManagement(WireModel):
    edits: list[ContextEdit] = []


class MessagesRequest(SamplingFields):
    model: ModelName
    messages: list[WireMessage] = Field(min_length=1)
    system: Parts = []
    max_tokens: OutputLimit | None = None
    stream: bool = False
    stop_sequences: Stops = []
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
        blocks = [*self.system, *(block for message in self.messages for block in message.content)]
        marks = [self.cache_control, *(tool.cache_control for tool in self.tools)]
        return any(marks) or any(block.get("cache_control") for block in blocks)

    def dialogue(self) -> Dialogue:
        start = max((index for index, turn in enumerate(self.messages) if turn.is_summary), default=0)
        turns = enumerate(self.messages[start:], start)
        messages = [
            each for index, turn in turns for each in read_blocks(turn.role, turn.content, f"messages[{index}].content")
        ]
        last, tools = messages[-1], self._tools()
        is_prefill = last.role == "assistant" and not last.tool_calls
        if is_prefill and not last.text and len(messages) > 1:
            messages, is_prefill = messages[:-1], False
        thinks = self.thinking.type != "disabled" if self.thinking else None
        return Dialogue(
            messages=system_messages(self.system) + messages,
            tools=tools,
            ending="continue" if is_prefill else "new_turn",
            template_kwargs=template_variables(self.chat_template_kwargs, thinks, self.output_config.effort),
            tool_choice=self.tool_choice.neutral(tools),
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
        )

    def _tools(self) -> list[Tool]:
        """A deferred tool stays out of the prompt until a search has found it, unless no search can run."""
        changes = ToolChanges(self.messages)
        found = {self.tool_choice.name, *changes.found}
        declared = [tool for tool in self.tools if tool.name not in changes.defined]
        can_search = not any(tool.type.startswith("tool_search") for tool in self.tools)
        tools: list[Tool] = []
        for index, tool in enumerate([*declared, *map(WireTool.read, changes.defined.values())]):
            if tool.type == "function":
                raise invalid(f"tools[{index}]", "this is OpenAI's form. Here a tool has `name` and `input_schema`")
            if tool.name in changes.removed or (tool.defer_loading and can_search and tool.name not in found):
                continue
            if tool.type != "custom":
                tools += filter(
                    None, [client_tool(tool.type, tool.name, (tool.display_width_px, tool.display_height_px))]
                )
                continue
            if tool.name is None:
                raise invalid(f"tools[{index}].name", "it is required")
            tools.append(Tool(tool.name, tool.description, tool.input_schema, tool.strict))
        return tools


def read(body: dict[str, Any]) -> Conversation:
    refuse_unsupported(body, _UNSUPPORTED)
    request = MessagesRequest.read(body)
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
