"""Takes each item of a Responses stream through all of its events, adding those that the upstream left out."""

from copy import copy

from gateway.conversation import Json
from gateway.protocols.responses.repair_items import CALL_KINDS, KINDS, Clue, Item, Items, Kind, Part, Stage, texts_in
from gateway.sse.payloads import Payload, count_at, object_at, objects_at, text_at

_BLANKS: dict[str, Json] = {
    "message": {"role": "assistant", "content": []},
    "reasoning": {"summary": []},
    "function_call": {"call_id": "", "name": "", "arguments": ""},
    "custom_tool_call": {"call_id": "", "name": "", "input": ""},
}
_TEXT_EVENTS = {
    f"{kind.stem}.{end}": (kind, stage)
    for kind in KINDS
    for end, stage in [("delta", Stage.DELTA), ("done", Stage.TEXT_DONE)]
}
# With the type of part that each is taken to hold, if it does not say. `reasoning_part` is vLLM's.
_PART_EVENTS = {
    f"response.{stem}.{end}": (usual, stage)
    for stem, usual in [
        ("content_part", "output_text"),
        ("reasoning_summary_part", "summary_text"),
        ("reasoning_part", "reasoning_text"),
    ]
    for end, stage in [("added", Stage.PART_ADDED), ("done", Stage.PART_DONE)]
}
_PART_KINDS = {kind.part_type: kind for kind in KINDS if kind.holder}
_ITEM_EVENTS = {"response.output_item.added": Stage.ITEM_ADDED, "response.output_item.done": Stage.ITEM_DONE}
ITEM_EVENTS = frozenset([*_TEXT_EVENTS, *_PART_EVENTS, *_ITEM_EVENTS])


