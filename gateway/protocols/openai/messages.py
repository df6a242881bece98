"""Chat's messages and tools, as a dialogue. `/tokenize` reads the same fields."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from gateway.conversation import Dialogue, Message, Role, Tool, ToolCall
from gateway.errors import invalid, unsupported
from gateway.protocols.wire import WireModel, to_json


def _as_parts(content: Any) -> Any:
    parts = content if isinstance(content, list) else [content]
    if not all(isinstance(part, str | dict) for part in parts):
        raise ValueError("it should be a string or a list of parts")
    return [{"text": part} if isinstance(part, str) else part for part in parts]


def _as_json_text(arguments: Any) -> Any:
    return to_json(arguments).decode() if isinstance(arguments, dict) else arguments


class Part(WireModel):
    type: str = "text"
    text: str | None = Field(None, validation_alias=AliasChoices("text", "refusal"))


class CalledFunction(WireModel):
    name: str
    arguments: Annotated[str, BeforeValidator(_as_json_text)] = "{}"


class WireToolCall(WireModel):
    id: str = ""
    function: CalledFunction


class WireMessage(WireModel):
    role: Role
    content: Annotated[list[Part], BeforeValidator(_as_parts)] | None = None
    refusal: str = ""
    name: str | None = None
    reasoning: str | None = Field(None, validation_alias=AliasChoices("reasoning", "reasoning_content"))
    tool_calls: list[WireToolCall] = []
    tool_call_id: str | None = None

    def neutral(self, param: str) -> Message:
        if self.content is None and self.role != "assistant":
            raise invalid(f"{param}.content", "it is required")
        texts = []
        for index, part in enumerate(self.content or ()):
            if part.type not in ("text", "input_text", "output_text", "refusal"):
                raise unsupported(f"{param}.content[{index}]", f"Only text is read, not '{part.type[:40]}'.")
            if part.text is None:
                raise invalid(f"{param}.content[{index}].text", "it is required")
            texts.append(part.text)
        calls = tuple(ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls)
        text = "\n".join(texts) or self.refusal
        return Message(self.role, text, self.name, self.reasoning, calls, self.tool_call_id)


class Function(WireModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class WireTool(WireModel):
    type: Literal["function"] = "function"
    function: Function


class DialogueFields(WireModel):
    messages: list[WireMessage] = Field(min_length=1)
    tools: list[WireTool] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def dialogue(self) -> Dialogue:
        return Dialogue(
            messages=[message.neutral(f"messages[{index}]") for index, message in enumerate(self.messages)],
            tools=[Tool(t.function.name, t.function.description, t.function.parameters) for t in self.tools],
            ending=self._ending(),
            template_kwargs=self.chat_template_kwargs,
        )

    def _ending(self) -> Literal["new_turn", "continue", "none"]:
        if not self.continue_final_message:
            return "none" if self.add_generation_prompt is False else "new_turn"
        if self.add_generation_prompt:
            raise invalid("continue_final_message", "it does not go with 'add_generation_prompt'")
        if self.messages[-1].role != "assistant":
            raise invalid("continue_final_message", "the last message must be the assistant's")
        return "continue"
