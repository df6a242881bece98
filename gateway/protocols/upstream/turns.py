"""Reshapes a history that is already in the upstream's protocol, and keeps every field that raygate does not know."""

from typing import Any, get_args

from gateway.conversation import Image, Message, Piece, Role, ToolCall
from gateway.preprocess.history import Abilities, reshape
from gateway.sse.payloads import objects_at, text_at


def reshaped(turns: list[Any], can: Abilities, text_type: str = "text") -> list[Any]:
    """Each turn becomes a message whose `name` is its place. What is not plain text stands in it as an image."""
    others: list[Any] = []

    def held(value: Any) -> str:
        others.append(value)
        return str(len(others) - 1)

    def piece_of(part: Any) -> Piece:
        is_text = isinstance(part, dict) and part.keys() == {"type", "text"} and part["type"] == text_type
        return text_at(part, "text") if is_text else Image(held(part))

    def message_of(turn: Any) -> Message:
        role: Any = text_at(turn, "role")
        if role not in get_args(Role):
            return Message("assistant", "an item that is no message", name=held(turn))
        content = turn.get("content")
        pieces = tuple(map(piece_of, content)) if isinstance(content, list) else ()
        calls = tuple(ToolCall(text_at(each, "id"), "", held(each)) for each in objects_at(turn, "tool_calls"))
        result_of = text_at(turn, "tool_call_id") or None
        return Message(role, text_at(turn, "content"), held(turn), None, calls, result_of, mixed=pieces)

    def turn_of(message: Message) -> Any:
        if message.name is None:
            return {"role": message.role, "content": message.text}
        turn, was = others[int(message.name)], originals[message.name]
        if message == was:
            return turn
        turn = turn | {"role": message.role}
        if message.pieces != was.pieces:
            parts = [
                {"type": text_type, "text": each} if isinstance(each, str) else others[int(each.param)]
                for each in message.mixed
            ]
            turn["content"] = parts or message.text
        if message.tool_calls:
            turn["tool_calls"] = [others[int(each.arguments)] | {"id": each.id} for each in message.tool_calls]
        return turn | {"tool_call_id": message.tool_call_id} if message.tool_call_id else turn

    originals = {message.name: message for message in map(message_of, turns)}
    return [*map(turn_of, reshape([*originals.values()], can))]
