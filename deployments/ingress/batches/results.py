"""This module takes a batch's results to the store. A line is billed once its result is there, and so only once."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import orjson
from msgspec import to_builtins
from sqlalchemy import Connection

from deployments.ingress.batches import files
from deployments.store import objects, receipts
from deployments.store.leases import Lease
from deployments.store.objects import ObjectPart
from deployments.usage.bill import Bill
from deployments.util.threads import INLINE_BODY_BYTES, compute
from gateway.batches.format import BatchFormat, BatchProgress, Outcome, Result
from gateway.events import Usage
from gateway.relay.usage import UsageCounter
from gateway.sse.payloads import load

LINES = "lines"
WRITE_PERIOD_S = 0.25
LINES_IN_STATEMENT = 1000
_MAX_UNWRITTEN_BYTES = 8 << 20
_LINE_BREAKS = bytes.maketrans(b"\r\n", b"  ")  # in an upstream's JSON, they can only be layout


class _Unwritten(NamedTuple):
    position: int
    outcome: Outcome
    line: bytes
    usage: Usage


class _Write(NamedTuple):
    results: list[_Unwritten]
    work: Callable[[Connection], None]
    receipt: str


class Results:
    def __init__(self, format: BatchFormat, lease: Lease, progress: BatchProgress) -> None:
        self._format = format
        self._lease = lease
        self._progress = progress
        self._unwritten: list[_Unwritten] = []
        self._unwritten_bytes = 0
        self._unconfirmed: _Write | None = None  # a write that was interrupted, and may or may not have committed
        self._bills: dict[int, Bill] = {}  # of each line's latest try, by its position

    def bill_later(self, position: int, bill: Bill) -> None:
        bill.put_off()
        self._bills[position] = bill

    def waive(self, position: int) -> None:
        """Bill nothing for a try that is made again."""
        bill = self._bills.pop(position, None)
        if bill:
            bill.waive()

    def charge(self, position: int) -> None:
        """Bill a try that has failed, since an upstream has billed the operator for it."""
        bill = self._bills.pop(position, None)
        if bill:
            bill.charge()

    def leave(self) -> None:
        """Bill nothing more, since the batch leaves this ingress. The next one runs the lines with no result.

        The lines of a write that was interrupted are billed if that turns out to have committed.
        """
        if self._unconfirmed:
            bills = self._take_bills(self._unconfirmed)
            self._lease.inquire([self._unconfirmed.receipt], partial(_decide, bills))
        for position in list(self._bills):
            self.waive(position)

    async def wait_for_room(self) -> None:
        while self._unwritten_bytes > _MAX_UNWRITTEN_BYTES:  # noqa: ASYNC110
            await asyncio.sleep(WRITE_PERIOD_S)

    async def add(self, position: int, result: Result) -> None:
        is_small = len(result.body) <= 8 * INLINE_BODY_BYTES
        unwritten = await compute(is_small, partial(self._encode, position, result))
        self._unwritten.append(unwritten)
        self._unwritten_bytes += len(unwritten.line)

    async def write(self) -> None:
        await self._confirm()
        if self._unwritten:
            self._unconfirmed = self._next_write()
            await self._confirm()

    def _encode(self, position: int, result: Result) -> _Unwritten:
        meter = UsageCounter()
        if result.body:
            meter.read(load(result.body))
        on_one_line = result._replace(body=result.body.translate(_LINE_BREAKS))
        line = orjson.dumps(self._format.write_result(on_one_line)) + b"\n"
        return _Unwritten(position, result.outcome, line, meter.usage or Usage(0, 0, 0))

    async def _confirm(self) -> None:
        if self._unconfirmed is None:
            return
        await self._lease.write(self._unconfirmed.work, self._unconfirmed.receipt)
        self._unwritten_bytes -= sum(len(result.line) for result in self._unconfirmed.results)
        _decide(self._take_bills(self._unconfirmed), are_due=True)
        self._unconfirmed = None

    def _take_bills(self, write: _Write) -> list[Bill]:
        positions = [result.position for result in write.results]
        return [self._bills.pop(position) for position in positions if position in self._bills]

    def _next_write(self) -> _Write:
        results = self._unwritten
        self._unwritten = []
        progress = self._progress
        parts = defaultdict(list)
        for result in results:
            file_id = progress.output_id if result.outcome == "succeeded" else progress.error_id
            parts[file_id].append(ObjectPart(result.position, result.line))
            progress.counts[result.outcome] = progress.counts.get(result.outcome, 0) + 1
            progress.sizes[file_id] = progress.sizes.get(file_id, 0) + len(result.line)
            progress.usage += result.usage
        state = to_builtins(progress)
        positions = [result.position for result in results]
        batch_id = self._lease.held.id

        def work(connection: Connection) -> None:
            for file_id, new in parts.items():
                objects.append(connection, file_id, files.CONTENT, new)
            for start in range(0, len(positions), LINES_IN_STATEMENT):
                objects.remove(connection, batch_id, LINES, positions[start : start + LINES_IN_STATEMENT])
            objects.update(connection, batch_id, state=state)

        return _Write(results, work, receipts.new_id())


def _decide(bills: list[Bill], are_due: bool) -> None:
    for bill in bills:
        bill.decide(are_due)
