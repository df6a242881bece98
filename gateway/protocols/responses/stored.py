"""What requests take from stored responses, and what is kept of a reply."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import orjson
from msgspec import Struct
from pydantic import Field

from gateway.errors import GatewayError, invalid
from gateway.protocols.fields import as_parts
from gateway.protocols.responses.body import Json
from gateway.protocols.responses.items import as_items, type_of
from gateway.protocols.responses.stream import event, failure_events
from gateway.protocols.wire import WireModel

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_i?\d+")


class Record(Struct):
    """Stored as JSON. It holds the whole history, so it outlives the responses before it."""

    response: Json
    input: list[Json]


class StoreFields(WireModel):
    store: bool | None = None
    previous_response_id: str | None = Field(None, max_length=256)
    input: Any = []

    @property
    def items(self) -> list[Any]:
        items = as_items(self.input)
        if not isinstance(items, list):
            raise invalid("input", "it should be a string or a list")
        return items

    def needed_responses(self) -> set[str]:
        holders = (_holder_of(item.get("id")) for item in self.items if _is_reference(item))
        return set(filter(None, [self.previous_response_id, *holders]))

    def reads_store(self) -> bool:
        return bool(self.previous_response_id) or any(map(_is_reference, self.items))

    def whole_input(self, records: Mapping[str, Record]) -> list[Any]:
        items: list[Any] = []
        if self.previous_response_id:
            if (previous := records.get(self.previous_response_id)) is None:
                message = f"Previous response with id '{self.previous_response_id}' not found."
                raise GatewayError(message, 404, "previous_response_not_found", "previous_response_id")
            items = previous.input + previous.response["output"]
        known = {item["id"]: item for each in records.values() for item in each.input + each.response["output"]}
        for index, item in enumerate(self.items):
            if _is_reference(item) and str(item.get("id")) not in known:
                message = f"Item with id '{str(item.get('id'))[:256]}' not found."
                raise GatewayError(message, 404, "item_not_found", f"input[{index}]")
            items.append(known[item["id"]] if _is_reference(item) else item)
        return items


def _is_reference(item: Any) -> bool:
    return isinstance(item, dict) and type_of(item) == "item_reference"


def _holder_of(item_id: Any) -> str | None:
    found = _ITEM_ID.fullmatch(str(item_id))
    return found and f"resp_{found[1]}"


def record_of(response: Json, items: list[Json]) -> Record:
    """Each item gets the full form and the id that a listing needs."""
    key = response["id"].removeprefix("resp_")
    return Record(response, [_in_full(item, f"item_{key}_i{index}") for index, item in enumerate(items)])


def _in_full(item: Json, spare_id: str) -> Json:
    given_id = item.get("id")
    item = item | {"type": type_of(item), "id": given_id if given_id and isinstance(given_id, str) else spare_id}
    item["status"] = item.get("status") or "completed"
    if item["type"] == "message":
        blank = {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {"type": "input_text"}
        item["content"] = [blank | part for part in as_parts(item["content"])]
    return item


class Page(WireModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"

    def of(self, record: Record) -> Json:
        items = record.input if self.order == "asc" else record.input[::-1]
        ids = [item["id"] for item in items]
        if self.after and self.after not in ids:
            raise invalid("after", "the response has no input item with that id")
        start = len(ids) - ids[::-1].index(self.after) if self.after else 0
        data = items[start : start + self.limit]
        return {
            "object": "list",
            "data": data,
            "first_id": data[0]["id"] if data else None,
            "last_id": data[-1]["id"] if data else None,
            "has_more": start + self.limit < len(items),
        }


class Closing:
    """A reply's last bytes, which end with the whole response."""

    def __init__(self, data: bytes) -> None:
        self._event: Json | None = None
        self.before = b""
        if not data.startswith(b"{"):
            start = data.rfind(b"\nevent: ") + 1
            self.before, self._event = data[:start], orjson.loads(data[start:].partition(b"\ndata: ")[2])
        self.response: Json = self._event["response"] if self._event else orjson.loads(data)

    def as_not_stored(self) -> bytes:
        response = self.response | {"store": False}
        if self._event is None:
            return orjson.dumps(response)
        return self.before + event(self._event["type"], self._event["sequence_number"], {"response": response})

    def failure(self, error: GatewayError) -> bytes:
        """What goes out after `before`, in place of the last event."""
        return failure_events(error, self.response, self._event["sequence_number"]) if self._event else b""
