"""This module says how a background response lies in the store: one object, and four series of parts."""

from typing import Any, Self

from msgspec import Struct, convert, structs, to_builtins
from sqlalchemy import Connection

from deployments.store import objects, receipts
from deployments.store.objects import Object, ObjectPart
from gateway.conversation import Json
from gateway.events import Usage
from gateway.sse.payloads import dump, load

KIND = "background_response"
REQUEST = "request"  # its fields, with their history filled in
RESPONSE = "response"  # as it was made, and then as it has failed or was cancelled
EVENTS = "events"  # each part is a list, at the position of its last event's number
TOKENS = "tokens"  # the inputs of its stream's journal

OPENING_EVENTS = 2  # response.created and response.in_progress


class RunState(Struct, frozen=True):
    """This is the object's `state`. The names of its fields are part of the store's format."""

    status: str
    events: int  # how many are stored
    inputs: int  # how many parts of tokens are stored
    new_items: int  # how many of the request's items the client has sent
    takeovers: int  # in a row, with no new event
    user: str = ""
    model: str | None = None  # that has made its events
    fingerprint: str | None = None  # of that model, if another ingress can go on from the tokens
    billed: Usage = Usage(0, 0, 0)  # by the ingresses that have given it up
    is_recorded: bool = False  # it has completed, and is among the stored responses

    @classmethod
    def of(cls, held: Object) -> Self:
        return convert(held.state, cls)

    @property
    def has_output(self) -> bool:
        return self.events > OPENING_EVENTS

    def changed(self, **fields: Any) -> Self:
        return structs.replace(self, **fields)

    def as_stored(self) -> Json:
        stored: Json = to_builtins(self)
        return stored


def save(connection: Connection, id: str, state: RunState) -> None:
    objects.update(connection, id, state=state.as_stored())


def ending_receipt(worker: str) -> str:
    """Return the receipt which says that the response ended while this worker had it, so that this one bills it."""
    return f"{worker}-ended"


def pausing_receipt(worker: str) -> str:
    """Return the receipt which says that the state's `billed` has what this worker has made."""
    return f"{worker}-paused"


def leave_bill_to_worker(connection: Connection, found: Object) -> None:
    """Note who has the response as its client ends it. A worker that has lost it earlier must not bill it too."""
    if found.worker:
        receipts.take(connection, ending_receipt(found.worker))


def part_of(events: list[Json], first_number: int) -> ObjectPart:
    numbered = [event | {"sequence_number": number} for number, event in enumerate(events, first_number)]
    last_number = first_number + len(events) - 1
    return ObjectPart(last_number, dump(numbered))


def response_of(connection: Connection, held: Object) -> Json:
    response: Json = load(objects.read_all(connection, held.id, RESPONSE)[-1])
    return response | {"status": RunState.of(held).status}


def end(connection: Connection, id: str, state: RunState, events: list[Json]) -> None:
    """Store the last events and end the lease. The last of the events holds the response."""
    *earlier, last = events
    response = last["response"] | {"store": True}
    closing_events = [*earlier, last | {"response": response}]
    objects.append(connection, id, EVENTS, [part_of(closing_events, state.events)])

    objects.remove(connection, id, TOKENS)
    if state.is_recorded:  # its record has both
        objects.remove(connection, id, REQUEST)
        objects.remove(connection, id, RESPONSE)
    else:
        objects.append(connection, id, RESPONSE, [ObjectPart(1, dump(response))])

    state = state.changed(status=response["status"], events=state.events + len(events))
    size = objects.size_of_parts(connection, id)
    objects.update(connection, id, state=state.as_stored(), size=size, worker=None, leased_until=None)
