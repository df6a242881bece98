"""This module says what requests take from stored responses, and what is kept of a reply."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import orjson
from msgspec import Struct
from pydantic import Field

from gateway.conversation import MAX_MESSAGES, Json
from gateway.errors import GatewayError, invalid, too_complex
from gateway.protocols.common.fields import as_parts
from gateway.protocols.common.json_slices import dump_in_slices
from gateway.protocols.common.pages import list_body
from gateway.protocols.common.wire import WireModel, json_line
from gateway.protocols.responses.conversations import own_conversation
from gateway.protocols.responses.items import as_items, type_of
from gateway.protocols.responses.stream import failure_events
from gateway.sse.framing import Frame, frames_of
from gateway.sse.payloads import object_at, objects_at, text_at

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_i?\d+")


class Record(Struct):
    """A record is a stored response. It has the whole history, so it outlives the responses before it."""

    response: Json
    input: list[Json]
    owner: str | None = None  # the name of its key

    @property
    def foreign_items(self) -> set[str]:
        """Return the output items whose ids do not lead to the response, as an upstream's do not."""
        ids = (text_at(item, "id") for item in self.response["output"])
        return {id for id in ids if id and _holder_of(id) != self.response["id"]}


class StoreFields(WireModel):
    store: bool | None = None
    previous_response_id: str | None = Field(None, max_length=256)
    conversation: Any = None
    input: Any = []

    @property
    def conversation_id(self) -> str | None:
        return own_conversation(self.conversation)

    @property
    def items(self) -> list[Any]:
        items = as_items(self.input)
        if not isinstance(items, list):
            raise invalid("input", "it should be a string or a list")
        return items

    @property
    def lineage(self) -> Json:
        """Return what the request continues, as a response repeats it."""
        lineage: Json = {}
        if self.previous_response_id:
            lineage["previous_response_id"] = self.previous_response_id
        if self.conversation_id:
            lineage["conversation"] = {"id": self.conversation_id}
        return lineage

    def needed_responses(self) -> set[str]:
        holders = (_holder_of(item.get("id")) for item in self.items if _is_reference(item))
        return set(filter(None, [self.previous_response_id, *holders]))

    def referenced_items(self) -> set[str]:
        ids = {str(item.get("id")) for item in self.items if _is_reference(item)}
        if len(ids) > MAX_MESSAGES:
            raise too_complex(f"A request may refer to up to {MAX_MESSAGES} stored items.")
        return ids

    def reads_store(self) -> bool:
        return bool(self.previous_response_id or self.conversation_id) or any(map(_is_reference, self.items))

    def whole_input(
        self, records: Mapping[str, Record], max_bytes: int, conversation: Sequence[Json] = ()
    ) -> list[Any]:
        """Return the input with the stored items that it continues or refers to.

        `max_bytes` bounds it as JSON, since many references can name one large item.
        """
        items = self._earlier_items(records, conversation)

        known: dict[Any, Json] = {}
        for record in records.values():
            known |= {item.get("id"): item for item in record.input + record.response["output"]}
        known |= {item["id"]: item for item in conversation}

        for index, item in enumerate(self.items):
            if not _is_reference(item):
                items.append(item)
                continue
            id = str(item.get("id"))
            if id not in known:
                raise GatewayError(f"Item with id '{id[:256]}' not found.", 404, "item_not_found", f"input[{index}]")
            items.append(known[id])

        size = 0
        for item in items:
            size += len(dump_in_slices(item))
            if size > max_bytes:
                raise too_large_with_history(max_bytes)
        return items

    def _earlier_items(self, records: Mapping[str, Record], conversation: Sequence[Json]) -> list[Any]:
        if not self.previous_response_id:
            return list(conversation)
        if self.conversation:
            raise invalid("conversation", "it cannot be used together with 'previous_response_id'")
        previous = records.get(self.previous_response_id)
        if previous is None:
            message = f"Previous response with id '{self.previous_response_id}' not found."
            raise GatewayError(message, 404, "previous_response_not_found", "previous_response_id")
        return [*previous.input, *previous.response["output"]]


def too_large_with_history(max_bytes: int) -> GatewayError:
    message = f"With the stored items that it refers to, the request is over the limit of {max_bytes} bytes."
    return GatewayError(message, 413, "request_too_large", "input")


def _is_reference(item: Any) -> bool:
    return isinstance(item, dict) and type_of(item) == "item_reference"


def is_own_item(item_id: str) -> bool:
    return bool(_ITEM_ID.fullmatch(item_id))


def _holder_of(item_id: Any) -> str | None:
    found = _ITEM_ID.fullmatch(str(item_id))
    if found is None:
        return None
    return f"resp_{found[1]}"


def record_of(response: Json, items: list[Any], owner: str | None = None) -> Record:
    """Return a record whose items have the form and the ids that a listing needs. Raise ValueError for no response."""
    if not text_at(response, "id") or objects_at(response, "output") != response.get("output"):
        raise ValueError("it has no id or no output")
    objects = (item for item in items if isinstance(item, dict))
    full_items = [in_full(item, spare_id(response["id"], index)) for index, item in enumerate(objects)]
    return Record(response, full_items, owner)


def spare_id(holder_id: str, index: int) -> str:
    """Return an id for an input item that came with none."""
    key = holder_id.removeprefix("resp_")
    if not is_own_item(f"item_{key}_0"):
        key = hashlib.sha256(key.encode()).hexdigest()[:32]
    return f"item_{key}_i{index}"


def in_full(item: Json, spare_id: str) -> Json:
    item = item | {"type": type_of(item), "id": text_at(item, "id") or spare_id}
    item["status"] = item.get("status") or "completed"
    if item["type"] == "message":
        blank: Json = {"type": "input_text"}
        if item.get("role") == "assistant":
            blank = {"type": "output_text", "annotations": []}
        item["content"] = [blank | part for part in as_parts(item.get("content") or [])]
    return item


class Page(WireModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"

    def of(self, record: Record) -> Json:
        items = record.input
        if self.order == "desc":
            items = items[::-1]
        start = 0
        if self.after:
            places = [place for place, item in enumerate(items) if item["id"] == self.after]
            if not places:
                raise invalid("after", "the response has no input item with that id")
            start = places[-1] + 1
        end = start + self.limit
        return list_body(items[start:end], has_more=end < len(items))


class Closing:
    """This reads a reply's last bytes, which hold the whole response. It raises ValueError if they do not."""

    def __init__(self, data: bytes) -> None:
        self._frame: Frame | None = None
        self.before = b""
        self._after = b""
        self.response: Json = {}

        frames = frames_of(data)
        if not frames:  # the reply was not streamed
            self._value = orjson.loads(data)
            if isinstance(self._value, dict):
                self.response = self._value
            return

        for place in reversed(range(len(frames))):
            event = frames[place].data or b""
            if b'"response"' in event:
                self._frame = frames[place]
                self._value = orjson.loads(event)
                self.response = object_at(self._value, "response")
                self.before = b"".join(frame.raw for frame in frames[:place])
                self._after = b"".join(frame.raw for frame in frames[place + 1 :])
                return
        raise ValueError("no event holds a response")

    def as_not_stored(self) -> bytes:
        response = self.response | {"store": False}
        if self._frame is None:
            return orjson.dumps(response)
        event = self._frame.with_data(json_line(self._value | {"response": response}))
        return self.before + event + self._after

    def failure(self, error: GatewayError) -> bytes:
        """Return what goes out after `before`, in place of the last event."""
        if self._frame is None:
            return b""
        return failure_events(error, self.response, self._value["sequence_number"])
