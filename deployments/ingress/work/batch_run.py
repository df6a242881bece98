"""Runs one batch.

A line stays in the store until the transaction that stores its result. So after any interruption, the lines that are
left are exactly those that have none.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from functools import partial
from itertools import starmap
from typing import TYPE_CHECKING

import orjson
from msgspec import convert, to_builtins
from sqlalchemy import Connection

from deployments.ingress.pipeline.read import RawRequest
from deployments.ingress.work import files
from deployments.ingress.work.batch_turns import Turns
from deployments.ingress.work.leases import Lease
from deployments.store import objects
from deployments.store.objects import Part
from deployments.store.store import STORE_UNAVAILABLE
from deployments.util.log import logger
from deployments.util.threads import INLINE_BODY_BYTES, compute
from gateway.access.keys import PYTHON
from gateway.batches.format import WINDOW_S, BatchFormat, Outcome, Progress, Result
from gateway.batches.lines import LineReader
from gateway.errors import NO_QUOTA, GatewayError, internal
from gateway.events import Usage
from gateway.protocols import operation_named
from gateway.protocols.common.json_slices import dump_in_slices
from gateway.protocols.common.wire import parse_body
from gateway.relay.usage import UsageCounter
from gateway.sse.payloads import load

if TYPE_CHECKING:
    from deployments.ingress.service import Service

LINES = "lines"
_WRITE_PERIOD_S = 0.25
_MAX_UNWRITTEN_BYTES = 8 << 20
_TRIES = 3  # for a failure. A line waits for as long as a limit or a full model holds it back.
_WAITING_CODES = (
    "overloaded",
    "timeout",
    "model_unavailable",
    "shutting_down",
    "limits_unavailable",
    STORE_UNAVAILABLE,
)
_LINE_BREAKS = bytes.maketrans(b"\r\n", b"  ")  # in an upstream's JSON, they can only be layout


class BatchRun:
    def __init__(self, service: "Service", turns: Turns, format: BatchFormat, lease: Lease) -> None:
        self._service, self._turns, self._format, self._lease = service, turns, format, lease
        self._id, self._progress = lease.held.id, convert(lease.held.state, Progress)
        self._operation = operation_named(self._progress.operation)
        self._starting = asyncio.Lock()  # lines start one at a time, so that a limit refuses only one of them
        self._unwritten: list[tuple[int, Outcome, bytes, Usage]] = []
        self._unwritten_bytes = 0
        self._paused_until = 0.0

    async def run(self) -> None:
        if self._progress.total is None:
            await self._check_lines()
        if not self._progress.problems:
            async with asyncio.TaskGroup() as group:
                running = group.create_task(self._run_lines())
                while not (running.done() or self._interruption()):
                    await asyncio.wait([running], timeout=_WRITE_PERIOD_S)
                    await self._write_results()
                running.cancel()
            await self._write_results()
            await self._give_up_lines(self._interruption() or "canceled")
        await self._lease.write(self._end)

    def _interruption(self) -> Outcome | None:
        held = self._lease.held
        return "canceled" if held.cancelled_at else "expired" if time.time() > held.created_at + WINDOW_S else None

    async def _check_lines(self) -> None:
        """It may have been begun before. The same lines then come to the same positions."""
        progress = self._progress
        reader = LineReader(self._format, progress, self._service.config.limits.body_bytes)

        async def take(data: bytes) -> None:
            lines = [*starmap(Part, await asyncio.to_thread(reader.push, data))]
            for start in range(0, 0 if reader.problems else len(lines), 1000):
                await self._lease.write(
                    partial(objects.append, id=self._id, series=LINES, new=lines[start : start + 1000])
                )

        try:
            async for data in files.content_of(self._lease.store, files.KIND, progress.input_id, PYTHON):
                await take(data)
            await take(b"")
        except GatewayError as error:
            if error.status != 404:
                raise
            reader.problems.append(
                {"code": error.code, "line": None, "message": error.message, "param": "input_file_id"}
            )
        progress.problems = reader.problems
        if not reader.problems:
            progress.total, progress.began_at = reader.count, time.time()
            await self._lease.write(partial(objects.update, id=self._id, state=to_builtins(progress)))

    async def _lines(self) -> AsyncIterator[Part]:
        after = None
        while parts := await self._lease.read(partial(objects.read, id=self._id, series=LINES, after=after)):
            after = parts[-1].position
            for part in parts:
                yield part

    async def _run_lines(self) -> None:
        async with asyncio.TaskGroup() as group:
            async for part in self._lines():
                while self._unwritten_bytes > _MAX_UNWRITTEN_BYTES:  # noqa: ASYNC110
                    await asyncio.sleep(_WRITE_PERIOD_S)
                group.create_task(self._run_line(part, has_begun := asyncio.Event()))
                await has_begun.wait()

    async def _run_line(self, part: Part, has_begun: asyncio.Event) -> None:
        custom_id, body = await compute(len(part.data) <= INLINE_BODY_BYTES, lambda: self._request_in(part.data))
        tries, id = 0, f"{self._id}-{part.position}"
        while True:
            try:
                reply, headers = await self._reply(id, body, has_begun)
                result = Result(custom_id, "succeeded", reply, None, id, headers)
                break
            except GatewayError as error:
                is_waiting = error.code in _WAITING_CODES or (error.status == 429 and error.code != NO_QUOTA)
                tries += not is_waiting
                if not is_waiting and (error.status < 500 or tries == _TRIES):
                    result = Result(custom_id, "errored", b"", error, id)
                    break
                pause_s = min(error.retry_after_s or 1 + tries, 60)
                if is_waiting:  # the whole batch pauses, since its other lines would fare no better
                    self._paused_until = max(self._paused_until, time.monotonic() + pause_s)
                else:
                    await asyncio.sleep(pause_s)
        has_begun.set()
        await self._note(part.position, result)

    def _request_in(self, data: bytes) -> tuple[str, bytes]:
        custom_id, body = self._format.read_line(parse_body(data), self._progress)
        unstreamed = {
            name: value for name, value in body.items() if name not in ("stream", "stream_options", "background")
        }
        return custom_id, dump_in_slices(unstreamed)

    async def _reply(self, id: str, body: bytes, has_begun: asyncio.Event) -> tuple[bytes, list[tuple[str, str]]]:
        async with AsyncExitStack() as stack:
            try:
                async with self._starting:
                    await asyncio.sleep(self._paused_until - time.monotonic())
                    await stack.enter_async_context(self._turns.of_key(self._lease.held.key, len(body)))
                    request = stack.enter_context(self._service.begin_work(self._lease.held.key, id, self._format.kind))
                    request.is_batch = True
                    reply = await self._service.run_model(request, RawRequest(self._operation, body))
                    await stack.enter_async_context(self._turns.at_model(request.model or ""))
                has_begun.set()
                return await reply.whole(), reply.headers
            except GatewayError:
                raise
            except Exception:
                logger.exception("A line of a batch failed.")
                raise internal() from None

    async def _note(self, position: int, result: Result) -> None:
        def encoded() -> tuple[bytes, Usage]:
            (meter := UsageCounter()).read(load(result.body) if result.body else None)
            line = orjson.dumps(self._format.write_result(result._replace(body=result.body.translate(_LINE_BREAKS))))
            return line + b"\n", meter.usage or Usage(0, 0, 0)

        line, usage = await compute(len(result.body) <= 8 * INLINE_BODY_BYTES, encoded)
        self._unwritten.append((position, result.outcome, line, usage))
        self._unwritten_bytes += len(line)

    async def _write_results(self) -> None:
        results, self._unwritten, progress = self._unwritten, [], self._progress
        if not results:
            return
        parts = defaultdict(list)
        for position, outcome, line, usage in results:
            parts[id := progress.output_id if outcome == "succeeded" else progress.error_id].append(
                Part(position, line)
            )
            progress.counts[outcome] = progress.counts.get(outcome, 0) + 1
            progress.sizes[id] = progress.sizes.get(id, 0) + len(line)
            progress.usage += usage
        state = to_builtins(progress)

        def write(connection: Connection) -> None:
            for id, new in parts.items():
                objects.append(connection, id, files.CONTENT, new)
            for start in range(0, len(results), 1000):
                objects.remove(connection, self._id, LINES, [each[0] for each in results[start : start + 1000]])
            objects.update(connection, self._id, state=state)

        await self._lease.write(write)
        self._unwritten_bytes -= sum(len(each[2]) for each in results)

    async def _give_up_lines(self, outcome: Outcome) -> None:
        def ids_in(parts: list[Part]) -> list[str]:
            return [self._format.read_line(parse_body(each.data), self._progress).custom_id for each in parts]

        while parts := await self._lease.read(partial(objects.read, id=self._id, series=LINES)):
            for part, custom_id in zip(parts, await asyncio.to_thread(ids_in, parts), strict=True):
                await self._note(part.position, Result(custom_id, outcome))
            await self._write_results()

    def _end(self, connection: Connection) -> None:
        progress = self._progress
        progress.ended_at = now = time.time()
        objects.remove(connection, self._id, LINES)
        for id in {progress.output_id, progress.error_id} - {self._id}:
            if size := progress.sizes.get(id):
                objects.update(
                    connection, id, kind=files.KIND, size=size, created_at=now, expires_at=now + progress.keep_s
                )
            else:
                objects.delete(connection, id)
        self._lease.end(connection, state=to_builtins(progress), size=progress.sizes.get(self._id, 0))
