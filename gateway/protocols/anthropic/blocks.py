"""Anthropic's messages and their content blocks."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from gateway.conversation import Message, Piece, ToolCall
from gateway.errors import invalid, unsupported
from gateway.protocols.common.fields import as_parts, unread_kind
from gateway.protocols.common.images import image_at, inline_image, only_texts
from gateway.protocols.common.signed_reasoning import signatures_in
from gateway.protocols.common.wire import WireModel, json_text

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


def _pieces(block: Block, param: str) -> list[Piece]:
    match block.type, block.source:
        case "text", _:
            if block.text is None:
                raise invalid(f"{param}.text", "it is required")
            return [block.text]
        case "tool_reference", _:
            return [f"Tool found: {block.tool_name}"]
        case "document", {"type": "text", "data": str(text)}:
            return [text]
        case "image", {"type": "base64", "data": str(data), "media_type": str(media_type)}:
            return [inline_image(data, media_type, param)]
        case "image", {"type": "url", "url": str(url)}:
            return [image_at(url, param)]
        case "image", _:
            raise invalid(param, "an image's `source` has the type base64, with `data` and `media_type`, or url")
        case "search_result", _:
            return _all_pieces(block.content, f"{param}.content")
        case "compaction", _:
            raise unsupported(param, "This gateway does not support server-side compaction.")
    raise unread_kind(param, block.type)


def _all_pieces(blocks: list[Block], param: str) -> list[Piece]:
    return [piece for index, block in enumerate(blocks) for piece in _pieces(block, f"{param}[{index}]")]


def _result(block: Block, param: str) -> Message:
    pieces = _all_pieces(block.content, f"{param}.content")
    if block.is_error:
        pieces = [f"Error: {pieces[0]}", *pieces[1:]] if pieces and isinstance(pieces[0], str) else ["Error: ", *pieces]
    return Message.of("tool", pieces, tool_call_id=block.tool_use_id)


def system_messages(blocks: list[Block]) -> list[Message]:
    texts = only_texts(_all_pieces(blocks, "system"))
    kept = [text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text for text in texts]
    return [Message("system", text)] if (text := "\n".join(filter(None, kept))) else []


class WireMessage(WireModel):
    role: Literal["system", "user", "assistant"]
    content: Blocks

    def neutral(self, param: str) -> list[Message]:
        """Each tool result is a message of its own, ahead of the text beside it."""
        results, pieces, thoughts, calls = [], [], [], []
        for index, block in enumerate(self.content):
            place = f"{param}.content[{index}]"
            if block.type == "tool_result":
                results.append(_result(block, place))
            elif block.type == "tool_use":
                if block.name is None:
                    raise invalid(f"{place}.name", "it is required")
                calls.append(ToolCall(block.id, block.name, json_text(block.input)))
            elif block.type == "thinking":
                thoughts.append(block.thinking)
            elif not _is_foreign(block.type):
                pieces += _pieces(block, place)
        if results and not (pieces or calls):
            return results
        reasoning = "\n".join(filter(None, thoughts)) or None
        signatures = "".join(signatures_in(block.signature) for block in self.content)
        content = pieces if self.role == "user" else only_texts(pieces)
        return [
            *results,
            Message.of(self.role, content, reasoning=reasoning, tool_calls=tuple(calls), signatures=signatures),
        ]

    @property
    def found_tools(self) -> set[str]:
        return {each.tool_name for block in self.content for each in block.content if each.type == "tool_reference"}
