"""When a batch's line fails, this finds out whether the line or its model is at fault, and waits for the model."""

import asyncio
import time

from deployments.ingress.catalog.catalog import Catalog
from deployments.ingress.pipeline.pipeline import Pipeline
from deployments.ingress.pipeline.route import RawRequest
from deployments.store.leases import Lease
from deployments.util.log import logger
from gateway.batches.retries import Cause, ModelRetries, cause_of_failure, pause_after, probe_for
from gateway.errors import GatewayError
from gateway.protocols.common.json_slices import dump_in_slices
from gateway.protocols.common.protocol import Operation

_ABSENT_PAUSE_S = 0.5


class Outages:
    """A batch has one of these for each model that its lines ask for."""

    def __init__(self, pipeline: Pipeline, catalog: Catalog, lease: Lease, operation: Operation, model: str) -> None:
        self._pipeline = pipeline
        self._catalog = catalog
        self._lease = lease
        self._model = model
        self._probing = probe_for(operation)
        self._retries = ModelRetries()
        self._has_warned = False
        # Lines start one at a time, so that a limit refuses only one. None starts during a probe.
        self.starting = asyncio.Lock()

    @property
    def is_absent(self) -> bool:
        """Tell whether this gateway lacks the batch's key or the model."""
        return self._catalog.lacks(self._lease.held.key, self._model or None)

    def note_answer(self, began_at: float) -> None:
        self._retries.note_answer(began_at)

    async def until_over(self) -> None:
        """Wait until a request may be sent: the model's pause is over, and the store can take the result."""
        await asyncio.sleep(self._retries.paused_until - time.monotonic())
        while self.is_absent:  # noqa: ASYNC110
            await asyncio.sleep(_ABSENT_PAUSE_S)
        await self._lease.until_store_keeps_up()

    async def cause_of(self, error: GatewayError, began_at: float, first_sent_at: float) -> Cause:
        """Judge the failure of a line's try. The result is never `UNCLEAR`."""
        cause = cause_of_failure(error)
        if cause is Cause.OUTAGE:
            self._note_outage(error, began_at)
        if cause is not Cause.UNCLEAR:
            return cause
        if self._probing:
            await self._until_model_answers(error)
        elif not self._retries.has_answered_since(first_sent_at):  # only another line can show that it is up
            self._note_outage(error, began_at)
        if self._retries.was_down_since(began_at):
            return Cause.OUTAGE
        return Cause.MISHAP

    def _note_outage(self, error: GatewayError, began_at: float) -> None:
        self._retries.note_outage(error, began_at, time.monotonic())
        if not self._has_warned:
            self._has_warned = True
            message = "Batch %s waits for model %a, which has answered %d."
            logger.warning(message, self._lease.held.id, self._model, error.status)

    async def _until_model_answers(self, error: GatewayError) -> None:
        """Wait until the model has answered something else: another line, or else a request of a few tokens.

        The failed line is not sent meanwhile, and no new one is, since the upstream may bill each of them.
        """
        failed_at = time.monotonic()
        await asyncio.sleep(pause_after(error, 0))
        async with self.starting:
            while not self._retries.has_answered_since(failed_at):
                await self._probe(error)

    async def _probe(self, lines_error: GatewayError) -> None:
        assert self._probing and self._probing.probe
        await self.until_over()
        raw = RawRequest(self._probing, dump_in_slices(self._probing.probe | {"model": self._model}))
        began_at = time.monotonic()
        batch = self._lease.held
        with self._pipeline.begin_line(f"{batch.id}-probe", batch.key, batch.kind) as request:
            try:
                reply = await self._pipeline.run(request, raw)
                await reply.whole()
            except GatewayError as error:
                request.fail(error)
                if not request.has_cost_money:
                    request.bill.waive()
                lacks_only_probes_route = error.status == 404 and lines_error.status != 404
                seems_down = cause_of_failure(error) in (Cause.OUTAGE, Cause.UNCLEAR) and not lacks_only_probes_route
                if seems_down or self.is_absent:
                    self._note_outage(error, began_at)
                    return
        self._retries.note_answer(began_at)  # a refusal also shows that it is up
