"""This module runs a batch's lines. Each model has a lane of its own, so that one which is down holds back no other."""

import asyncio
import time
from collections import deque
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial

from deployments.ingress.batches.outages import Outages
from deployments.ingress.batches.results import LINES, Results
from deployments.ingress.batches.turns import Turns
from deployments.ingress.catalog.catalog import Catalog
from deployments.ingress.pipeline.pipeline import Pipeline
from deployments.ingress.pipeline.reply import Headers, ModelReply
from deployments.ingress.pipeline.request import OpenRequest
from deployments.ingress.pipeline.route import RawRequest
from deployments.store import objects
from deployments.store.leases import Lease
from deployments.store.objects import ObjectPart
from deployments.util.log import logger
from deployments.util.threads import INLINE_BODY_BYTES, compute
from gateway.batches.format import BatchFormat, BatchProgress, Result
from gateway.batches.retries import TRIES, Cause, cause_of_failure, pause_after
from gateway.errors import GatewayError, internal
from gateway.protocols import operation_named
from gateway.protocols.common.json_slices import dump_in_slices
from gateway.protocols.common.wire import parse_body
from gateway.routing.aliases import matches_any

_NO_MODEL = ""  # the lane of lines whose model no gateway had, and which are refused at once
_IGNORED_FIELDS = ("stream", "stream_options", "background")


@dataclass(frozen=True, slots=True)
class BatchTools:
    """These are the parts of the ingress that all of its batches use."""

    pipeline: Pipeline
    catalog: Catalog
    turns: Turns


@dataclass(slots=True)
class _Lane:
    """This is the queue of a batch's lines for one model."""

    model: str
    outages: Outages
    positions: deque[int] = field(default_factory=deque)  # of the lines that have not begun
    has_reader: bool = False
    under_way: int = 0
    at_model: int = 0  # among those


@dataclass(slots=True)
class _Try:
    """This is one try at a line."""

    request_id: str
    position: int
    body: bytes
    has_begun: asyncio.Event  # its lane then starts the next line
    began_at: float = field(default_factory=time.monotonic)
    request: OpenRequest | None = None


