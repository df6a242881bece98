"""This module reads Anthropic's messages and their content blocks."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from gateway.conversation import Json, Message, Piece, ToolCall
from gateway.errors import invalid
from gateway.protocols.common.fields import Effort, Parts
from gateway.protocols.common.foreign_parts import (
    ReasoningPart,
    account_for_rest,
    pieces_for,
    read_part,
    read_parts,
    reasoning_in,
)
from gateway.protocols.common.known_parts import recalled
from gateway.protocols.common.notes import noted, unreadable
from gateway.protocols.common.signed_reasoning import signatures_of
from gateway.protocols.common.tools import as_json_text
from gateway.protocols.common.unread import OTHER_MESSAGE_FIELDS, Unread
from gateway.protocols.common.wire import WireModel
from gateway.sse.payloads import object_at, objects_at, text_at

# Claude Code's billing header differs in every conversation, which would keep them from sharing a cached prefix.
_BILLING_HEADER = "x-anthropic-billing-header:"
_CHANGES = {"tool_addition": "Tool added", "tool_removal": "Tool removed"}


def system_messages(blocks: list[Json]) -> list[Message]:
    texts = []
    for piece in pieces_for("system", read_parts(blocks, "system")):
        text = str(piece)
        if text.startswith(_BILLING_HEADER):
            text = text.partition("\n")[2]
        if text:
            texts.append(text)
    if not texts:
        return []
    return [Message("system", "\n".join(texts))]


def read_blocks(role: Any, blocks: list[Json], param: str) -> list[Message]:
    """Read one turn's blocks. Each tool result is a message of its own, ahead of the text beside it."""
    results = []
    calls = []
    read: list[Piece | ReasoningPart] = []
    for index, block in enumerate(blocks):
        place = f"{param}[{index}]"
        match block.get("type"):
            case "tool_result":
                results.append(_result(block, place))
            case "tool_use" if role == "assistant":
                calls.append(_call(block, place))
            case "tool_addition" | "tool_removal" as kind:
                account_for_rest(block, place, "tool")
                account_for_rest(object_at(block, "tool"), f"{place}.tool", "name", "definition")
                read.append(f"{_CHANGES[kind]}: {_changed_tool(block)}")
            case "compaction":
                read.append(_summary(block, place))
            case _:
                read += read_part(block, place)
    if results and not (read or calls):
        return results

    reasoning = reasoning_in(read)
    signatures = signatures_of(reasoning, *(block.get("signature") for block in blocks))
    pieces = pieces_for(role, read)
    message = Message.of(role, pieces, reasoning=reasoning, tool_calls=tuple(calls), signatures=signatures)
    return [*results, message]


def _call(block: Json, param: str) -> ToolCall:
    name = block.get("name")
    if not isinstance(name, str):
        raise invalid(f"{param}.name", "it is required")
    account_for_rest(block, param, "name", "input")
    return ToolCall(text_at(block, "id"), name, as_json_text(block.get("input", {})))


def _summary(block: Json, param: str) -> str:
    account_for_rest(block, param, "content", "encrypted_content", "signature", "tool_changes")
    return text_at(block, "content") or noted(unreadable("a summary of the conversation so far", param))


def _result(block: Json, param: str) -> Message:
    pieces = pieces_for("tool", read_parts(block.get("content"), f"{param}.content"))
    has_failed = block.get("status") == "failed"
    if has_failed:
        block = block | {"status": None}
    account_for_rest(block, param, "tool_use_id", "content", "is_error")
    if has_failed or block.get("is_error"):
        pieces = _as_error(pieces)
    return Message.of("tool", pieces, tool_call_id=text_at(block, "tool_use_id"))


def _as_error(pieces: list[Piece]) -> list[Piece]:
    if pieces and isinstance(pieces[0], str):
        return [f"Error: {pieces[0]}", *pieces[1:]]
    return ["Error: ", *pieces]


def _changed_tool(change: Json) -> str:
    tool = object_at(change, "tool")
    return text_at(tool, "name") or text_at(object_at(tool, "definition"), "name") or text_at(tool, "server_name")


def _developer_as_system(role: Any) -> Any:
    if role == "developer":
        return "system"
    return role


class TurnConfig(WireModel):
    effort: Effort | None = None


class WireMessage(WireModel):
    is_message = True
    # A client may send a reply back as it came.
    unread = Unread(
        no_effect=["id", "type", "model", "stop_reason", "stop_sequence", "usage", "cache_control"],
        refused=OTHER_MESSAGE_FIELDS,
    )

    role: Annotated[Literal["system", "user", "assistant"], BeforeValidator(_developer_as_system)]
    content: Parts | None = None
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: TurnConfig = TurnConfig()

    @property
    def blocks(self) -> list[Json]:
        return self.content or []

    def neutral(self, param: str) -> list[Message]:
        if self.content is not None:
            return read_blocks(self.role, self.content, f"{param}.content")
        if self.output_config.effort is None:
            raise invalid(f"{param}.content", "it is required")
        return []


def is_summary(message: WireMessage) -> bool:
    """Return whether a message has a summary, which stands for all the messages before it."""
    return any(block.get("type") == "compaction" and text_at(block, "content") for block in message.blocks)


def _notes_on_tools(message: WireMessage) -> list[Json]:
    """Return each tool in a message that a search has found, and each that it adds or removes."""
    notes = []
    for block in message.blocks:
        results = objects_at(block, "content") + objects_at(object_at(block, "content"), "tool_references")
        notes += [result for result in results if result.get("type") == "tool_reference"]
        changes = [block, *objects_at(block, "tool_changes")]
        notes += [change for change in changes if text_at(change, "type") in _CHANGES]
    return notes


class ToolChanges:
    """This gathers what a history says of its tools."""

    def __init__(self, messages: list[WireMessage]) -> None:
        self.found: set[str] = set()  # by a search, or added
        self.removed: set[str] = set()
        self.defined: dict[str, Json] = {}
        for message in messages:
            for note in recalled(_notes_on_tools, message):
                self._take(note)

    def _take(self, change: Json) -> None:
        if change["type"] == "tool_reference":
            self.found.add(text_at(change, "tool_name"))
        elif change["type"] == "tool_removal":
            self.removed.add(_changed_tool(change))
        else:
            name = _changed_tool(change)
            self.found.add(name)
            self.removed.discard(name)
            definition = object_at(object_at(change, "tool"), "definition")
            if definition:
                self.defined[name] = definition
