"""Anthropic's messages and their content blocks."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from gateway.conversation import Json, Message, Piece, ToolCall
from gateway.errors import invalid
from gateway.protocols.common.fields import Parts
from gateway.protocols.common.foreign_parts import Thought, pieces_for, read_part, read_parts, reasoning_in
from gateway.protocols.common.notes import note
from gateway.protocols.common.signed_reasoning import signatures_of
from gateway.protocols.common.wire import WireModel, json_text
from gateway.sse.payloads import object_at, objects_at, text_at

# Claude Code's differs in every conversation, which would keep them from sharing a cached prefix.
_BILLING_HEADER = "x-anthropic-billing-header:"
_CHANGES = {"tool_addition": "Tool added", "tool_removal": "Tool removed"}


def system_messages(blocks: list[Json]) -> list[Message]:
    texts = map(str, pieces_for("system", read_parts(blocks, "system")))
    kept = [text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text for text in texts]
    return [Message("system", text)] if (text := "\n".join(filter(None, kept))) else []


def read_blocks(role: Any, blocks: list[Json], param: str) -> list[Message]:
    """Each tool result is a message of its own, ahead of the text beside it."""
    results, calls = [], []
    read: list[Piece | Thought] = []
    for index, block in enumerate(blocks):
        place = f"{param}[{index}]"
        match block.get("type"):
            case "tool_result":
                results.append(_result(block, place))
            case "tool_use":
                calls.append(_call(block, place))
            case "tool_addition" | "tool_removal" as kind:
                read.append(f"{_CHANGES[kind]}: {_changed_tool(block)}")
            case "compaction":
                read.append(text_at(block, "content") or note("a summary of the conversation so far"))
            case _:
                read += read_part(block, place)
    if results and not (read or calls):
        return results
    signatures = signatures_of(reasoning_in(read), *(block.get("signature") for block in blocks))
    others = {"reasoning": reasoning_in(read), "tool_calls": tuple(calls), "signatures": signatures}
    return [*results, Message.of(role, pieces_for(role, read), **others)]  # type: ignore[arg-type]


def _call(block: Json, param: str) -> ToolCall:
    if not isinstance(name := block.get("name"), str):
        raise invalid(f"{param}.name", "it is required")
    return ToolCall(text_at(block, "id"), name, json_text(object_at(block, "input")))


def _result(block: Json, param: str) -> Message:
    pieces = pieces_for("tool", read_parts(block.get("content"), f"{param}.content"))
    if block.get("is_error"):
        pieces = [f"Error: {pieces[0]}", *pieces[1:]] if pieces and isinstance(pieces[0], str) else ["Error: ", *pieces]
    return Message.of("tool", pieces, tool_call_id=text_at(block, "tool_use_id"))


def _changed_tool(change: Json) -> str:
    tool = object_at(change, "tool")
    return text_at(tool, "name") or text_at(object_at(tool, "definition"), "name") or text_at(tool, "server_name")


class WireMessage(WireModel):
    role: Annotated[
        Literal["system", "user", "assistant"], BeforeValidator(lambda role: "system" if role == "developer" else role)
    ]
    content: Parts

    @property
    def is_summary(self) -> bool:
        """It stands for all the messages before it."""
        return any(block.get("type") == "compaction" and text_at(block, "content") for block in self.content)


class ToolChanges:
    """What a history says of its tools."""

    def __init__(self, messages: list[WireMessage]) -> None:
        self.found: set[str] = set()  # by a search, or added
        self.removed: set[str] = set()
        self.defined: dict[str, Json] = {}
        for block in (block for message in messages for block in message.content):
            results = [*objects_at(block, "content"), *objects_at(object_at(block, "content"), "tool_references")]
            self.found |= {text_at(each, "tool_name") for each in results if each.get("type") == "tool_reference"}
            for change in [block, *objects_at(block, "tool_changes")]:
                self._take(change)

    def _take(self, change: Json) -> None:
        if change.get("type") == "tool_removal":
            self.removed.add(_changed_tool(change))
        elif change.get("type") == "tool_addition":
            self.found.add(name := _changed_tool(change))
            self.removed.discard(name)
            if definition := object_at(object_at(change, "tool"), "definition"):
                self.defined[name] = definition
