"""This module reads Chat's messages and tools as a dialogue. `/tokenize` reads the same fields."""

from typing import Annotated, Any, Literal, get_args

from msgspec.structs import replace
from pydantic import AliasChoices, BeforeValidator, Field

from gateway.conversation import Dialogue, Ending, Message, Role, Tool, ToolCall, ToolChoice
from gateway.errors import invalid
from gateway.protocols.anthropic.blocks import read_blocks
from gateway.protocols.common.fields import THINKING_OFF, Effort, Parts, template_variables
from gateway.protocols.common.known_parts import read_once, recalled
from gateway.protocols.common.signed_reasoning import signatures_in
from gateway.protocols.common.tools import (
    FreeTextFormat,
    JsonText,
    choose_tools,
    free_text_arguments,
    free_text_tool,
    without_hosted_tool,
)
from gateway.protocols.common.unread import OTHER_MESSAGE_FIELDS, OTHER_TOOL_FIELDS, Unread, leave_out_field
from gateway.protocols.common.wire import WireModel
from gateway.sse.payloads import object_at, text_at

_ROLES: dict[str, Role] = {role: role for role in get_args(Role)} | {"function": "tool"}


class Called(WireModel):
    unread = Unread(no_effect=["parsed_arguments"])  # OpenAI's SDK adds it, and `parsed`, to a reply

    name: str
    arguments: JsonText = "{}"
    input: str | None = None


class WireToolCall(WireModel):
    unread = Unread(no_effect=["type", "index"])

    id: str = ""
    function: Called = Field(validation_alias=AliasChoices("function", "custom"))

    def neutral(self) -> ToolCall:
        called = self.function
        if called.input is None:
            return ToolCall(self.id, called.name, called.arguments)
        return ToolCall(self.id, called.name, free_text_arguments(called.input))


def _with_function(call: Any) -> Any:
    """Give a `function` to a call of a provider's own tool, such as `web_search`, which has none."""
    kind = text_at(call, "type")
    if kind in ("", "function", "custom") or call.get("function"):
        return call
    others = {name: value for name, value in call.items() if name != kind}
    return others | {"function": {"name": kind, "arguments": object_at(call, kind)}}


class WireMessage(WireModel):
    is_message = True
    unread = Unread(
        no_effect=["id", "parsed", "cache_control"], usual={"type": ("message",)}, refused=OTHER_MESSAGE_FIELDS
    )

    role: str = Field(pattern=r"^\w[\w .-]{0,63}$")
    content: Parts | None = None
    refusal: str = ""
    name: str | None = None
    reasoning: str | None = Field(None, validation_alias=AliasChoices("reasoning", "reasoning_content"))
    reasoning_signature: Any = None
    tool_calls: list[Annotated[WireToolCall, BeforeValidator(_with_function)]] = []
    function_call: Called | None = None
    tool_call_id: str | None = None

    def neutral(self, param: str) -> list[Message]:
        """Read the message. Its content may have any protocol's parts, even Anthropic's calls and results."""
        role = _ROLES.get(self.role.lower(), "user")
        if self.content is None and role not in ("assistant", "tool"):
            raise invalid(f"{param}.content", "it is required")
        parts = list(self.content or ())
        if self.refusal or not parts:
            parts.append({"text": self.refusal})
        *results, message = read_blocks(role, parts, f"{param}.content")

        calls = self._calls(param)
        if role != "assistant":
            self.account_for_unused(param, "tool_calls", "function_call", "reasoning")
        if role != "tool":
            self.account_for_unused(param, "tool_call_id")

        call_id = self.name if self.role == "function" else self.tool_call_id
        custom_role = None if self.role.lower() in _ROLES else self.role
        message = replace(
            message,
            name=self.name,
            reasoning=self.reasoning or message.reasoning,
            tool_calls=message.tool_calls + tuple(call.neutral() for call in calls),
            tool_call_id=message.tool_call_id or call_id,
            signatures=signatures_in(self.reasoning_signature) or message.signatures,
            custom_role=custom_role,
        )
        return [*results, message]

    def _calls(self, param: str) -> list[WireToolCall]:
        if self.function_call is None:
            return self.tool_calls
        if self.tool_calls:
            leave_out_field(param, "function_call")
            return self.tool_calls
        # Before tools, a call had no id, and its result only a name.
        return [WireToolCall(id=self.function_call.name, function=self.function_call)]


class Definition(WireModel):
    unread = Unread(refused=OTHER_TOOL_FIELDS)

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: FreeTextFormat | None = None


class WireTool(WireModel):
    unread = Unread(no_effect=["cache_control"], refused=OTHER_TOOL_FIELDS)

    type: str = "function"
    function: Definition | None = Field(None, validation_alias=AliasChoices("function", "custom"))

    @property
    def is_hosted(self) -> bool:
        return self.type not in ("function", "custom")

    def account_for(self, param: str) -> None:
        if self.function or not self.is_hosted:  # a hosted tool is named as a whole
            super().account_for(param)

    def neutral(self, param: str) -> Tool:
        tool = self.function
        if tool is None:
            raise invalid(f"{param}.{self.type}", "it is required")
        if self.type == "custom":
            tool.account_for_unused(f"{param}.custom", "parameters")
            return free_text_tool(tool.name, tool.description, tool.format)
        tool.account_for_unused(f"{param}.function", "format")
        return Tool(tool.name, tool.description, tool.parameters, tool.strict)


