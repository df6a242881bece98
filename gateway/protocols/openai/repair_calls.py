"""The calls of one Chat choice, whose pieces an upstream may number and name in any way."""

from dataclasses import dataclass, field

from gateway.conversation import Json
from gateway.protocols.upstream.calls import CallArguments, CallIds, arguments_text
from gateway.sse.payloads import Payload, count_at, is_whole_object, object_at, text_at


@dataclass(slots=True)
class Call:
    index: int
    given_id: str
    is_custom: bool  # its input is free text
    is_legacy: bool = False  # it came as `function_call`, the form that Chat had before tools
    name: str = ""
    arguments: CallArguments = field(default_factory=CallArguments)

    def delta(self, arguments: str) -> Json:
        if self.is_legacy:
            return {"function_call": {"arguments": arguments}}
        return {"tool_calls": [{"index": self.index, "function": {"arguments": arguments}}]}


class Calls:
    def __init__(self, ids: CallIds, tool_names: dict[str, str]) -> None:
        self._ids = ids
        self._tool_names = tool_names
        self._by_index: dict[int | None, Call] = {}
        self._by_id: dict[str, Call] = {}
        self.all: list[Call] = []

    @property
    def of_functions(self) -> list[Call]:
        return [call for call in self.all if not call.is_custom]

    def repair(self, piece: Json, payload: Payload) -> None:
        """Some upstreams give every call index 0, or none. Others repeat its id and name, which SDKs would join."""
        function = object_at(piece, "function")
        named = function or object_at(piece, "custom")
        index = count_at(piece, "index")
        id = text_at(piece, "id")
        name = text_at(named, "name")
        arguments = arguments_text(function.get("arguments"))
        call = self._continued(index, id, name, arguments)
        if call is None:
            call = self._start(piece, payload)
        else:
            if piece.get("id"):
                payload.set(piece, "id", None)
            if piece.get("type") == "":
                payload.set(piece, "type", None)
        if name and name == call.name:
            payload.set(named, "name", None)
        elif name in self._tool_names:
            payload.set(named, "name", self._tool_names[name])
        call.name = call.name or name
        released = call.arguments.take(arguments)
        if function.get("arguments") is not None:
            payload.set(function, "arguments", released)
        self._by_index[index] = self._by_index[None] = call
        payload.set(piece, "index", call.index)

    def repair_legacy(self, function: Json, payload: Payload) -> None:
        if not self.all:
            self.all.append(Call(0, "", is_custom=False, is_legacy=True, name=text_at(function, "name")))
        if self.all[0].is_legacy and function.get("arguments") is not None:
            payload.set(function, "arguments", self.all[0].arguments.take(arguments_text(function["arguments"])))

    def _start(self, piece: Json, payload: Payload) -> Call:
        call = Call(len(self.all), text_at(piece, "id"), is_custom=bool(object_at(piece, "custom")))
        self.all.append(call)
        if call.given_id:
            self._by_id.setdefault(call.given_id, call)
        payload.set(piece, "id", self._ids.unique(call.given_id))
        payload.set(piece, "type", "custom" if call.is_custom else "function")
        return call

    def _continued(self, index: int | None, id: str, name: str, arguments: str) -> Call | None:
        call = self._by_index.get(index)
        if call is None:
            return None if name else self._by_id.get(id)
        if id and id != call.given_id:
            if id in self._by_id:
                return self._by_id[id]
            if name and call.name:
                return None
        starts_anew = name and call.name and (name != call.name or arguments.lstrip().startswith("{"))
        return None if starts_anew and is_whole_object(call.arguments.pieces) else call
