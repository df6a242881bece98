"""A `BatchRun` runs one batch.

A line stays in the store until the transaction that stores its result. So after any interruption, the lines that are
left are exactly those that have none.
"""

import asyncio
import time
from contextlib import suppress
from functools import partial
from itertools import starmap

from msgspec import convert, to_builtins
from sqlalchemy import Connection

from deployments.ingress.batches import files
from deployments.ingress.batches.lines import BatchTools, Lines
from deployments.ingress.batches.results import LINES, LINES_IN_STATEMENT, WRITE_PERIOD_S, Results
from deployments.store import objects
from deployments.store.leases import Lease, LeaseLost, NotHere
from deployments.store.objects import ObjectPart
from gateway.access.keys import PYTHON
from gateway.batches.format import WINDOW_S, BatchFormat, BatchProgress, Outcome, Result
from gateway.batches.lines import LineReader
from gateway.errors import GatewayError
from gateway.protocols.common.wire import parse_body

_LAST_WRITE_S = 2


class BatchRun:
    def __init__(self, tools: BatchTools, format: BatchFormat, lease: Lease) -> None:
        self._catalog = tools.catalog
        self._format = format
        self._lease = lease
        self._id = lease.held.id
        self._progress = convert(lease.held.state, BatchProgress)
        self._results = Results(format, lease, self._progress)
        self._lines = Lines(tools, format, lease, self._progress, self._results)

    async def run(self) -> None:
        if self._progress.total is None:
            await self._check_lines()
        if not self._progress.problems:
            try:
                await self._run_lines()
            except asyncio.CancelledError:
                with suppress(LeaseLost, TimeoutError):
                    async with asyncio.timeout(_LAST_WRITE_S):
                        await self._results.write()
                raise
            finally:
                self._results.leave()
        await self._lease.write(self._end)

    async def _run_lines(self) -> None:
        progress = self._progress
        lacks_all = all(self._lines.is_absent(model) for model in progress.waits_for)
        if progress.waits_for and lacks_all and not self._interruption():
            raise NotHere
        progress.waits_for = []
        async with asyncio.TaskGroup() as group:
            running = group.create_task(self._lines.run())
            while not (running.done() or self._interruption() or progress.waits_for):
                await asyncio.wait([running], timeout=WRITE_PERIOD_S)
                await self._results.write()
                progress.waits_for = self._lines.only_absent_models()
            running.cancel()
        await self._results.write()
        if progress.waits_for and not self._interruption():
            await self._save_progress()
            raise NotHere
        await self._give_up_lines(self._interruption() or "canceled")

    def _interruption(self) -> Outcome | None:
        held = self._lease.held
        if held.cancelled_at:
            return "canceled"
        if time.time() > held.created_at + WINDOW_S:
            return "expired"
        return None

    async def _save_progress(self) -> None:
        await self._lease.write(partial(objects.update, id=self._id, state=to_builtins(self._progress)))

    async def _check_lines(self) -> None:
        """Check the input file, and copy its lines. If this was begun before, they come to the same positions."""
        progress = self._progress
        reader = LineReader(self._format, progress, self._catalog.config.limits.body_bytes)
        try:
            async for data in files.content_of(self._lease.store, files.KIND, progress.input_id, PYTHON):
                await self._copy_lines(reader, data)
            await self._copy_lines(reader, b"")
        except GatewayError as error:
            if error.status != 404:
                raise
            problem = {"code": error.code, "line": None, "message": error.message, "param": "input_file_id"}
            reader.problems.append(problem)

        progress.problems = reader.problems
        if not reader.problems:
            progress.total = reader.count
            progress.began_at = time.time()
            await self._save_progress()

    async def _copy_lines(self, reader: LineReader, data: bytes) -> None:
        lines = list(starmap(ObjectPart, await asyncio.to_thread(reader.push, data)))
        if reader.problems:  # nothing will run, and the rest is only checked
            return
        for start in range(0, len(lines), LINES_IN_STATEMENT):
            some_lines = lines[start : start + LINES_IN_STATEMENT]
            await self._lease.write(partial(objects.append, id=self._id, series=LINES, new=some_lines))

    async def _give_up_lines(self, outcome: Outcome) -> None:
        while parts := await self._lease.read(partial(objects.read, id=self._id, series=LINES)):
            custom_ids = await asyncio.to_thread(self._custom_ids_in, parts)
            for part, custom_id in zip(parts, custom_ids, strict=True):
                await self._results.add(part.position, Result(custom_id, outcome))
            await self._results.write()

    def _custom_ids_in(self, parts: list[ObjectPart]) -> list[str]:
        return [self._format.read_line(parse_body(part.data), self._progress).custom_id for part in parts]

    def _end(self, connection: Connection) -> None:
        """Show the files that have results, and end the lease. Anthropic's batches hold their results themselves."""
        progress = self._progress
        now = time.time()
        progress.ended_at = now
        objects.remove(connection, self._id, LINES)
        for file_id in {progress.output_id, progress.error_id} - {self._id}:
            size = progress.sizes.get(file_id)
            if size:
                expires_at = now + progress.keep_s
                objects.update(connection, file_id, kind=files.KIND, size=size, created_at=now, expires_at=expires_at)
            else:
                objects.delete(connection, file_id)
        self._lease.end(connection, state=to_builtins(progress), size=progress.sizes.get(self._id, 0))
