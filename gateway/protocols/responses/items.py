"""This module reads a Responses request's input items as messages."""

from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import BeforeValidator

from gateway.conversation import Json, Message, Role, Tool, ToolCall, qualified
from gateway.errors import GatewayError, invalid, unsupported
from gateway.protocols.common.dropped import leave_out, leave_out_tool
from gateway.protocols.common.fields import Parts
from gateway.protocols.common.foreign_parts import pieces_for, read_parts, reasoning_in
from gateway.protocols.common.known_parts import read_once, recalled
from gateway.protocols.common.notes import noted, readable, record, unreadable
from gateway.protocols.common.signed_reasoning import signatures_in, signatures_of
from gateway.protocols.common.tools import JsonText, free_text_arguments
from gateway.protocols.common.unread import OTHER_MESSAGE_FIELDS, Unread
from gateway.protocols.common.wire import WireModel, json_text
from gateway.protocols.responses.compaction import with_summaries
from gateway.protocols.responses.tools import TOOL_SEARCH, WireTool, runnable
from gateway.protocols.responses.updates import Toolbox, Update
from gateway.sse.payloads import text_at

# Each type of item that is known has these fields read.
_KNOWN = {
    "message": {"role", "content"},
    "reasoning": {"content", "summary", "encrypted_content"},
    "function_call": {"call_id", "name", "namespace", "arguments"},
    "custom_tool_call": {"call_id", "name", "namespace", "input"},
    "tool_search_call": {"call_id", "arguments"},
    "function_call_output": {"call_id", "output", "name", "namespace"},
    "custom_tool_call_output": {"call_id", "output", "name", "namespace"},
    "tool_search_output": {"call_id", "tools"},
    "additional_tools": {"role", "tools"},
    "item_reference": set(),
    "compaction_trigger": set(),
    "configuration_update": {"update"},
}
# These items say what another provider's servers did, in a history that began there.
_HOSTED = {
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "mcp_call",
    "mcp_list_tools",
    "mcp_approval_request",
    "program",
    "program_output",
}


def no_compaction(param: str) -> GatewayError:
    return unsupported(param, "Only a running gateway compacts, and only in a request that generates.")


def as_items(given: Any) -> Any:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    return given


def type_of(item: dict[str, Any]) -> Any:
    if item.get("type"):
        return item["type"]
    if item.get("id") and not item.get("role"):
        return "item_reference"
    return "message"


def _all_typed(items: Any) -> Any:
    if not isinstance(items, list):
        return items
    return [_typed(item, f"input[{index}]") for index, item in enumerate(items)]


def _typed(item: Any, param: str) -> Any:
    """Return an item as one of the types that are known, whatever type it has."""
    if not isinstance(item, dict):
        return item
    kind = type_of(item)
    if not isinstance(kind, str):
        return item
    if kind == "configuration_update":
        return {"type": kind, "update": Update.read(item, param)}
    if kind in _KNOWN:
        return item | {"type": kind}

    call_id = text_at(item, "call_id") or text_at(item, "id")
    if kind in _HOSTED:
        return _saying("assistant", record(kind, item, param))
    if kind == "image_generation_call":
        return _saying("assistant", noted(unreadable("a generated image", param, item.get("revised_prompt"))))
    if kind.endswith("_call"):  # of a tool that the client runs, such as the shell
        arguments = readable(item, param)
        return {"type": "function_call", "call_id": call_id, "name": kind.removesuffix("_call"), "arguments": arguments}
    if kind.endswith("_call_output"):
        return _as_result(item, call_id)
    if kind in ("mcp_approval_response", "current_time_reminder"):
        return _saying("user", record(kind, item, param))
    if kind == "reasoning_deadline":
        leave_out(param)
        return _saying("assistant", "")
    what = "a summary of the conversation so far" if kind == "compaction" else f"an item of type {kind}"
    return _saying("user", noted(unreadable(what, param)))


def _as_result(item: Json, call_id: str) -> Json:
    status = text_at(item, "status")
    output = _output(item.get("output") or status)
    if status == "failed" and isinstance(output, str) and output != status:
        output = f"Error: {output}"
    return item | {"type": "function_call_output", "call_id": call_id, "output": output, "status": None}


def _saying(role: str, text: str) -> Json:
    return {"type": "message", "role": role, "content": text}


def _output(output: Any) -> Any:
    if text_at(output, "type") == "computer_screenshot":
        return output | {"type": "input_image"}
    if isinstance(output, dict) and output.keys() & {"frames", "audio"}:
        return {"type": "video"}
    is_parts = isinstance(output, list) and all(text_at(part, "type").startswith("input_") for part in output)
    if is_parts or isinstance(output, str):
        return output
    return json_text(output)


