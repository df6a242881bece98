"""This module serves responses that have `background: true`.

A reader sees only events that are in the store, so any ingress can serve it.
"""

import asyncio
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from sqlalchemy import Connection

from deployments.ingress.catalog.catalog import Catalog
from deployments.ingress.catalog.local import GenerativeModel
from deployments.ingress.pipeline.fallback_chain import FallbackChain
from deployments.ingress.pipeline.pipeline import Pipeline
from deployments.ingress.pipeline.route import RoutedRequest
from deployments.ingress.responses import background_state
from deployments.ingress.responses.background_run import BackgroundRun, for_model
from deployments.ingress.responses.background_state import (
    EVENTS,
    KIND,
    REQUEST,
    RESPONSE,
    RunState,
    part_of,
    response_of,
)
from deployments.ingress.responses.events import DEFAULT_HEARTBEAT_S, EventReply, Events
from deployments.store import objects
from deployments.store.current import CurrentStore
from deployments.store.leases import Lease
from deployments.store.objects import Object, ObjectPart
from deployments.store.workers import Workers
from gateway.access.caller import Caller
from gateway.access.keys import Key
from gateway.conversation import Json
from gateway.errors import GatewayError, invalid
from gateway.protocols.common.json_slices import dump_in_slices, load_in_slices
from gateway.protocols.responses.body import response_to
from gateway.protocols.responses.stored import Page, StoreFields, record_of
from gateway.sse.payloads import load

_MAX_OPEN = 256  # of one key
_FACTS_WAIT_S = 2
_SHORTEST_POLL_S = 0.05  # while events come
_LONGEST_POLL_S = 0.5
_BEFORE_FIRST_EVENT = -1


