"""Anthropic's messages and their content blocks."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from gateway.conversation import Message, ToolCall
from gateway.errors import invalid, unsupported
from gateway.protocols.fields import as_parts, only_text
from gateway.protocols.seals import seals_in
from gateway.protocols.wire import WireModel, to_json

# Claude Code's differs in every conversation, which would keep them from sharing a cached prefix.
_BILLING_HEADER = "x-anthropic-billing-header:"


def _is_foreign(kind: Any) -> bool:
    """What only Anthropic's own servers can read, in a history that began there."""
    return isinstance(kind, str) and (kind in ("redacted_thinking", "server_tool_use") or kind.endswith("_tool_result"))


def _as_blocks(content: Any) -> Any:
    return [{"type": each["type"]} if _is_foreign(each.get("type")) else each for each in as_parts(content)]


class Block(WireModel):
    type: str = "text"
    text: str | None = None
    thinking: str = ""
    signature: Any = None
    id: str = ""
    name: str | None = None
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: "Blocks" = []
    is_error: bool = False
    tool_name: str = ""
    source: Any = None


Blocks = Annotated[list[Block], BeforeValidator(_as_blocks)]
Block.model_rebuild()


def _text(block: Block, param: str) -> str:
    match block.type, block.source:
        case "text", _:
            if block.text is None:
                raise invalid(f"{param}.text", "it is required")
            return block.text
        case "tool_reference", _:
            return f"Tool found: {block.tool_name}"
        case "document", {"type": "text", "data": str(text)}:
            return text
        case "search_result", _:
            return _joined(block.content, f"{param}.content")
        case "compaction", _:
            raise unsupported(param, "This gateway does not compact on the server.")
    raise only_text(param, block.type)


def _joined(blocks: list[Block], param: str) -> str:
    return "\n".join(_text(block, f"{param}[{index}]") for index, block in enumerate(blocks))


def system_messages(blocks: list[Block]) -> list[Message]:
    texts = [_text(block, f"system[{index}]") for index, block in enumerate(blocks)]
    kept = [text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text for text in texts]
    return [Message("system", text)] if (text := "\n".join(filter(None, kept))) else []


class WireMessage(WireModel):
    role: Literal["system", "user", "assistant"]
    content: Blocks

    def neutral(self, param: str) -> list[Message]:
        """Each tool result is a message of its own, ahead of the text beside it."""
        results, texts, thoughts, calls = [], [], [], []
        for index, block in enumerate(self.content):
            place = f"{param}.content[{index}]"
            if block.type == "tool_result":
                text = "Error: " * block.is_error + _joined(block.content, f"{place}.content")
                results.append(Message("tool", text, tool_call_id=block.tool_use_id))
            elif block.type == "tool_use":
                if block.name is None:
                    raise invalid(f"{place}.name", "it is required")
                calls.append(ToolCall(block.id, block.name, to_json(block.input).decode()))
            elif block.type == "thinking":
                thoughts.append(block.thinking)
            elif not _is_foreign(block.type):
                texts.append(_text(block, place))
        if results and not (texts or calls):
            return results
        reasoning = "\n".join(filter(None, thoughts)) or None
        seals = "".join(seals_in(block.signature) for block in self.content)
        return [*results, Message(self.role, "\n".join(texts), None, reasoning, tuple(calls), seals=seals)]

    @property
    def found_tools(self) -> set[str]:
        return {each.tool_name for block in self.content for each in block.content if each.type == "tool_reference"}