def message_of(role: Role, parts: list[Json], param: str, **others: Any) -> Message:
    read = read_parts(parts, param)
    return Message.of(role, pieces_for(role, read), reasoning=reasoning_in(read), **others)


class _Item(WireModel):
    is_message = True
    unread = Unread(
        no_effect=["id", "status", "execution", "parsed_arguments", "created_by"],
        usual={"async": (False,), "caller": ({"type": "direct"},), "phase": ("final_answer",)},
        refused=OTHER_MESSAGE_FIELDS,
    )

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
    update: Update | None = None

    def account_for(self, param: str) -> None:
        if self.update and self.type == "configuration_update":
            self.update.account_for(param)
            return
        super().account_for(param)
        self.account_for_unused(param, *(_FIELDS - _KNOWN[self.type]))


_FIELDS = _Item.model_fields.keys() - {"type"}
Items = Annotated[
    list[_Item],
    read_once("responses.input"),
    BeforeValidator(_all_typed),
    BeforeValidator(with_summaries),
    BeforeValidator(as_items),
]


def _tools_in(item: _Item, param: str) -> list[Tool]:
    if item.type == "additional_tools":
        return list(runnable(item.tools, param))
    if item.type != "tool_search_output":
        return []
    # A search's result stays in the history, so none of its tools may be refused.
    for tool in item.tools:
        if tool.is_hosted:
            leave_out_tool(tool.type, param)
    return list(runnable([tool for tool in item.tools if not tool.is_hosted], param))


def read_items(items: list[_Item], toolbox: Toolbox) -> list[Message]:
    """Return the messages. The tools that items bring or take away are changed in `toolbox`."""
    messages: list[Message] = []
    for index, item in enumerate(items):
        param = f"input[{index}]"
        if item.type == "configuration_update" and item.update:
            toolbox.update(item.update.tools, f"{param}.tools")
            continue
        brought = _tools_in(item, f"{param}.tools")
        toolbox.bring(brought, f"{param}.tools")
        is_old_trigger = item.type == "compaction_trigger" and index + 1 < len(items)
        if item.type == "additional_tools" or is_old_trigger:
            continue

        message = recalled(_message, item, param, brought)
        if message == Message("assistant", ""):
            continue
        if messages and _is_same_turn(messages[-1], message):
            messages[-1] = _joined(messages[-1], message)
        else:
            messages.append(message)
    return messages


def _joined(turn: Message, message: Message) -> Message:
    return replace(
        turn,
        text="\n".join(filter(None, [turn.text, message.text])),
        tool_calls=turn.tool_calls + message.tool_calls,
        signatures=turn.signatures + message.signatures,
    )


def _is_same_turn(last: Message, message: Message) -> bool:
    """Return whether a message continues the last. A turn is several items: reasoning, then text and calls."""
    is_second_text = last.text and message.text and not last.tool_calls
    return last.role == message.role == "assistant" and not message.reasoning and not is_second_text


def _message(item: _Item, param: str, tools: list[Tool]) -> Message:
    match item.type:
        case "message":
            if item.role is None:
                raise invalid(f"{param}.role", "it is required")
            if item.content is None:
                raise invalid(f"{param}.content", "it is required")
            return message_of(item.role, item.content, f"{param}.content")
        case "reasoning":
            reasoning = message_of("assistant", item.content or item.summary, f"{param}.content").text or None
            if item.encrypted_content and not item.content and not signatures_in(item.encrypted_content):
                leave_out(f"{param}.encrypted_content")
            signatures = signatures_of(reasoning, item.encrypted_content)
            return Message("assistant", "", reasoning=reasoning, signatures=signatures)
        case "function_call" | "custom_tool_call":
            if item.name is None:
                raise invalid(f"{param}.name", "it is required")
            arguments = item.arguments if item.type == "function_call" else free_text_arguments(item.input)
            call = ToolCall(item.call_id, qualified(item.name, item.namespace), arguments)
            return Message("assistant", "", tool_calls=(call,))
        case "tool_search_call":
            return Message("assistant", "", tool_calls=(ToolCall(item.call_id, TOOL_SEARCH, item.arguments),))
        case "function_call_output" | "custom_tool_call_output":
            name = None
            if item.name and not item.call_id:  # nothing else says whose result it is
                name = qualified(item.name, item.namespace)
            return message_of("tool", item.output, f"{param}.output", tool_call_id=item.call_id, name=name)
        case "tool_search_output":
            found = ", ".join(tool.full_name for tool in tools) or "none"
            return Message("tool", f"Tools found: {found}", tool_call_id=item.call_id)
        case "compaction_trigger":
            raise no_compaction(param)
    raise unsupported(param, "An item_reference needs stored responses.")