class Background:
    def __init__(self, pipeline: Pipeline, catalog: Catalog, store: CurrentStore, workers: Workers) -> None:
        self._pipeline = pipeline
        self._catalog = catalog
        self._store = store
        self._workers = workers

    async def create(self, routed: RoutedRequest, streams: bool) -> EventReply:
        """Start the response. A request that is refused gets its error now, as any other does."""
        # The run owns the request from here on, so that nothing which the client does can change its outcome.
        request = self._pipeline.detach(routed.request)
        routed = replace(routed, request=request)
        with ExitStack() as until_started:
            until_started.enter_context(request)
            store = self._store.needed("background")
            fields = StoreFields.read(routed.incoming.fields)
            if fields.store is False:
                raise invalid("store", "a background response must be stored")
            whole = await self._pipeline.history.filled_in(routed.caller, routed.incoming.fields)

            reply_id = uuid.uuid4().hex
            response = response_to(whole, reply_id, routed.asked)
            response |= {"status": "queued", "background": True, "store": True}
            chain = await self._prepare(routed.with_reply_id(reply_id).with_fields(for_model(whole)))

            state = RunState("queued", events=1, inputs=0, new_items=len(fields.items), takeovers=0, user=request.user)
            expires_at = time.time() + store.config.ttl_s
            new = Object(response["id"], KIND, routed.key.id, expires_at, state.as_stored())
            create = partial(self._create, new=new, caller=routed.caller, whole=whole, response=response)
            await self._catalog.access.note_subject(routed.key, store)
            lease = await Lease.create(store, new, create, undo=partial(objects.delete, id=new.id))

            self._workers.run(lease, self._run_for(lease).begin(request, chain, whole, response))
            until_started.pop_all()

        await lease.until_others_could_take_over()
        if streams:
            events = self._events(new.id, routed.key, _BEFORE_FIRST_EVENT)
        else:
            events = _only(_created(response))
        return EventReply(events, streams, headers=chain.headers)

    async def resume(self, lease: Lease) -> None:
        """Go on with a response that another ingress has left."""
        await self._run_for(lease).resume()

    async def unfinished(self, id: str, key: Key) -> Json | None:
        """Return the response if it has no record: it is under way, has failed or was cancelled."""

        def find(connection: Connection) -> Json | None:
            found = objects.find(connection, KIND, id, key)
            if found is None or RunState.of(found).is_recorded:
                return None
            return response_of(connection, found)

        store = self._store.get()
        if store is None:
            return None
        return await store.read(find)

    async def input_items(self, id: str, query: Json, key: Key) -> Json | None:
        """Return a page of the input of an unfinished response."""
        response = await self.unfinished(id, key)
        if response is None:
            return None
        sent = await self._store.needed("id").read(partial(objects.read_all, id=id, series=REQUEST))
        if not sent:  # it has just finished
            return None
        items = StoreFields.read(load_in_slices(sent[0])).items
        return Page.read(query).of(record_of(response, items))

    async def delete(self, id: str, key: Key) -> bool:
        """Delete its events and stop it. Tell whether that was all of it, since it had no record yet."""

        def delete(connection: Connection) -> bool:
            found = objects.find(connection, KIND, id, key, to_change=True)
            if found is None:
                return False
            background_state.leave_bill_to_worker(connection, found)
            objects.delete(connection, id)
            return not RunState.of(found).is_recorded

        store = self._store.get()
        if store is None:
            return False
        return await store.write(delete)

    async def cancel(self, id: str, key: Key) -> bool:
        """Cancel it, and tell whether it is a background response. One that has ended stays as it is."""

        def cancel(connection: Connection) -> bool:
            found = objects.find(connection, KIND, id, key, to_change=True)
            if found and found.is_open:
                response = response_of(connection, found) | {"status": "cancelled"}
                event = {"type": "response.incomplete", "response": response}
                background_state.leave_bill_to_worker(connection, found)
                background_state.end(connection, found.id, RunState.of(found), [event])
            return found is not None

        return await self._store.needed("background").write(cancel)

    async def stream(self, id: str, key: Key, starting_after: int | None) -> EventReply | None:
        """Return its events, or None if it is no background response."""
        found = await self._store.needed("stream").read(partial(objects.find, kind=KIND, id=id, key=key))
        if found is None:
            return None
        if starting_after is None:
            starting_after = _BEFORE_FIRST_EVENT
        return EventReply(self._events(id, key, starting_after), streams=True)

    def _create(self, connection: Connection, new: Object, caller: Caller, whole: Json, response: Json) -> None:
        if objects.count_open(connection, [KIND], caller.key) >= _MAX_OPEN:
            message = f"A key may have up to {_MAX_OPEN} background responses that have not ended."
            raise GatewayError(message, 429, "rate_limit_exceeded", retry_after_s=5)
        self._store.room_for_responses.check(connection, caller)
        objects.create(connection, new)
        objects.append(connection, new.id, REQUEST, [ObjectPart(0, dump_in_slices(whole))])
        objects.append(connection, new.id, RESPONSE, [ObjectPart(0, dump_in_slices(response))])
        objects.append(connection, new.id, EVENTS, [part_of([_created(response)], 0)])

    def _run_for(self, lease: Lease) -> BackgroundRun:
        return BackgroundRun(self._pipeline, self._catalog, lease)

    async def _prepare(self, routed: RoutedRequest) -> FallbackChain:
        model = routed.first_model
        if isinstance(model, GenerativeModel):
            with suppress(GatewayError):  # so that a prompt which is too long is refused now
                await model.facts(_FACTS_WAIT_S)
        return await self._pipeline.start(routed.read_here())

    async def _events(self, id: str, key: Key, after: int) -> Events:
        """Give the events that follow number `after`, as they reach the store."""
        store = self._store.needed("stream")
        pause_s = _SHORTEST_POLL_S
        heard_at = time.monotonic()
        if after != _BEFORE_FIRST_EVENT:  # perhaps no event is left, and the headers must still go out
            yield None
        while True:
            is_open, parts = await store.read(partial(_read_events, id=id, key=key, after=after))
            for part in parts:
                for event in await asyncio.to_thread(load, part.data):
                    if event["sequence_number"] > after:
                        yield event
                after = part.position
            if parts:
                pause_s = _SHORTEST_POLL_S
                heard_at = time.monotonic()
                continue
            if not is_open:
                return

            heartbeat_s = self._catalog.config.heartbeat_s or DEFAULT_HEARTBEAT_S
            if time.monotonic() - heard_at > heartbeat_s:
                heard_at = time.monotonic()
                yield None
            if self._pipeline.is_draining:
                raise GatewayError("The gateway is shutting down. The response goes on.", 503, "shutting_down")
            pause_s = min(1.5 * pause_s, _LONGEST_POLL_S)
            await asyncio.sleep(pause_s)


def _read_events(connection: Connection, id: str, key: Key, after: int) -> tuple[bool, list[ObjectPart]]:
    """Return whether more may come, and the next parts."""
    found = objects.get(connection, KIND, id, key)
    return found.is_open, objects.read(connection, id, EVENTS, after)


def _created(response: Json) -> Json:
    return {"type": "response.created", "response": response}


async def _only(event: Json) -> Events:
    yield event
