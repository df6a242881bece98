"""The calls of one Chat choice, whose pieces an upstream may number and name in any way."""

from dataclasses import dataclass

from gateway.conversation import Json
from gateway.protocols.upstream.calls import CallArguments, CallIds, arguments_text, rename_arguments
from gateway.protocols.upstream.plan import RelayPlan
from gateway.sse.payloads import Payload, count_at, is_whole_object, malformed, object_at, text_at


@dataclass(slots=True)
class Call:
    index: int
    given_id: str
    is_custom: bool  # its input is free text
    arguments: CallArguments
    is_legacy: bool = False  # it came as `function_call`, the form that Chat had before tools

    @property
    def name(self) -> str:
        return self.arguments.name

    def take_name(self, named: Json, payload: Payload) -> None:
        """A name may come in pieces, or again in every chunk. SDKs join all that they get."""
        name = text_at(named, "name")
        if name and name == self.name:
            payload.set(named, "name", None)
        elif name and self.name and not self.arguments.is_blank:
            raise malformed("a tool call changed its name")
        else:
            self.arguments.name += name

    def delta(self, arguments: str) -> Json:
        if self.is_legacy:
            return {"function_call": {"arguments": arguments}}
        return {"tool_calls": [{"index": self.index, "function": {"arguments": arguments}}]}


class Calls:
    def __init__(self, ids: CallIds, plan: RelayPlan) -> None:
        self._ids = ids
        self._plan = plan
        self._by_index: dict[int | None, Call] = {}
        self._by_id: dict[str, Call] = {}
        self.all: list[Call] = []

    @property
    def of_functions(self) -> list[Call]:
        return [call for call in self.all if not call.is_custom]

    def repair(self, piece: Json, payload: Payload) -> None:
        """Some upstreams give every call index 0, or none. Others repeat its id and name, which SDKs would join."""
        function = object_at(piece, "function")
        rename_arguments(payload, function, "arguments")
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
        call.take_name(named, payload)
        if text_at(named, "name") in self._plan.tool_names:
            payload.set(named, "name", self._plan.tool_names[name])
        released = call.arguments.take(arguments)
        if function.get("arguments") is not None:
            payload.set(function, "arguments", released)
        self._by_index[index] = self._by_index[None] = call
        payload.set(piece, "index", call.index)

    def repair_legacy(self, function: Json, payload: Payload) -> None:
        if not self.all:
            self.all.append(Call(0, "", is_custom=False, arguments=CallArguments(self._plan), is_legacy=True))
        if not self.all[0].is_legacy:
            return
        self.all[0].take_name(function, payload)
        rename_arguments(payload, function, "arguments")
        if function.get("arguments") is not None:
            payload.set(function, "arguments", self.all[0].arguments.take(arguments_text(function["arguments"])))

    def _start(self, piece: Json, payload: Payload) -> Call:
        is_custom = bool(object_at(piece, "custom"))
        call = Call(len(self.all), text_at(piece, "id"), is_custom, CallArguments(self._plan))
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
