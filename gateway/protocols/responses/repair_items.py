"""The items of a Responses stream, and which of them an event means when its ids and indexes cannot be trusted."""

from dataclasses import dataclass, field
from enum import IntEnum, auto

from gateway.conversation import Json
from gateway.sse.payloads import is_whole_object, objects_at, text_at


@dataclass(frozen=True, slots=True)
class Kind:
    """A kind of text that comes in deltas. A call's is in the item itself, and not in a list of parts."""

    stem: str
    item_type: str
    field: str
    holder: str = ""
    part_type: str = ""

    @property
    def part_stem(self) -> str:
        return "response.content_part" if self.holder == "content" else "response.reasoning_summary_part"

    def part_body(self, text: str) -> Json:
        notes: Json = {"annotations": [], "logprobs": []} if self.part_type == "output_text" else {}
        return {"type": self.part_type, self.field: text, **notes}


KINDS = [
    Kind("response.output_text", "message", "text", "content", "output_text"),
    Kind("response.refusal", "message", "refusal", "content", "refusal"),
    Kind("response.reasoning_summary_text", "reasoning", "text", "summary", "summary_text"),
    Kind("response.reasoning_text", "reasoning", "text", "content", "reasoning_text"),
    Kind("response.function_call_arguments", "function_call", "arguments"),
    Kind("response.custom_tool_call_input", "custom_tool_call", "input"),
]
CALL_KINDS = {kind.item_type: kind for kind in KINDS if not kind.holder}
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}


def texts_in(item: Json) -> list[tuple[Kind, int, str, Json]]:
    """Each text of a whole item, with its index and the object that holds it."""
    found = []
    for kind in (kind for kind in KINDS if kind.item_type == item.get("type")):
        for index, part in enumerate(objects_at(item, kind.holder) if kind.holder else [item]):
            if not kind.holder or part.get("type") == kind.part_type:
                found.append((kind, index, text_at(part, kind.field), part))
    return sorted(found, key=lambda each: (each[0].holder == "content", each[1]))


class Stage(IntEnum):
    ITEM_ADDED = auto()
    PART_ADDED = auto()
    DELTA = auto()
    TEXT_DONE = auto()
    PART_DONE = auto()
    ITEM_DONE = auto()


@dataclass(slots=True, eq=False)
class Part:
    kind: Kind
    index: int
    pieces: list[str] = field(default_factory=list)
    sent: Stage = Stage.PART_ADDED
    heard: Stage = Stage.PART_ADDED  # how far the upstream itself has taken it
    body: Json | None = None  # the upstream's whole part

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass(slots=True, eq=False)
class Item:
    type: str
    id: str
    index: int
    given_index: int | None
    opening: Json
    is_announced: bool
    parts: list[Part] = field(default_factory=list)
    places: dict[tuple[Kind, int], Part] = field(default_factory=dict)  # by the upstream's index
    holds_its_id: bool = False  # the upstream has used the same id twice, so another id means another item
    is_ended: bool = False  # by the upstream
    prefilled: Json | None = None  # the item, if its opening already held its text
    whole: Json | None = None  # as it was closed

    @property
    def is_unnamed(self) -> bool:
        is_named = self.opening.get("name") and self.opening.get("call_id")
        return self.type in CALL_KINDS and self.whole is None and not is_named

    def built(self, status: str) -> Json:
        body = self.opening | {"status": status}
        for holder in {part.kind.holder for part in self.parts} - {""}:
            body[holder] = [
                part.body or part.kind.part_body(part.text) for part in self.parts if part.kind.holder == holder
            ]
        return body | {part.kind.field: part.text for part in self.parts if not part.kind.holder}


@dataclass(slots=True)
class Clue:
    """What an event says of its item."""

    type: str
    stage: Stage
    id: str
    index: int | None
    place: tuple[Kind, int] | None = None
    text: str = ""  # at `place`: a delta, or all of it
    call_id: str = ""