class Lines:
    def __init__(
        self, tools: BatchTools, format: BatchFormat, lease: Lease, progress: BatchProgress, results: Results
    ) -> None:
        self._pipeline = tools.pipeline
        self._catalog = tools.catalog
        self._turns = tools.turns
        self._format = format
        self._lease = lease
        self._progress = progress
        self._results = results
        self._operation = operation_named(progress.operation)
        self._lanes: dict[str, _Lane] = {}
        self._is_sorted = False

    def is_absent(self, model: str) -> bool:
        """Tell whether this gateway lacks the key or the model that the batch was made for."""
        return self._catalog.lacks(self._lease.held.key, model or None)

    def only_absent_models(self) -> list[str]:
        """Return the models that the remaining lines ask for, if this gateway can run none of them."""
        if any(lane.at_model for lane in self._lanes.values()):
            return []
        unfinished = [lane.model for lane in self._lanes.values() if lane.positions or lane.under_way]
        if self._is_sorted and all(map(self.is_absent, unfinished)):
            return unfinished
        return []

    async def run(self) -> None:
        """Sort the lines into their lanes, and return when all have a result."""
        async with asyncio.TaskGroup() as group:
            after = None
            while parts := await self._read(after):
                after = parts[-1].position
                models = await asyncio.to_thread(self._models_of, parts)
                for part, model in zip(parts, models, strict=True):
                    self._enqueue(part.position, model, group)
            self._is_sorted = True

    def _enqueue(self, position: int, model: str, group: asyncio.TaskGroup) -> None:
        if model not in self._lanes:
            outages = Outages(self._pipeline, self._catalog, self._lease, self._operation, model)
            self._lanes[model] = _Lane(model, outages)
        lane = self._lanes[model]
        lane.positions.append(position)
        if not lane.has_reader:
            lane.has_reader = True
            group.create_task(self._start_lines(lane, group))

    async def _read(self, after: int | None) -> list[ObjectPart]:
        return await self._lease.read(partial(objects.read, id=self._lease.held.id, series=LINES, after=after))

    def _models_of(self, parts: list[ObjectPart]) -> list[str]:
        return [self._model_of(part) for part in parts]

    def _model_of(self, part: ObjectPart) -> str:
        line = self._format.read_line(parse_body(part.data), self._progress)
        name = line.body.get("model")
        if not isinstance(name, str):
            return _NO_MODEL
        known = self._progress.models  # a batch in an older store has none, and may have been made for any
        if known is None or matches_any(name, known):
            return name
        return _NO_MODEL

    async def _start_lines(self, lane: _Lane, group: asyncio.TaskGroup) -> None:
        """Read the lane's lines again and start them. It keeps only their positions, since it may wait for hours."""
        while lane.positions:
            for part in await self._read(lane.positions[0] - 1):
                if lane.positions and part.position == lane.positions[0]:
                    await self._results.wait_for_room()
                    lane.positions.popleft()
                    lane.under_way += 1
                    has_begun = asyncio.Event()
                    group.create_task(self._run_line(lane, part, has_begun))
                    await has_begun.wait()
        lane.has_reader = False

    async def _run_line(self, lane: _Lane, part: ObjectPart, has_begun: asyncio.Event) -> None:
        custom_id, body = await compute(len(part.data) <= INLINE_BODY_BYTES, lambda: self._request_in(part.data))
        request_id = f"{self._lease.held.id}-{part.position}"
        failures = 0
        first_sent_at = None
        while True:
            attempt = _Try(request_id, part.position, body, has_begun)
            try:
                reply, headers = await self._reply(lane, attempt)
            except GatewayError as error:
                first_sent_at = first_sent_at or attempt.began_at
                has_cost_money = attempt.request is not None and attempt.request.has_cost_money
                if has_cost_money:
                    self._results.charge(part.position)
                if attempt.request and cause_of_failure(error) is Cause.UNCLEAR:
                    # The wait may be long, and the probe needs some of the budget too.
                    attempt.request.bill.free_reservation()
                cause = await lane.outages.cause_of(error, attempt.began_at, first_sent_at)
                if has_cost_money or cause is not Cause.OUTAGE:
                    failures += 1
                if cause is Cause.REFUSAL or failures == TRIES:
                    result = Result(custom_id, "errored", b"", error, request_id)
                    break
                self._results.waive(part.position)
                if cause is not Cause.OUTAGE:
                    await asyncio.sleep(pause_after(error, failures))
            else:
                lane.outages.note_answer(attempt.began_at)
                result = Result(custom_id, "succeeded", reply, None, request_id, headers)
                break
        has_begun.set()
        await self._results.add(part.position, result)
        lane.under_way -= 1

    def _request_in(self, data: bytes) -> tuple[str, bytes]:
        custom_id, body = self._format.read_line(parse_body(data), self._progress)
        fields = {name: value for name, value in body.items() if name not in _IGNORED_FIELDS}
        return custom_id, dump_in_slices(fields)

    async def _reply(self, lane: _Lane, attempt: _Try) -> tuple[bytes, Headers]:
        async with AsyncExitStack() as held:
            try:
                async with lane.outages.starting:
                    reply = await self._prepare(lane, attempt, held)
                attempt.has_begun.set()
                lane.at_model += 1
                try:
                    return await reply.whole(), reply.headers
                finally:
                    lane.at_model -= 1
            except GatewayError as error:
                is_unknown = error.code in ("model_not_found", "invalid_api_key")
                if is_unknown and lane.outages.is_absent:  # it was removed just now
                    raise GatewayError(error.message, 503, "model_unavailable") from None
                raise
            except Exception:
                logger.exception("A line of a batch failed.")
                raise internal() from None

    async def _prepare(self, lane: _Lane, attempt: _Try, held: AsyncExitStack) -> ModelReply:
        """Wait for the line's turn, and prepare it. Its turns and its request last until `held` is closed."""
        await lane.outages.until_over()
        key_id = self._lease.held.key
        await held.enter_async_context(self._turns.of_key(key_id, len(attempt.body)))

        attempt.began_at = time.monotonic()
        request = held.enter_context(self._pipeline.begin_line(attempt.request_id, key_id, self._format.kind))
        attempt.request = request
        self._results.bill_later(attempt.position, request.bill)
        reply = await self._pipeline.run(request, RawRequest(self._operation, attempt.body))
        await held.enter_async_context(self._turns.at_model(request.last_attempt.model))
        return reply