class AllowedTools(WireModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[WireTool]


def _as_choice_object(choice: Any) -> Any:
    if isinstance(choice, str):
        return {"type": choice}
    return choice


class WireToolChoice(WireTool):
    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"] = "function"
    allowed_tools: AllowedTools | None = None

    @property
    def is_hosted(self) -> bool:
        return False


class ReasoningFields(WireModel):
    """This reads OpenRouter's `reasoning`, and DeepSeek's and Anthropic's `thinking`."""

    effort: Effort | None = None
    enabled: bool | None = None
    type: str | None = None
    max_tokens: int | None = Field(None, ge=0, lt=2**31, validation_alias=AliasChoices("max_tokens", "budget_tokens"))
    exclude: bool = False

    @property
    def thinks(self) -> bool | None:
        if self.type is None:
            return self.enabled
        return self.type not in THINKING_OFF


def _as_switch(given: Any) -> Any:
    if isinstance(given, bool):
        return {"enabled": given}
    if isinstance(given, str):
        return {"effort": given}
    return given


class DialogueFields(WireModel):
    messages: Annotated[list[WireMessage], Field(min_length=1), read_once("chat.messages")]
    tools: Annotated[list[WireTool], read_once("chat.tools")] = []
    tool_choice: Annotated[WireToolChoice, BeforeValidator(_as_choice_object)] = WireToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning: Annotated[ReasoningFields, BeforeValidator(_as_switch)] = Field(
        ReasoningFields(), validation_alias=AliasChoices("reasoning", "thinking", "enable_thinking", "think")
    )
    thinking_token_budget: int = Field(-1, ge=-1, lt=2**31)
    verbosity: Literal["low", "medium", "high"] | None = None
    documents: list[dict[str, Any]] = []
    add_special_tokens: bool = False
    functions: list[Definition] = []
    function_call: Literal["none", "auto"] | Definition = "auto"

    def dialogue(self) -> Dialogue:
        if self.functions and self.tools:
            raise invalid("functions", "it cannot be used together with 'tools'")
        declared = self.tools or [WireTool(function=function) for function in self.functions]
        tools = _runnable(declared, "tools")

        messages = []
        for index, turn in enumerate(self.messages):
            messages += recalled(WireMessage.neutral, turn, f"messages[{index}]")

        budget = self.reasoning.max_tokens
        if self.thinking_token_budget >= 0:
            budget = self.thinking_token_budget

        return Dialogue(
            messages=messages,
            tools=tools,
            ending=self._ending(),
            template_kwargs=self._template_variables(),
            thinking_budget=budget,
            documents=self.documents,
            add_special_tokens=self.add_special_tokens,
            tool_choice=self._choice(tools),
        )

    def _template_variables(self) -> dict[str, Any]:
        variables = self.chat_template_kwargs
        if self.verbosity:
            variables = {"verbosity": self.verbosity} | variables
        effort = self.reasoning_effort or self.reasoning.effort
        return template_variables(variables, self.reasoning.thinks, effort)

    def _choice(self, tools: list[Tool]) -> ToolChoice:
        choice = self.tool_choice
        if self.function_call == "none":
            return choose_tools(tools, "none")
        if self.function_call != "auto" and choice.type != "auto":
            leave_out_field("", "tool_choice")
        if isinstance(self.function_call, Definition):
            return choose_tools(tools, "required", [self.function_call.name], parallel=False, param="function_call")

        parallel = self.parallel_tool_calls and not self.functions
        match choice.type:
            case "function" | "custom":
                return choose_tools(tools, "required", [choice.neutral("tool_choice").name], parallel=False)
            case "allowed_tools":
                allowed = choice.allowed_tools
                if allowed is None:
                    raise invalid("tool_choice.allowed_tools", "it is required")
                names = [tool.name for tool in _runnable(allowed.tools, "tool_choice.allowed_tools.tools")]
                return choose_tools(tools, allowed.mode, names, parallel)
            case mode:
                return choose_tools(tools, mode, parallel=parallel)

    def _ending(self) -> Ending:
        if not self.continue_final_message:
            if self.add_generation_prompt is False:
                return "none"
            return "new_turn"
        if self.add_generation_prompt:
            raise invalid("continue_final_message", "it cannot be used with 'add_generation_prompt'")
        if self.messages[-1].role != "assistant":
            raise invalid("continue_final_message", "the last message must be the assistant's")
        return "continue"


def _runnable(tools: list[WireTool], param: str) -> list[Tool]:
    runnable = []
    for index, tool in enumerate(tools):
        if tool.is_hosted:
            without_hosted_tool(tool.type, f"{param}[{index}]")
        else:
            runnable.append(recalled(WireTool.neutral, tool, f"{param}[{index}]"))
    return runnable
