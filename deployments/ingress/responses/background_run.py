"""A `BackgroundRun` generates one background response into the store.

Each write has the new events together with the tokens that made them. An ingress that takes over replays those tokens
through its stream adapter, passes over the events that are stored, and the model goes on from the last token.
"""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextlib import aclosing
from functools import partial

from msgspec.structs import astuple
from sqlalchemy import Connection

from deployments.ingress.catalog.catalog import Catalog
from deployments.ingress.pipeline.fallback_chain import FallbackChain
from deployments.ingress.pipeline.history import Exchange
from deployments.ingress.pipeline.pipeline import Pipeline
from deployments.ingress.pipeline.request import OpenRequest
from deployments.ingress.pipeline.route import Continuation, RawRequest
from deployments.ingress.responses import background_state
from deployments.ingress.responses.background_state import (
    EVENTS,
    KIND,
    OPENING_EVENTS,
    REQUEST,
    TOKENS,
    RunState,
    ending_receipt,
    part_of,
    pausing_receipt,
    response_of,
)
from deployments.ingress.responses.events import ENDINGS, OPENINGS, events_in_lines, output_before_failure
from deployments.store import objects, records
from deployments.store.leases import Lapsed, Lease, LeaseLost, NotHere
from deployments.store.objects import ObjectPart
from gateway.access.keys import PYTHON
from gateway.batches.format import WINDOW_S
from gateway.batches.retries import is_worth_waiting_out, pause_after
from gateway.conversation import Json
from gateway.errors import GatewayError, internal
from gateway.events import Usage
from gateway.protocols.common.json_slices import dump_in_slices, load_in_slices
from gateway.protocols.responses.protocol import CREATE_RESPONSE
from gateway.protocols.responses.stored import StoreFields
from gateway.protocols.responses.stream import failure_values
from gateway.sse.payloads import load

_WRITE_PERIOD_S = 0.1
_LAST_WRITE_S = 2
_MAX_TAKEOVERS = 5  # in a row with no new event, since it may be this very request that ends ingresses
_NOT_RESUMED = "not_resumed"
_OTHER_EVENTS = "and this version of raygate cuts its reply into other events"
# The run keeps these fields of the response as the client was first told them.
_OWN_FIELDS = ("id", "created_at", "model", "background", "store", "previous_response_id", "conversation")


def for_model(whole: Json) -> Json:
    """Turn the filled-in request into one that streams and needs no store."""
    kept = {name: value for name, value in whole.items() if name not in _OWN_FIELDS}
    return kept | {"model": whole["model"], "stream": True, "store": False}