class Lifecycle:
    def __init__(self, key: str) -> None:
        self._key = key
        self._items = Items(key)
        self._made: list[Payload] = []
        self._unnamed: list[Item] = []

    def drain(self, is_last: bool = False) -> list[Payload]:
        """A call cannot open without its name, so it waits for that, and so does all that follows it."""
        if self._unnamed:
            self._unnamed = [item for item in self._unnamed if item.is_unnamed]
            if self._unnamed and not is_last:
                return []
        made, self._made = self._made, []
        return made

    def take(self, name: str, payload: Payload) -> None:
        value = payload.value
        if name in _TEXT_EVENTS:
            kind, stage = _TEXT_EVENTS[name]
            self._take_text(kind, stage, text_at(value, "delta" if stage is Stage.DELTA else kind.field), payload)
            return
        if name in _PART_EVENTS:
            usual, stage = _PART_EVENTS[name]
            if part_kind := _PART_KINDS.get(text_at(object_at(value, "part"), "type") or usual):
                self._take_text(part_kind, stage, text_at(object_at(value, "part"), part_kind.field), payload)
                return
        if name in _ITEM_EVENTS and text_at(object_at(value, "item"), "type"):
            self._take_item(_ITEM_EVENTS[name], payload)
            return
        if item := self._items.find_other(text_at(value, "item_id"), count_at(value, "output_index")):
            for field in value.keys() & {"item_id", "output_index"}:
                payload.set(value, field, item.id if field == "item_id" else item.index)
        self._made.append(payload)

    def finish(self, terminal: Payload, response: Json, status: str) -> None:
        """Closes every item, and makes the final output agree with the stream."""
        finals = [each for each in objects_at(response, "output") if text_at(each, "type")]
        clues = [_clue_of(each, Stage.ITEM_DONE, None) for each in finals]
        pairs = self._items.pair(clues)
        streamed = {item: final for item, final in zip(pairs, finals, strict=True) if item}
        is_partial = len(streamed) < len(self._items.all)
        for item in self._items.all:
            self._close(item, streamed.get(item), status=status if item is self._items.all[-1] else "completed")
        for paired, final, clue in zip(pairs, finals, clues, strict=True):
            if paired is None:
                self._close(paired := self._open(clue, final), final)
                streamed[paired] = final
            self._settle(paired, final, terminal)
        if is_partial or not isinstance(response.get("output"), list):
            terminal.set(response, "output", [streamed.get(item) or item.whole for item in self._items.all])

    @property
    def awaits_arguments(self) -> bool:
        """Whether a call has its name, and neither arguments nor an end."""
        calls = [item for item in self._items.live if item.type == "function_call" and not item.prefilled]
        return any(not any(part.text.strip() or part.heard > Stage.DELTA for part in call.parts) for call in calls)

    def output_so_far(self) -> list[Json]:
        return [item.whole or item.built("incomplete") for item in self._items.all]

    def _take_item(self, stage: Stage, payload: Payload) -> None:
        given = payload.value["item"]
        clue = _clue_of(given, stage, count_at(payload.value, "output_index"))
        item = self._items.find(clue)
        if stage is Stage.ITEM_DONE:
            item = item or self._open(clue, given)
            self._items.end(item)
            self._close(item, given, payload)
        elif item:
            _name(item, given)
        else:
            self._open(clue, given, payload)

    def _take_text(self, kind: Kind, stage: Stage, text: str, payload: Payload) -> None:
        value = payload.value
        place = (kind, count_at(value, f"{kind.holder}_index") or 0)
        clue = Clue(kind.item_type, stage, text_at(value, "item_id"), count_at(value, "output_index"), place, text)
        item = self._items.find(clue)
        part = item.places.get(place) if item else None
        if item and stage <= Stage.DELTA and (item.whole or (part and part.sent > Stage.DELTA)):
            if not text:
                return
            item, part = None if item.whole or not kind.holder else item, None
        item = item or self._open(clue, {})
        if item.type in CALL_KINDS:
            _name(item, value)
        if stage is Stage.PART_ADDED:
            if part is None:
                self._open_part(item, place, payload)
            return
        if item.whole is None:
            part = part or self._open_part(item, place)
            if stage is Stage.DELTA:
                part.pieces.append(text)
                payload.set(value, "delta", text)
                self._pass(item, part, payload)
            else:
                part.body = part.body or (object_at(value, "part") if text else None)
                self._advance(item, part, stage, text, payload)
        if part:
            part.heard = max(part.heard, stage)

    def _open(self, clue: Clue, given: Json, announcement: Payload | None = None) -> Item:
        if clue.type == "message":
            for earlier in self._items.live:
                if earlier.type == "reasoning":
                    self._close(earlier)
        opening = given if announcement else {**given, "type": clue.type, "status": "in_progress"}
        item = self._items.add(clue, opening, is_announced=announcement is not None)
        payload = announcement or Payload({"type": "response.output_item.added", "item": opening})
        if any(text for _, _, text, _ in texts_in(given)):
            item.prefilled = dict(given)
        for kind, *_ in texts_in(given) if item.prefilled or not announcement else ():
            payload.set(opening, kind.holder or kind.field, [] if kind.holder else "")
        for name, value in _BLANKS.get(clue.type, {}).items():
            if not isinstance(opening.get(name), type(value)):
                payload.set(opening, name, copy(value))
        payload.set(opening, "id", item.id)
        payload.set(payload.value, "output_index", item.index)
        self._made.append(payload)
        if item.is_unnamed:
            payload.is_changed = True
            self._unnamed.append(item)
        return item

    def _open_part(self, item: Item, place: tuple[Kind, int], announcement: Payload | None = None) -> Part:
        kind = place[0]
        part = item.places[place] = Part(kind, sum(each.kind.holder == kind.holder for each in item.parts))
        item.parts.append(part)
        if kind.holder:
            payload = announcement or Payload({"type": f"{kind.part_stem}.added"})
            given = object_at(payload.value, "part")
            payload.set(payload.value, "part", (given or kind.part_body("")) | {"type": kind.part_type, kind.field: ""})
            self._pass(item, part, payload)
        return part

    def _advance(self, item: Item, part: Part, stage: Stage, text: str, payload: Payload | None = None) -> None:
        """Sends the part's events up to `stage`, which `payload` is if given. `text` is said to be all of it."""
        kind, so_far = part.kind, part.text
        scores: Json = {"logprobs": []} if kind.part_type == "output_text" else {}
        if part.sent < Stage.TEXT_DONE:
            if text.startswith(so_far) and (more := text[len(so_far) :]):
                self._pass(item, part, Payload({"type": f"{kind.stem}.delta", "delta": more, **scores}))
            part.pieces = [text or so_far]
            named = {} if kind.holder else {"name": item.opening["name"]}
            done = payload if stage is Stage.TEXT_DONE else None
            done = done or Payload({"type": f"{kind.stem}.done", **scores, **named})
            done.set(done.value, kind.field, part.text)
            self._pass(item, part, done)
        if kind.holder and part.sent < Stage.PART_DONE <= stage:
            done = payload or Payload({"type": f"{kind.part_stem}.done"})
            if not (payload and text == part.text and object_at(payload.value, "part")):
                done.set(done.value, "part", part.body or kind.part_body(part.text))
            self._pass(item, part, done)
        part.sent = max(part.sent, stage)

    def _close(
        self, item: Item, given: Json | None = None, payload: Payload | None = None, status: str = "completed"
    ) -> None:
        if item.whole:
            return
        if item.type in CALL_KINDS:
            _name(item, given or {})
            _name(item, {"call_id": f"call_{self._key[:16]}{item.index:02x}"})
        source = given or (None if item.parts else item.prefilled) or {}
        for kind, index, text, body in texts_in(source):
            part = item.places.get((kind, index)) or _next_of(item, kind, index) or self._open_part(item, (kind, index))
            part.body = part.body or (body if text and kind.holder else None)
            self._advance(item, part, Stage.PART_DONE, text)
        if not item.parts and item.type in CALL_KINDS:
            self._open_part(item, (CALL_KINDS[item.type], 0))
        for part in item.parts:
            self._advance(item, part, Stage.PART_DONE, "")
        item.whole = given if payload and given else item.built(status) | (given or {})
        payload = payload or Payload({"type": "response.output_item.done", "item": item.whole})
        self._settle(item, item.whole, payload)
        payload.set(payload.value, "output_index", item.index)
        self._made.append(payload)

    def _settle(self, item: Item, whole: Json, payload: Payload) -> None:
        """Gives a whole item the identity that the client knows, and any text that it lacks."""
        payload.set(whole, "id", item.id)
        built = item.built("completed")
        has_text = any(text for _, _, text, _ in texts_in(whole))
        for name in {part.kind.holder or part.kind.field for part in item.parts}:
            if not has_text and any(part.text for part in item.parts):
                payload.set(whole, name, built[name])
        for name in [*_BLANKS.get(item.type, ()), *(["status"] if item.type == "function_call" else [])]:
            if name == "call_id" or whole.get(name) is None or (name == "name" and not whole[name]):
                payload.set(whole, name, built[name])

    def _pass(self, item: Item, part: Part, payload: Payload) -> None:
        payload.set(payload.value, "item_id", item.id)
        payload.set(payload.value, "output_index", item.index)
        if part.kind.holder:
            payload.set(payload.value, f"{part.kind.holder}_index", part.index)
        self._made.append(payload)


def _clue_of(item: Json, stage: Stage, index: int | None) -> Clue:
    clue = Clue(item["type"], stage, text_at(item, "id"), index, call_id=text_at(item, "call_id"))
    for kind, place, text, _ in texts_in(item)[:1]:
        clue.place, clue.text = (kind, place), text
    return clue


def _name(item: Item, given: Json) -> None:
    for field in ("namespace", "name", "call_id"):
        if item.is_unnamed and not item.opening.get(field) and (text := text_at(given, field)):
            item.opening[field] = text


def _next_of(item: Item, kind: Kind, index: int) -> Part | None:
    """For an upstream whose events count parts from elsewhere than its items do."""
    return next((part for part in item.parts if part.kind is kind and part.index == index), None)
