"""A Responses request's input items, as messages."""

from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import BeforeValidator

from gateway.conversation import Message, Tool, ToolCall, qualified
from gateway.errors import GatewayError, invalid, unsupported
from gateway.protocols.common.signed_reasoning import signatures_in
from gateway.protocols.common.tools import JsonText, free_text_arguments
from gateway.protocols.common.wire import WireModel
from gateway.protocols.openai.messages import Parts, message_of
from gateway.protocols.responses.tools import TOOL_SEARCH, WireTool, runnable

# What hosted tools left in a history that began elsewhere. No model here was offered them.
_HOSTED = {"web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_list_tools"}


def no_compaction(param: str) -> GatewayError:
    return unsupported(
        param, "This gateway does not support server-side compaction: have the client summarize the history."
    )


def as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def type_of(item: dict[str, Any]) -> Any:
    return item.get("type") or ("item_reference" if item.get("id") and not item.get("role") else "message")


def _typed(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    return {"type": kind} if isinstance(kind := type_of(item), str) and kind in _HOSTED else item | {"type": kind}


class _Item(WireModel):
    type: str
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts | None = None
    summary: Parts = []
    encrypted_content: Any = None
    call_id: str = ""
    name: str | None = None
    namespace: str | None = None
    arguments: JsonText = "{}"
    input: str = ""
    output: Parts = []
    tools: list[WireTool] = []


Items = Annotated[list[Annotated[_Item, BeforeValidator(_typed)]], BeforeValidator(as_items)]


def read_items(items: list[_Item]) -> tuple[list[Message], list[Tool]]:
    """The messages, and the tools that items bring."""
    messages: list[Message] = []
    tools: list[Tool] = []
    for index, item in enumerate(items):
        param = f"input[{index}]"
        brought = list(runnable(item.tools, f"{param}.tools"))
        tools += brought
        if item.type in _HOSTED or item.type == "additional_tools":
            continue
        message = _message(item, param, brought)
        if message == Message("assistant", ""):
            continue
        if messages and _is_same_turn(messages[-1], message):
            last = messages[-1]
            text = "\n".join(filter(None, [last.text, message.text]))
            calls, signatures = last.tool_calls + message.tool_calls, last.signatures + message.signatures
            messages[-1] = replace(last, text=text, tool_calls=calls, signatures=signatures)
        else:
            messages.append(message)
    return messages, tools


def _is_same_turn(last: Message, message: Message) -> bool:
    """A turn is several items: reasoning, then text and calls."""
    is_second_text = last.text and message.text and not last.tool_calls
    return last.role == message.role == "assistant" and not message.reasoning and not is_second_text


def _message(item: _Item, param: str, tools: list[Tool]) -> Message:
    match item.type:
        case "message":
            if item.role is None or item.content is None:
                raise invalid(f"{param}.{'content' if item.role else 'role'}", "it is required")
            return message_of(item.role, item.content, f"{param}.content")
        case "reasoning":
            reasoning = message_of("assistant", item.content or item.summary, f"{param}.content").text or None
            return Message("assistant", "", reasoning=reasoning, signatures=signatures_in(item.encrypted_content))
        case "function_call" | "custom_tool_call":
            if item.name is None:
                raise invalid(f"{param}.name", "it is required")
            arguments = item.arguments if item.type == "function_call" else free_text_arguments(item.input)
            call = ToolCall(item.call_id, qualified(item.name, item.namespace), arguments)
            return Message("assistant", "", tool_calls=(call,))
        case "tool_search_call":
            return Message("assistant", "", tool_calls=(ToolCall(item.call_id, TOOL_SEARCH, item.arguments),))
        case "function_call_output" | "custom_tool_call_output":
            return message_of("tool", item.output, f"{param}.output", tool_call_id=item.call_id)
        case "tool_search_output":
            found = ", ".join(tool.full_name for tool in tools) or "none"
            return Message("tool", f"Tools found: {found}", tool_call_id=item.call_id)
        case "compaction" | "compaction_trigger":
            raise no_compaction(param)
        case "item_reference":
            raise unsupported(param, "An item_reference needs stored responses.")
    raise unsupported(f"{param}.type", f"Items of type '{item.type[:40]}' are not supported.")