class BackgroundRun:
    _whole: Json  # the request, with its history filled in
    _response: Json  # as the client was first told it

    def __init__(self, pipeline: Pipeline, catalog: Catalog, lease: Lease) -> None:
        self._pipeline = pipeline
        self._catalog = catalog
        self._lease = lease
        self._id = lease.held.id
        self._state = RunState.of(lease.held)  # as of the last write
        self._pending: list[Json] = []  # the events since then
        self._has_news = asyncio.Event()
        self._stored_tokens: list[bytes] = []  # by the ingresses that had it before
        self._last_stored_event: Json | None = None  # by those
        self._is_ending = False  # whether its last write has begun

    async def begin(self, request: OpenRequest, chain: FallbackChain, whole: Json, response: Json) -> None:
        self._whole = whole
        self._response = response
        try:
            with request:
                await self._generate(request, chain)
        except GatewayError as outage:
            await asyncio.sleep(pause_after(outage, 0))
            await self._try_until_answered()

    async def resume(self) -> None:
        await self._lease.read(self._load)
        self._check_is_for_here()
        self._state = self._state.changed(takeovers=self._state.takeovers + 1)
        await self._lease.write(partial(background_state.save, id=self._id, state=self._state))
        await self._try_until_answered()

    def _load(self, connection: Connection) -> None:
        self._whole = load_in_slices(objects.read_all(connection, self._id, REQUEST)[0])
        self._response = response_of(connection, self._lease.held)
        self._stored_tokens = objects.read_all(connection, self._id, TOKENS)
        last_number = self._state.events - 1
        (last_part,) = objects.read(connection, self._id, EVENTS, after=last_number - 1)
        self._last_stored_event = load(last_part.data)[-1]

    # Waiting for a model

    @property
    def _may_wait(self) -> bool:
        return time.time() < self._lease.held.created_at + WINDOW_S

    @property
    def _model_name(self) -> str:
        """Return the model to ask. Only the one that has begun the output can go on with it."""
        if self._state.has_output and self._state.model:
            return self._state.model
        return str(self._whole["model"])

    def _check_is_for_here(self) -> None:
        if self._may_wait and self._catalog.lacks(self._lease.held.key, self._model_name):
            raise NotHere

    def _waits_out(self, error: GatewayError) -> bool:
        if not self._may_wait or error.code == _NOT_RESUMED:
            return False
        return is_worth_waiting_out(error)

    async def _try_until_answered(self) -> None:
        for pauses in itertools.count():
            await self._lease.until_store_keeps_up()
            self._check_is_for_here()
            try:
                await self._try_again()
                return
            except GatewayError as error:
                if not self._waits_out(error):
                    await self._fail(error, output=[])
                    return
                await asyncio.sleep(pause_after(error, pauses))

    async def _try_again(self) -> None:
        state = self._state
        if state.takeovers > _MAX_TAKEOVERS or (state.has_output and not state.fingerprint):
            raise _lost("and its reply cannot go on")
        with self._pipeline.begin_resumed(self._id, self._lease.held.key, KIND, state.user, state.billed) as request:
            try:
                chain = await self._prepare(request)
            except GatewayError as error:
                if self._waits_out(error):
                    request.bill.waive()
                raise
            if state.has_output and chain.plan.fingerprint != state.fingerprint:
                raise _lost("and its model has changed since")
            await self._generate(request, chain)

    async def _prepare(self, request: OpenRequest) -> FallbackChain:
        fields = for_model(self._whole | {"model": self._model_name})
        body = await asyncio.to_thread(dump_in_slices, fields)
        continuation = Continuation(reply_id=self._id.removeprefix("resp_"), journal_inputs=self._stored_tokens)
        request.note_operation(CREATE_RESPONSE)
        routed = await self._pipeline.route(request, RawRequest(CREATE_RESPONSE, body, continuation=continuation))
        return await self._pipeline.start(routed.read_here())

    # Billing it once

    async def _generate(self, request: OpenRequest, chain: FallbackChain) -> None:
        """Run the model to the end. Raise for an outage before any new output, so that it can be tried again."""
        # The bill is due only if the store has a write that says so. Otherwise the next worker bills it all.
        request.bill.put_off()
        try:
            await self._store_events(request, chain)
        except GatewayError:
            request.bill.charge()
            raise
        except (asyncio.CancelledError, Lapsed):
            await self._pause(request)
            raise
        except Exception as error:
            if isinstance(error, LeaseLost):
                request.note_cancelled()
            self._bill_if_due(request)
            raise
        request.bill.charge()

    async def _pause(self, request: OpenRequest) -> None:
        """Bill what it has made now, so that its budget counts that while the response waits for a successor."""
        request.note_cancelled()
        is_left_to_successor = not self._is_ending
        try:
            async with asyncio.timeout(_LAST_WRITE_S):
                await request.streams_have_ended()
                counts = map(max, astuple(request.usage), astuple(request.caller.billed_before))
                save = partial(self._save_billed, billed=Usage(*counts))
                await self._lease.write(save, pausing_receipt(self._lease.worker))
            is_left_to_successor = True
            request.bill.charge()
        except LeaseLost:
            is_left_to_successor = False
        except TimeoutError:
            pass
        finally:
            if is_left_to_successor and self._lease.may_hand_over:
                request.note_handed_over()
            self._bill_if_due(request)

    def _bill_if_due(self, request: OpenRequest) -> None:
        """Ask the store whether the response has ended or paused with this worker, unless that is known."""
        worker = self._lease.worker
        if request.bill.is_put_off:
            self._lease.inquire([ending_receipt(worker), pausing_receipt(worker)], request.bill.decide)

    def _save_billed(self, connection: Connection, billed: Usage) -> None:
        # The state is read again, since a write that was interrupted may have committed.
        found = objects.find(connection, KIND, self._id, PYTHON)
        if found:
            background_state.save(connection, self._id, RunState.of(found).changed(billed=billed))

    # Its events

    async def _store_events(self, request: OpenRequest, chain: FallbackChain) -> None:
        if self._state.events < OPENING_EVENTS:
            response = self._response | {"status": "in_progress"}
            self._pending.append({"type": "response.in_progress", "response": response})
            await self._write_pending(chain)

        stored_before = self._state.events
        reading = asyncio.create_task(self._read(chain))
        reading.add_done_callback(lambda _: self._has_news.set())
        try:
            await self._write_while(reading, chain)
            await self._finish(request, reading.result())
        except GatewayError as error:
            has_new_output = self._state.events > stored_before or bool(self._pending)
            if self._waits_out(error) and not has_new_output:
                if not request.has_cost_money:
                    request.bill.waive()
                raise
            request.fail(error)
            await self._fail(error, output_before_failure(chain))
        finally:
            reading.cancel()
            await asyncio.wait([reading])

    async def _read(self, chain: FallbackChain) -> Json:
        """Gather the events that are not stored yet, and return the one that ends the response."""
        to_pass_over = self._state.events - OPENING_EVENTS
        ending = None
        async with aclosing(events_in_lines(chain)) as events:
            async for event in events:
                # A local model's reply can go on from the stored tokens. An upstream's would be paid for and lost.
                if self._lease.has_lapsed and self._lease.may_hand_over and chain.journal_inputs:
                    raise Lapsed
                if event["type"] in OPENINGS:
                    continue
                if event["type"] in ENDINGS:
                    ending = event
                elif to_pass_over > 0:
                    to_pass_over -= 1
                    if to_pass_over == 0 and not _is_same(event, self._last_stored_event):
                        raise _lost(_OTHER_EVENTS)
                else:
                    self._pending.append(event)
                    self._has_news.set()
        if ending is None:
            raise internal()
        if to_pass_over > 0:
            raise _lost(_OTHER_EVENTS)
        return ending

    async def _write_while(self, reading: asyncio.Task[Json], chain: FallbackChain) -> None:
        while not reading.done():
            await self._has_news.wait()
            if self._pending and not reading.done():
                await self._write_pending(chain)
            if not self._pending:
                self._has_news.clear()
            await asyncio.wait([reading], timeout=_WRITE_PERIOD_S)

    async def _write_pending(self, chain: FallbackChain) -> None:
        before = self._state
        events = part_of(self._pending, before.events)
        state = before.changed(status="in_progress", events=events.position + 1, model=chain.model, takeovers=0)
        self._pending = []

        # Tokens count only once there is output, since until then a fallback may begin anew.
        tokens = []
        if state.has_output:
            new_inputs = chain.journal_inputs[before.inputs :]
            tokens = [ObjectPart(position, data) for position, data in enumerate(new_inputs, before.inputs)]
        fingerprint = None
        if chain.journal_inputs:  # an upstream's reply has none, and so has one that is too long to replay
            fingerprint = chain.plan.fingerprint
        state = state.changed(inputs=before.inputs + len(tokens), fingerprint=fingerprint)
        self._lease.may_hand_over = fingerprint is not None or not state.has_output

        def write(connection: Connection) -> None:
            objects.append(connection, self._id, EVENTS, [events])
            objects.append(connection, self._id, TOKENS, tokens)
            background_state.save(connection, self._id, state)

        await self._lease.write(write)
        self._state = state

    async def _finish(self, request: OpenRequest, ending: Json) -> None:
        own_fields = {name: self._response[name] for name in _OWN_FIELDS if name in self._response}
        response = ending["response"] | own_fields
        exchange = Exchange(request.caller, StoreFields.read(self._whole), self._state.new_items)
        packed = await asyncio.to_thread(lambda: records.Packed(exchange.record(response)))
        state = self._state.changed(is_recorded=True)
        events = [*self._pending, ending | {"response": response}]
        config = self._lease.store.config

        def finish(connection: Connection) -> None:
            exchange.add_to_conversation(packed.record, config.lasting_expiry(), connection)
            records.put(connection, packed, config.ttl_s)
            background_state.end(connection, self._id, state, events)

        await self._write_ending(finish)

    async def _fail(self, error: GatewayError, output: list[Json]) -> None:
        events = self._pending + failure_values(error, self._response | {"output": output}, 0)
        await self._write_ending(partial(background_state.end, id=self._id, state=self._state, events=events))

    async def _write_ending(self, work: Callable[[Connection], None]) -> None:
        self._is_ending = True
        await self._lease.write(work, ending_receipt(self._lease.worker))


def _is_same(event: Json, stored: Json | None) -> bool:
    if stored is None:
        return False
    return event | {"sequence_number": stored["sequence_number"]} == stored


def _lost(why: str) -> GatewayError:
    return GatewayError(f"The ingress replica that worked on this response was lost, {why}.", 503, _NOT_RESUMED)
