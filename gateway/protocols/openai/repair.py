"""Chat and Completions."""

from dataclasses import dataclass, field
from typing import Any

from gateway.conversation import Json
from gateway.protocols.upstream.errors import cut_off
from gateway.protocols.upstream.plan import RelayPlan
from gateway.protocols.upstream.repair import Repair
from gateway.sse.payloads import Payload, count_at, dump, is_whole_object, object_at, objects_at, text_at

_HEAD = ("id", "object", "created", "model")


@dataclass(slots=True)
class _Call:
    index: int
    given_id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class _Choice:
    def __init__(self, id_prefix: str) -> None:
        self._id_prefix = id_prefix
        self._by_index: dict[int | None, _Call] = {}
        self._by_id: dict[str, _Call] = {}
        self.calls: list[_Call] = []
        self.has_role = False
        self.is_finished = False

    def repair_call(self, piece: Json, payload: Payload) -> None:
        """Some upstreams give every call index 0, or none. Others repeat its id and name, which SDKs would join."""
        function = object_at(piece, "function")
        if isinstance(function.get("arguments"), dict):
            payload.set(function, "arguments", dump(function["arguments"]).decode())
        index, id = count_at(piece, "index"), text_at(piece, "id")
        name, arguments = text_at(function or object_at(piece, "custom"), "name"), text_at(function, "arguments")
        if (call := self._continued(index, id, name, arguments)) is None:
            self.calls.append(call := _Call(len(self.calls), id))
            if not id or self._by_id.setdefault(id, call) is not call:
                payload.set(piece, "id", f"{self._id_prefix}{call.index:02x}")
            if function and not piece.get("type"):
                payload.set(piece, "type", "function")
        else:
            if id:
                payload.set(piece, "id", None)
            if name == call.name != "" and function:
                payload.set(function, "name", None)
        call.name = call.name or name
        call.arguments.append(arguments)
        self._by_index[index] = self._by_index[None] = call
        payload.set(piece, "index", call.index)

    def _continued(self, index: int | None, id: str, name: str, arguments: str) -> _Call | None:
        call = self._by_index.get(index)
        if call is None:
            return None if name else self._by_id.get(id)
        if id and id != call.given_id:
            if id in self._by_id:
                return self._by_id[id]
            if name and call.name:
                return None
        starts_anew = name and call.name and (name != call.name or arguments.lstrip().startswith("{"))
        return None if starts_anew and is_whole_object(call.arguments) else call


class ChatRepair(Repair):
    def __init__(self, plan: RelayPlan) -> None:
        super().__init__(plan)
        self._choices: dict[int, _Choice] = {}
        self._last: Json = {}
        self._early_usage: list[Payload] = []  # it must follow the finish reason, which may be ours to supply

    def close(self, said_done: bool) -> list[Payload]:
        unfinished = {index: choice for index, choice in self._choices.items() if not choice.is_finished}
        is_short = unfinished or len(self._choices) < self._plan.reply.choices
        calls = [call.arguments for choice in unfinished.values() for call in choice.calls if any(call.arguments)]
        if not self._choices or (is_short and not said_done) or not all(map(is_whole_object, calls)):
            raise cut_off()
        self.is_over = True
        head = {name: self._last[name] for name in _HEAD if name in self._last}
        blank: Json = {"text": ""} if self._plan.operation == "completions" else {"delta": {}}
        endings = [{"index": index, **blank, "finish_reason": "stop"} for index in unfinished]
        return (self._repair_event(Payload(head | {"choices": endings})) if endings else []) + self._early_usage

    def may_repeat(self, taken: Payload) -> bool:
        deltas = (object_at(choice, "delta") for choice in objects_at(taken.value, "choices"))
        is_plain = not any(delta.get("tool_calls") or delta.get("role") for delta in deltas)
        return self.has_output and is_plain and not object_at(taken.value, "usage")

    def repair_body(self, body: Payload) -> None:
        _repair_usage(body)
        for choice in objects_at(body.value, "choices"):
            if choice.get("finish_reason", "") is None:
                raise cut_off()
            if choice.get("finish_reason") == "":
                body.set(choice, "finish_reason", "stop")
            if choice.get("finish_reason") == "stop" and objects_at(object_at(choice, "message"), "tool_calls"):
                body.set(choice, "finish_reason", "tool_calls")

    def as_stream(self, body: Any) -> list[Any]:
        if not (choices := objects_at(body, "choices")):
            raise cut_off()
        for choice in choices:
            if choice.get("finish_reason") == "":
                choice["finish_reason"] = "stop"
        if self._plan.operation == "chat":
            body["object"] = "chat.completion.chunk"
            for choice in choices:
                choice["delta"] = choice.pop("message", {})
                for index, call in enumerate(objects_at(choice["delta"], "tool_calls")):
                    call["index"] = index
        return [body]

    def _repair_event(self, payload: Payload) -> list[Payload]:
        value = payload.value
        if not isinstance(value, dict) or not ("choices" in value or "usage" in value):
            self.has_output = True
            return [payload]
        if value.get("usage"):
            _repair_usage(payload)
        if value.get("choices") is None:
            payload.set(value, "choices", [])
        if value.get("usage") and not value["choices"]:
            return self._take_usage(payload)
        for choice in objects_at(value, "choices"):
            self._last = value
            self._repair_choice(choice, payload)
        return [payload]

    def _take_usage(self, payload: Payload) -> list[Payload]:
        chunk = [] if self._plan.hides_usage else [payload]
        is_early = not all(choice.is_finished for choice in self._choices.values())
        self._early_usage = chunk if is_early else []
        return [] if is_early else chunk

    def _repair_choice(self, choice: Json, payload: Payload) -> None:
        if (index := count_at(choice, "index")) is None:
            payload.set(choice, "index", index := 0)
        if (state := self._choices.get(index)) is None:
            state = self._choices[index] = _Choice(f"call_{self._plan.reply.id[:16]}{index:02x}")
        delta, reason = object_at(choice, "delta"), choice.get("finish_reason")
        if delta.get("role"):
            if state.has_role:  # SDKs would join the two
                del delta["role"]
                payload.is_changed = True
            state.has_role = True
        if "tool_calls" in delta:
            for piece in objects_at(delta, "tool_calls"):
                state.repair_call(piece, payload)
        if reason:
            state.is_finished = True
            if reason == "stop" and state.calls:
                payload.set(choice, "finish_reason", "tool_calls")
        if not self.has_output:
            self.has_output = bool(reason or choice.get("text") or any(delta[key] for key in delta if key != "role"))


def _repair_usage(payload: Payload) -> None:
    usage = object_at(payload.value, "usage")
    details = object_at(usage, "prompt_tokens_details")
    if usage and details.get("cached_tokens") is None:
        # DeepSeek and llama.cpp have places of their own for it.
        cached = count_at(usage, "prompt_cache_hit_tokens") or count_at(object_at(payload.value, "timings"), "cache_n")
        payload.set(usage, "prompt_tokens_details", details | {"cached_tokens": cached or 0})
    # xAI, and Gemini's Chat endpoint, count reasoning only in the total.
    prompt, output, total = (count_at(usage, f"{name}_tokens") or 0 for name in ("prompt", "completion", "total"))
    counts, left_out = object_at(usage, "completion_tokens_details"), total - prompt - output
    if prompt and left_out > 0 and (counts.get("reasoning_tokens") or left_out) == left_out:
        payload.set(usage, "completion_tokens", output + left_out)
        payload.set(usage, "completion_tokens_details", counts | {"reasoning_tokens": left_out})
