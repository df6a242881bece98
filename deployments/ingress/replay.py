"""The `Replayer` runs one captured request on another model, for `raygate replay`. It goes the way of any request."""

import asyncio
import time
import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any

from deployments.captures.writer import CaptureWriter
from deployments.ingress.batches.turns import Turns
from deployments.ingress.catalog.catalog import Catalog
from deployments.ingress.catalog.local import GenerativeModel, LoraModel
from deployments.ingress.catalog.upstream import Upstream
from deployments.ingress.pipeline.pipeline import Pipeline
from deployments.ingress.pipeline.route import RawRequest
from deployments.store import captures
from deployments.store.current import CurrentStore
from gateway.access.caller import Replay
from gateway.access.keys import PYTHON, Key
from gateway.batches.retries import Cause, cause_of_failure, pause_after
from gateway.captures.capture import Capture
from gateway.captures.query import CaptureFilter
from gateway.conversation import Json
from gateway.errors import GatewayError, invalid
from gateway.protocols.common.json_slices import dump_in_slices
from gateway.protocols.openai.protocol import CHAT, COMPLETIONS
from gateway.replay.agreement import Agreement, Score, greedy_agreement, sampled_agreement
from gateway.replay.comparison import Comparison, refused_side, request_for, side_of, why_not_scored

_OUTAGE_PAUSES = 5


class _NotScored(Exception):
    """Its message says why."""


class _Refused(Exception):
    """No model has got the request."""

    def __init__(self, error: GatewayError) -> None:
        self.error = error


class Replayer:
    def __init__(
        self, pipeline: Pipeline, catalog: Catalog, store: CurrentStore, writer: CaptureWriter, turns: Turns
    ) -> None:
        self._pipeline = pipeline
        self._catalog = catalog
        self._store = store
        self._writer = writer
        self._turns = turns

    async def positions(self, asked: str, given: Mapping[str, Any], limit: int) -> list[int]:
        """Check the model, and return where the latest captures are that `given` asks for."""
        self._resolved(asked)
        wanted = CaptureFilter.of({**given, "unfinished": True}, time.time())
        await self._writer.flush()
        return await self._store.for_route("Captures are").read(partial(captures.latest, wanted=wanted, limit=limit))

    async def compare(self, asked: str, position: int) -> Comparison:
        model = self._resolved(asked)
        data = await self._store.for_route("Captures are").read(partial(captures.at, position=position))
        if data is None:
            return Comparison("", remark="it has expired meanwhile")
        capture = await asyncio.to_thread(captures.unpacked, data)
        key = self._catalog.access.with_id(capture.key_id)
        comparison = Comparison(capture.id, remark=self._why_left_out(capture, key, model))
        if comparison.remark:
            return comparison

        comparison.has_tools = "tools" in capture.request
        comparison.before = await asyncio.to_thread(side_of, capture)
        # A key that has gone is still guarded under its name and its team.
        replay = Replay(key or Key.model_construct(name=capture.key, sha256=[], team=capture.team))
        try:
            replayed = await self._run(replay, request_for(capture, model))
        except _Refused as refusal:
            comparison.after = refused_side(refusal.error)
            comparison.remark = "the new model did not take the request"
            return comparison

        comparison.after = await asyncio.to_thread(side_of, replayed)
        try:
            comparison.agreement = await self._agreement(replay, capture, replayed)
        except _NotScored as reason:
            comparison.remark = str(reason)
        return comparison

    def _resolved(self, asked: str) -> str:
        registry = self._catalog.registry
        if registry.names.is_weighted(asked):
            raise invalid("model", "it splits traffic among several models, so name one of those")
        base = registry.base_of(asked, PYTHON)
        if base and base.spec.task != "generate":
            raise invalid("model", "it does not generate")
        return registry.names.resolve(asked, PYTHON)

    def _why_left_out(self, capture: Capture, key: Key | None, model: str) -> str | None:
        if capture.is_cut:
            return "its prompt was cut to fit the window"
        if capture.was_cancelled:
            return "its client left before the reply had ended"
        if not isinstance(self._catalog.registry.named(model, PYTHON), Upstream):
            return None
        if key is None or key.expiry_error():
            return "its key is no longer valid, so it goes to no upstream"
        if not key.may_use(model):
            return "its key may not use this upstream"
        return None

    async def _agreement(self, replay: Replay, capture: Capture, replayed: Capture) -> Agreement:
        reason = why_not_scored(capture, replayed)
        if reason:
            raise _NotScored(reason)
        choice = capture.choices[0]
        is_rescored = not capture.is_greedy and choice.logprobs is None
        if is_rescored and not await self._is_still_served(capture):
            raise _NotScored("it was sampled or constrained, has no logprobs, and its model has changed or gone since")

        new = await self._scores(replay, replayed, choice.token_ids or [])
        if capture.is_greedy:
            return greedy_agreement(new, choice.calls_from)
        old = choice.logprobs
        if old is None:
            old = [score.logprob for score in await self._scores(replay, capture, choice.token_ids or [])]
        return sampled_agreement(new, old, choice.calls_from)

    async def _is_still_served(self, capture: Capture) -> bool:
        try:
            model = self._catalog.registry.named(capture.model, PYTHON)
            if isinstance(model, LoraModel):
                fingerprint = model.base.fingerprint_with(await model.base.loras.pinned(model.source))
                return fingerprint is not None and fingerprint == capture.fingerprint
        except GatewayError:
            return False
        return isinstance(model, GenerativeModel) and model.fingerprint == capture.fingerprint

    async def _scores(self, replay: Replay, read: Capture, reply_ids: list[int]) -> list[Score]:
        """Have the model of `read` score the reply, after the prompt as that model has rendered it."""
        assert read.prompt_token_ids, "only a local model scores"
        body = {"model": read.model, "prompt": read.prompt_token_ids[0] + reply_ids, "max_tokens": 1}
        try:
            scored = await self._run(replay._replace(scored_tokens=len(reply_ids)), body)
        except _Refused as refusal:
            raise _NotScored(f"scoring it has failed with {refusal.error.code}") from None
        if scored.status != 200:
            raise _NotScored(f"scoring it has failed with {scored.code or scored.status}")
        return [Score(*score) for score in scored.choices[0].prompt_scores or ()]

    async def _run(self, replay: Replay, body: Json) -> Capture:
        """Return the capture of a request, or raise `_Refused`. An outage that lasts ends the whole replay."""
        operation = CHAT if "messages" in body else COMPLETIONS
        raw = RawRequest(operation, await asyncio.to_thread(dump_in_slices, body))
        pauses = 0
        while True:
            async with self._turns.at_model(body["model"]):
                capture, error = await self._try(replay, body["model"], raw)
            if error is None or cause_of_failure(error) is not Cause.OUTAGE:
                break
            if pauses == _OUTAGE_PAUSES or error.code == "timeout":
                raise error
            await asyncio.sleep(pause_after(error, pauses))
            pauses += 1
        if capture is None:
            assert error, "a request that has not failed has a capture"
            raise _Refused(error)
        return capture

    async def _try(self, replay: Replay, model: str, raw: RawRequest) -> tuple[Capture | None, GatewayError | None]:
        error = None
        with self._pipeline.begin_replay(f"replay-{uuid.uuid4().hex}", model, replay) as request:
            try:
                reply = await self._pipeline.run(request, raw)
                await reply.whole()
            except GatewayError as failure:
                request.fail(failure)
                error = failure
            await request.streams_have_ended()
            draft = request.draft
            outcome = request.outcome()
        if draft is None or outcome is None:
            return None, error
        return await asyncio.to_thread(draft.capture, outcome, time.time()), error
