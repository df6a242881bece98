"""A Responses request's input items, as messages."""

from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import BeforeValidator

from gateway.conversation import Json, Message, Role, Tool, ToolCall, qualified
from gateway.errors import GatewayError, invalid, unsupported
from gateway.protocols.common.fields import Parts
from gateway.protocols.common.foreign_parts import pieces_for, read_parts, reasoning_in
from gateway.protocols.common.notes import note, readable, record
from gateway.protocols.common.signed_reasoning import signatures_of
from gateway.protocols.common.tools import JsonText, free_text_arguments
from gateway.protocols.common.wire import WireModel, json_text
from gateway.protocols.responses.compaction import with_summaries
from gateway.protocols.responses.tools import TOOL_SEARCH, WireTool, runnable
from gateway.sse.payloads import text_at

_KNOWN = {
    *("message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
    *("tool_search_call", "tool_search_output", "additional_tools", "item_reference", "compaction_trigger"),
}
# What another provider's servers did, in a history that began there.
_HOSTED = {
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "mcp_call",
    "mcp_list_tools",
    "mcp_approval_request",
}
_HOSTED |= {"program", "program_output"}


def no_compaction(param: str) -> GatewayError:
    return unsupported(param, "Only a running gateway compacts, and only in a request that generates.")


def as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def type_of(item: dict[str, Any]) -> Any:
    return item.get("type") or ("item_reference" if item.get("id") and not item.get("role") else "message")


def _typed(item: Any) -> Any:
    """Any other type of item is read as one of those that are known."""
    if not isinstance(item, dict) or not isinstance(kind := type_of(item), str):
        return item
    if kind in _KNOWN:
        return item | {"type": kind}
    call_id = text_at(item, "call_id") or text_at(item, "id")
    if kind in _HOSTED:
        return _saying("assistant", record(kind, item))
    if kind == "image_generation_call":
        return _saying("assistant", note("a generated image", item.get("revised_prompt")))
    if kind.endswith("_call"):  # of a tool that the client runs, such as the shell
        arguments = {name: item[name] for name in readable(item)}
        return {"type": "function_call", "call_id": call_id, "name": kind.removesuffix("_call"), "arguments": arguments}
    if kind.endswith("_call_output"):
        return {
            "type": "function_call_output",
            "call_id": call_id,
            "output": _output(item.get("output") or item.get("status") or ""),
        }
    if kind in ("mcp_approval_response", "current_time_reminder"):
        return _saying("user", record(kind, item))
    if kind in ("configuration_update", "reasoning_deadline"):
        return _saying("assistant", "")
    return _saying(
        "user", note("a summary of the conversation so far" if kind == "compaction" else f"an item of type {kind}")
    )


def _saying(role: str, text: str) -> Json:
    return {"type": "message", "role": role, "content": text}


def _output(output: Any) -> Any:
    if text_at(output, "type") == "computer_screenshot":
        return output | {"type": "input_image"}
    is_parts = isinstance(output, list) and all(text_at(each, "type").startswith("input_") for each in output)
    return output if isinstance(output, str) or is_parts else json_text(output)


def message_of(role: Role, parts: list[Json], param: str, **others: Any) -> Message:
    read = read_parts(parts, param)
    return Message.of(role, pieces_for(role, read), reasoning=reasoning_in(read), **others)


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


Items = Annotated[
    list[Annotated[_Item, BeforeValidator(_typed)]], BeforeValidator(with_summaries), BeforeValidator(as_items)
]


def read_items(items: list[_Item]) -> tuple[list[Message], list[Tool]]:
    """The messages, and the tools that items bring."""
    messages: list[Message] = []
    tools: list[Tool] = []
    for index, item in enumerate(items):
        param = f"input[{index}]"
        brought = list(runnable(item.tools, f"{param}.tools"))
        tools += brought
        if item.type == "additional_tools" or (item.type == "compaction_trigger" and index + 1 < len(items)):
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
            return Message(
                "assistant", "", reasoning=reasoning, signatures=signatures_of(reasoning, item.encrypted_content)
            )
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
        case "compaction_trigger":
            raise no_compaction(param)
    raise unsupported(param, "An item_reference needs stored responses.")