class Items:
    def __init__(self, key: str) -> None:
        self._key = key
        self._by_id: dict[tuple[str, str], Item] = {}
        self._ids: set[str] = set()
        self.all: list[Item] = []
        self.live: list[Item] = []  # not ended by the upstream

    def add(self, clue: Clue, opening: Json, is_announced: bool) -> Item:
        id, index = clue.id, len(self.all)
        if not id or id in self._ids:
            id = f"{_ID_PREFIXES.get(clue.type, 'item')}_{self._key}_{index}"
        item = Item(clue.type, id, index, clue.index, opening, is_announced)
        self._ids.add(id)
        self._by_id[clue.type, clue.id] = item
        self.all.append(item)
        self.live.append(item)
        return item

    def end(self, item: Item) -> None:
        if not item.is_ended:
            item.is_ended = True
            self.live.remove(item)

    def find(self, clue: Clue) -> Item | None:
        """None for the first event of a new item."""
        item = self._by_id.get((clue.type, clue.id)) if clue.id else None
        if item and (clue.index is None or item.given_index in (None, clue.index)):
            item.holds_its_id = True
            is_another = item.is_ended and clue.stage <= Stage.DELTA
            return None if is_another or (clue.stage is Stage.ITEM_ADDED and item.is_announced) else item
        if clue.stage is Stage.ITEM_ADDED:
            return None
        fitting = [each for each in self.live if each.type == clue.type and _fits(each, clue)]
        if fitting:
            return fitting[-1 if clue.stage <= Stage.DELTA else 0]
        # The id is known, so perhaps it is the index that drifted.
        return item if item and not item.is_ended and _has_room(item, clue) and _agrees(item, clue) else None

    def find_other(self, id: str, index: int | None) -> Item | None:
        """For an event of a kind that we do not know."""
        by_id = (each for each in reversed(self.all) if self._by_id.get((each.type, id)) is each) if id else iter(())
        by_index = (each for each in reversed(self.live) if index is not None and each.given_index == index)
        return next(by_id, None) or next(by_index, None)

    def pair(self, clues: list[Clue]) -> list[Item | None]:
        """The streamed item that each item of the final output stands for."""
        left = dict.fromkeys(self.all)
        pairs: list[Item | None] = [None] * len(clues)
        for is_same in (_has_id, _has_call_id, _has_text, lambda *_: True):
            for place, clue in enumerate(clues):
                if pairs[place] is None:
                    item = next((each for each in left if each.type == clue.type and is_same(each, clue)), None)
                    if item:
                        del left[item]
                        pairs[place] = item
        return pairs


def _has_id(item: Item, clue: Clue) -> bool:
    return item.id == clue.id


def _has_call_id(item: Item, clue: Clue) -> bool:
    return bool(clue.call_id) and item.opening.get("call_id") == clue.call_id


def _has_text(item: Item, clue: Clue) -> bool:
    return clue.place in item.places and item.places[clue.place].text == clue.text


def _agrees(item: Item, clue: Clue) -> bool:
    part = item.places.get(clue.place) if clue.place else None
    if clue.stage <= Stage.DELTA or part is None:
        return True
    return clue.text == part.text if part.heard >= Stage.TEXT_DONE else clue.text.startswith(part.text)


def _has_room(item: Item, clue: Clue) -> bool:
    """False if the item has been through this stage already."""
    if (part := item.places.get(clue.place) if clue.place else None) is None:
        return True
    if part.heard > clue.stage or part.heard == clue.stage is not Stage.DELTA:
        return False
    is_more_json = item.type == "function_call" and clue.stage is Stage.DELTA and clue.text.strip()
    return not (is_more_json and is_whole_object(part.pieces))


def _fits(item: Item, clue: Clue) -> bool:
    """For an event whose id is missing or has drifted."""
    if not _has_room(item, clue):
        return False
    if None not in (item.given_index, clue.index):
        return item.given_index == clue.index
    is_new_text = clue.stage <= Stage.DELTA or (clue.place and item.parts and clue.place not in item.places)
    if clue.id and (item.holds_its_id or not item.is_announced) and is_new_text:
        return False
    return _agrees(item, clue) and not (clue.call_id and item.opening.get("call_id") not in ("", clue.call_id))
