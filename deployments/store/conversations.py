"""A conversation is an object whose parts are its items. Every call blocks."""

from contextlib import suppress
from typing import Any

import sqlalchemy as sql

from deployments.store import objects
from deployments.store.objects import Object, ObjectPart
from deployments.store.tables import key_for
from gateway.access.keys import Key
from gateway.conversation import MAX_MESSAGES, Json
from gateway.errors import GatewayError, invalid
from gateway.protocols.common.json_slices import dump_in_slices, load_in_slices
from gateway.protocols.responses.stored import in_full, spare_id

KIND = "conversation"
ITEMS = "items"
_DELETED = "deleted"  # this series keeps only the id and position of each deleted item


def add(
    connection: sql.Connection, id: str, key: Key, items: list[Any], expires_at: float, max_bytes: int
) -> list[Json]:
    """Append items, and return them with their ids. Each use gives the conversation a new expiry."""
    conversation = objects.get(connection, KIND, id, key, to_change=True)
    start = conversation.state["next"]
    named_items = _with_ids(items, id, start, taken=objects.names_taken(connection, id, ITEMS))
    parts = [ObjectPart(position, dump_in_slices(item), item["id"]) for position, item in enumerate(named_items, start)]

    size = conversation.size + sum(len(part.data) for part in parts)
    count = conversation.state["count"] + len(parts)
    if size > max_bytes or count > MAX_MESSAGES:
        message = (
            f"A conversation may have up to {MAX_MESSAGES} items and {max_bytes} bytes. Delete some, or begin anew."
        )
        raise GatewayError(message, 413, "request_too_large", "conversation")

    objects.append(connection, id, ITEMS, parts)
    state = conversation.state | {"next": start + len(parts), "count": count}
    objects.update(connection, id, state=state, size=size, expires_at=expires_at)
    return named_items


def all_items(connection: sql.Connection, id: str, key: Key) -> list[Json]:
    conversation = objects.get(connection, KIND, id, key)
    return [load_in_slices(data) for data in objects.read_all(connection, conversation.id, ITEMS)]


def position_after(connection: sql.Connection, found: Object, item_id: str) -> int:
    """Return the position of a listing's `after`, even if the client has deleted that item since the last page."""
    for series in (ITEMS, _DELETED):
        position = objects.position_of(connection, found.id, series, item_id)
        if position is not None:
            return position
    raise invalid("after", "the conversation has no item with that id")


def part_named(connection: sql.Connection, found: Object, item_id: str) -> ObjectPart:
    position = objects.position_of(connection, found.id, ITEMS, item_id)
    if position is None:
        raise GatewayError(f"The conversation has no item with id '{item_id[:256]}'.", 404, "item_not_found")
    return objects.read(connection, found.id, ITEMS, after=position - 1, limit=1)[0]


def remove(connection: sql.Connection, id: str, key: Key, item_id: str) -> Object:
    """Delete an item, and return the conversation as it was before."""
    conversation = objects.get(connection, KIND, id, key, to_change=True)
    part = part_named(connection, conversation, item_id)
    objects.remove(connection, id, ITEMS, [part.position])
    objects.append(connection, id, _DELETED, [ObjectPart(part.position, b"", item_id)])

    state = conversation.state | {"count": conversation.state["count"] - 1}
    objects.update(connection, id, state=state, size=conversation.size - len(part.data))
    return conversation


def take_back(connection: sql.Connection, id: str, key: Key, added: list[Json]) -> None:
    """Delete the items that `add` has returned, unless they or the conversation are gone already."""
    for item in added:
        with suppress(GatewayError):
            remove(connection, id, key, item["id"])


def _with_ids(items: list[Any], conversation_id: str, start: int, taken: set[str]) -> list[Json]:
    """Return the items in full, each with an id that no other has, since a listing pages by id."""
    named_items = []
    for position, given in enumerate(items, start):
        spare = spare_id(conversation_id, position)
        item = in_full(given, spare)
        if key_for(item["id"]) in taken:
            item["id"] = spare
        taken.add(key_for(item["id"]))
        named_items.append(item)
    return named_items
