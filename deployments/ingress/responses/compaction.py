"""A history is compacted by its own route, by a `compaction_trigger`, or by `context_management`."""

import asyncio
import itertools
import time
import uuid
from contextlib import aclosing

from deployments.ingress.pipeline.pipeline import Pipeline
from deployments.ingress.pipeline.reply import Headers, JsonReply, ModelReply
from deployments.ingress.pipeline.route import RoutedRequest
from deployments.ingress.responses.events import (
    DEFAULT_HEARTBEAT_S,
    ENDINGS,
    OPENINGS,
    EventReply,
    Events,
    events_in_lines,
)
from deployments.ingress.responses.summarizing import Summarizer
from gateway.conversation import Json
from gateway.protocols.responses import compaction
from gateway.protocols.responses.body import as_completed, response_to, usage_body
from gateway.protocols.responses.compaction import CompactionFields
from gateway.protocols.responses.stored import StoreFields, in_full
from gateway.sse.payloads import objects_at

_DEFAULT_THRESHOLD_SHARE = 0.8  # of the window
_NOT_FOR_MODEL = ("context_management", "previous_response_id", "conversation")
# The usage is the reply's alone, without the summary's, since it tells a client how full the window is.
_FROM_REPLY = ("status", "incomplete_details", "completed_at", "usage")


class Compaction:
    """This is the compaction that one request asks for."""

    _response: Json  # as it opens

    def __init__(self, pipeline: Pipeline, routed: RoutedRequest) -> None:
        self._pipeline = pipeline
        self._routed = routed.with_reply_id(uuid.uuid4().hex)
        self._summarizer = Summarizer(pipeline, routed)
        self._headers: Headers = []
        self._has_opened = False

    async def compacted(self) -> JsonReply:
        """Return the reply of `/v1/responses/compact`."""
        items = StoreFields.read(await self._whole_fields()).items
        history = compaction.history_in(items)
        summary_item = await self._summarizer.item(history, [])
        kept = await asyncio.to_thread(compaction.kept_beside_summary, items)
        output = [in_full(item, f"item_{uuid.uuid4().hex}_i0") for item in kept]
        body = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response.compaction",
            "created_at": int(time.time()),
            "output": [*output, summary_item],
            "usage": usage_body(self._summarizer.usage),
        }
        return JsonReply(body, await self._summarizer.left_out_of(history))

    async def reply(self, asked: CompactionFields, streams: bool) -> ModelReply:
        """Return a response whose first output is the compaction item, or a plain one if none is needed yet."""
        routed = self._routed
        whole = dict(await self._whole_fields())
        history = compaction.history_in(StoreFields.read(whole).items)

        recent: list[Json] = []
        follow_up = None
        if not asked.is_triggered:
            recent = compaction.unanswered(history)
            follow_up = {name: value for name, value in whole.items() if name not in _NOT_FOR_MODEL}
            if recent == history or not await self._is_over_threshold(asked, follow_up):
                as_sent = routed.incoming.fields | {"context_management": None}
                return await self._pipeline.start(routed.with_fields(as_sent))

        if not self._headers:
            self._headers += await self._summarizer.left_out_of(history)
        save = await self._pipeline.history.saving(routed, whole)
        self._response = response_to(whole, routed.new_reply_id(), routed.asked)
        older = history[: len(history) - len(recent)]
        events = self._events(older, recent, follow_up)
        return EventReply(_numbered(events), streams, save, self._headers)

    async def _whole_fields(self) -> Json:
        routed = self._routed
        known = routed.continuation.known_responses
        return await self._pipeline.history.filled_in(routed.caller, routed.incoming.fields, known)

    async def _is_over_threshold(self, asked: CompactionFields, fields: Json) -> bool:
        usual = int(_DEFAULT_THRESHOLD_SHARE * await self._summarizer.window())
        threshold = asked.context_management[-1].compact_threshold or usual
        if self._summarizer.is_local:  # an upstream's window is only assumed
            threshold = min(threshold, usual)
        tokens, headers = await self._summarizer.count(fields)
        self._headers += headers
        return tokens > threshold

    async def _events(self, older: list[Json], recent: list[Json], follow_up: Json | None) -> Events:
        """Give the compaction item, and then the model's reply to the `follow_up` fields if there are any."""
        heartbeat_s = self._routed.config.heartbeat_s or DEFAULT_HEARTBEAT_S
        summarizing = asyncio.create_task(self._summarizer.item(older, recent))
        try:
            await asyncio.wait([summarizing], timeout=heartbeat_s)
            while not summarizing.done():
                yield self._sign_of_life()
                await asyncio.wait([summarizing], timeout=heartbeat_s)
            item = summarizing.result()
        finally:
            summarizing.cancel()
            await asyncio.wait([summarizing])

        yield self._sign_of_life()
        yield {"type": "response.output_item.added", "output_index": 0, "item": item}
        yield {"type": "response.output_item.done", "output_index": 0, "item": item}
        if follow_up is None:
            completed = as_completed(self._response, [item], self._summarizer.usage)
            yield {"type": "response.completed", "response": completed}
            return

        instructions = filter(compaction.is_instruction, StoreFields.read(follow_up).items)
        fields = follow_up | {"input": [*instructions, item], "stream": True, "store": False}
        reply = await self._pipeline.start(self._routed.with_fields(fields).read_here())
        async with aclosing(events_in_lines(reply, heartbeats=True)) as events:
            async for event in events:
                if event["type"] in ENDINGS and reply.headers:
                    self._headers[:] = reply.headers
                yield self._behind(item, event)

    def _behind(self, item: Json, event: Json) -> Json:
        """Turn an event of the model's reply into one of the response that has `item` as its first output."""
        if event["type"] in OPENINGS:
            return self._sign_of_life()
        if event["type"] in ENDINGS:
            made = event["response"]
            ending = {name: made.get(name) for name in _FROM_REPLY}
            output = [item, *objects_at(made, "output")]
            return event | {"response": self._response | ending | {"output": output}}
        if "output_index" in event:
            return event | {"output_index": event["output_index"] + 1}
        return event

    def _sign_of_life(self) -> Json:
        """Return the event that opens the response, and after that one which says that it is still in progress."""
        if self._has_opened:
            return {"type": "response.in_progress", "response": self._response}
        self._has_opened = True
        return {"type": "response.created", "response": self._response}


async def _numbered(events: Events) -> Events:
    numbers = itertools.count()
    async with aclosing(events):
        async for event in events:
            if event:
                yield event | {"sequence_number": next(numbers)}
            else:
                yield None
