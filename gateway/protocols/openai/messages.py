"""Chat's messages and tools, as a dialogue. `/tokenize` reads the same fields."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from gateway.conversation import Dialogue, Ending, Message, Piece, Role, Tool, ToolCall, ToolChoice
from gateway.errors import invalid
from gateway.protocols.common.fields import Effort, as_parts, template_variables, unread_kind
from gateway.protocols.common.images import image_at, only_texts
from gateway.protocols.common.signed_reasoning import signatures_in
from gateway.protocols.common.tools import (
    FreeTextFormat,
    JsonText,
    choose_tools,
    free_text_arguments,
    free_text_tool,
)
from gateway.protocols.common.wire import WireModel


class ImageUrl(WireModel):
    url: str
    detail: str | None = None


class Part(WireModel):
    type: str = "text"
    text: str | None = Field(None, validation_alias=AliasChoices("text", "refusal"))
    image_url: (
        Annotated[ImageUrl, BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url)] | None
    ) = None
    detail: str | None = None

    def neutral(self, param: str) -> Piece:
        if self.type in ("image_url", "input_image"):
            if self.image_url is None:
                raise invalid(param, "an image needs `image_url`, since this gateway stores no files")
            return image_at(self.image_url.url, param, self.image_url.detail or self.detail)
        if self.type not in ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text"):
            raise unread_kind(param, self.type)
        if self.text is None:
            raise invalid(f"{param}.text", "it is required")
        return self.text


Parts = Annotated[list[Part], BeforeValidator(as_parts)]


def message_of(role: Role, parts: list[Part], param: str, **others: Any) -> Message:
    pieces = [part.neutral(f"{param}[{index}]") for index, part in enumerate(parts)]
    return Message.of(role, pieces if role in ("user", "tool") else only_texts(pieces), **others)


class Called(WireModel):
    name: str
    arguments: JsonText = "{}"
    input: str | None = None


class WireToolCall(WireModel):
    id: str = ""
    function: Called = Field(validation_alias=AliasChoices("function", "custom"))

    def neutral(self) -> ToolCall:
        called = self.function
        arguments = called.arguments if called.input is None else free_text_arguments(called.input)
        return ToolCall(self.id, called.name, arguments)


class WireMessage(WireModel):
    role: Role
    content: Parts | None = None
    refusal: str = ""
    name: str | None = None
    reasoning: str | None = Field(None, validation_alias=AliasChoices("reasoning", "reasoning_content"))
    reasoning_signature: Any = None
    tool_calls: list[WireToolCall] = []
    tool_call_id: str | None = None

    def neutral(self, param: str) -> Message:
        if self.content is None and self.role != "assistant":
            raise invalid(f"{param}.content", "it is required")
        return message_of(
            self.role,
            self.content or [Part(text=self.refusal)],
            f"{param}.content",
            name=self.name,
            reasoning=self.reasoning or None,
            tool_calls=tuple(call.neutral() for call in self.tool_calls),
            tool_call_id=self.tool_call_id,
            signatures=signatures_in(self.reasoning_signature),
        )


class Definition(WireModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: FreeTextFormat | None = None


class WireTool(WireModel):
    type: str = "function"
    function: Definition | None = Field(None, validation_alias=AliasChoices("function", "custom"))

    def neutral(self, param: str) -> Tool:
        if (tool := self.function) is None:
            raise invalid(f"{param}.{self.type}", "it is required")
        if self.type == "custom":
            return free_text_tool(tool.name, tool.description, tool.format)
        return Tool(tool.name, tool.description, tool.parameters, tool.strict)


class AllowedTools(WireModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[WireTool]


def _as_choice_object(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


class WireToolChoice(WireTool):
    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"] = "function"
    allowed_tools: AllowedTools | None = None


class DialogueFields(WireModel):
    messages: list[WireMessage] = Field(min_length=1)
    tools: list[WireTool] = []
    tool_choice: Annotated[WireToolChoice, BeforeValidator(_as_choice_object)] = WireToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def dialogue(self) -> Dialogue:
        tools = _runnable(self.tools, "tools")
        return Dialogue(
            messages=[message.neutral(f"messages[{index}]") for index, message in enumerate(self.messages)],
            tools=tools,
            ending=self._ending(),
            template_kwargs=template_variables(self.chat_template_kwargs, None, self.reasoning_effort),
            tool_choice=self._choice(tools),
        )

    def _choice(self, tools: list[Tool]) -> ToolChoice:
        choice = self.tool_choice
        match choice.type:
            case "function" | "custom":
                return choose_tools(tools, "required", [choice.neutral("tool_choice").name], parallel=False)
            case "allowed_tools":
                if (allowed := choice.allowed_tools) is None:
                    raise invalid("tool_choice.allowed_tools", "it is required")
                names = [tool.name for tool in _runnable(allowed.tools, "tool_choice.allowed_tools.tools")]
                return choose_tools(tools, allowed.mode, names, self.parallel_tool_calls)
            case mode:
                return choose_tools(tools, mode, parallel=self.parallel_tool_calls)

    def _ending(self) -> Ending:
        if not self.continue_final_message:
            return "none" if self.add_generation_prompt is False else "new_turn"
        if self.add_generation_prompt:
            raise invalid("continue_final_message", "it cannot be used with 'add_generation_prompt'")
        if self.messages[-1].role != "assistant":
            raise invalid("continue_final_message", "the last message must be the assistant's")
        return "continue"


def _runnable(tools: list[WireTool], param: str) -> list[Tool]:
    """Any other type is a hosted tool."""
    return [
        tool.neutral(f"{param}[{index}]") for index, tool in enumerate(tools) if tool.type in ("function", "custom")
    ]
