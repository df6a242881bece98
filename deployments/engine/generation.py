"""This module runs one job on a replica, from its prompt to the last token on the link.

A choice passes through up to three layers, from the outside in. The thinking budget may end its thought. Spare capacity
may pause it, if it belongs to a batch. The innermost layer asks the engine to go on from the tokens so far.
"""

import asyncio
import math
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from deployments.engine.engine_thought import EngineThought
from deployments.engine.remote_prefill import Fetches, watching_source
from deployments.engine.runner import LoadLora, Runner
from deployments.engine.sequence import Deliver, GoOn, SequenceRequest
from deployments.engine.thinking_budget import BudgetedThought
from deployments.engine.uplink import Uplink
from deployments.link.messages import BATCH_PRIORITY, Entry, Fault, Job
from gateway.conversation import ThinkingBudget
from gateway.errors import link_failed
from gateway.events import EngineChunk
from gateway.preprocess.limits import check_fit, resumed, settle_sampling
from gateway.routing.fair_order import QueuePlace
from gateway.routing.prefix_hashes import NO_PREFIX, PrefixHashes
from gateway.tokenizer import tokenizer_of


@dataclass(slots=True)
class _AcceptedJob:
    """This is a job that has passed its checks, with all that its choices share."""

    job: Job
    prefix: PrefixHashes  # of the first prompt
    link: Uplink
    lora: Any
    expanded: dict[str, Any] | None
    fetches: Fetches


class Generation:
    """A replica makes one of these for each call of `generate`."""

    def __init__(self, runner: Runner, job: Job, prefix: PrefixHashes, load_lora: LoadLora) -> None:
        self._runner = runner
        self._job = job
        self._prefix = prefix
        self._load_lora = load_lora
        self._choices: set[_Choice] = set()  # those that are running

    def seconds_left(self) -> float:
        """Return how long the job would take to reach its limit of tokens, at its pace so far."""
        return max((choice.seconds_left() for choice in self._choices), default=math.inf)

    def may_pause(self) -> bool:
        return all(choice.may_pause() for choice in self._choices)

    async def run(self) -> None:
        job = self._job
        with self._runner.spare_capacity.call(is_batch=job.priority == BATCH_PRIORITY):
            accepted = await self._accept()
            try:
                await self._run_choices(accepted)
            except ExceptionGroup as errors:
                error = self._runner.as_gateway_error(errors)
                # On the link, the failure arrives behind the tokens that were already made.
                accepted.link.send(Entry(job.stream, job.attempt, 0, None, Fault.of(error)))
                raise error from None

            if not accepted.link.is_open:
                raise link_failed("The link to the stream adapter was lost.")

    async def _accept(self) -> _AcceptedJob:
        """Check the job, tell its stream adapter that this replica has taken it, and load its LoRA."""
        job = self._job
        expanded = None
        if job.images:
            expanded = await self._runner.expand(job.prompts[0], job.images)
            job.prompts = [expanded["prompt_token_ids"]]
        check_fit(job.prompts, job.sampling, self._runner.engine.facts, job.input_param)
        self._runner.engine.step_checks.check(job, expanded)

        link = await self._runner.uplinks.to(job.adapter)
        link.send(_acceptance_of(job))

        lora = None
        if job.lora:
            lora = await self._load_lora(job.lora)

        fetches = Fetches(self._runner.prefill_pool, job, lora)
        return _AcceptedJob(job, self._prefix, link, lora, expanded, fetches)

    async def _run_choices(self, accepted: _AcceptedJob) -> None:
        """Run each choice as an engine request of its own, so that a stop string can end it alone."""
        job = self._job
        key = (job.stream, job.attempt)
        indexes = range(len(job.prompts) * job.n)
        turn = asyncio.Lock()
        try:
            async with asyncio.TaskGroup() as group:
                accepted.link.sequences[key] = [
                    group.create_task(self._run_choice(accepted, index, turn)) for index in indexes
                ]
        finally:
            accepted.link.sequences.pop(key, None)

    async def _run_choice(self, accepted: _AcceptedJob, index: int, turn: asyncio.Lock) -> None:
        made: list[int] | None = []
        if self._job.made:
            made = self._job.made[index]
        if made is None:  # An earlier attempt has finished this choice.
            return

        if index > 0:
            # The choices start one at a time, so that other streams' tokens pass between two starts.
            async with turn:
                await asyncio.sleep(0)

        choice = _Choice(self._runner, accepted, index, made)
        self._choices.add(choice)
        try:
            await choice.run()
        finally:
            self._choices.remove(choice)


def _acceptance_of(job: Job) -> Entry:
    """Return the job's first entry. Only the replica knows how many tokens a prompt's images take, so it says that."""
    entry = Entry(job.stream, job.attempt, 0, None)
    if job.images:
        entry.prompt_length = len(job.prompts[0])
        if job.returns_prompt:
            entry.prompt = job.prompts[0]
    return entry


class _Choice:
    """This generates one choice of a job, in one or more runs of the engine."""

    def __init__(self, runner: Runner, accepted: _AcceptedJob, index: int, made: list[int]) -> None:
        self._runner = runner
        self._accepted = accepted
        self._job = accepted.job
        self._link = accepted.link
        self._index = index
        self._made_earlier = made
        self._offset = len(made)
        self._began_at = time.monotonic()

        prompt_index, sample_index = divmod(index, self._job.n)
        self._prompt = self._job.prompts[prompt_index]
        self._settings = settle_sampling(self._job.sampling, len(self._prompt), runner.engine.facts, sample_index)
        self._prefix = NO_PREFIX
        if prompt_index == 0:
            self._prefix = accepted.prefix

        self._place: QueuePlace | None = None  # given if there are other keys to be fair to
        self._running_id: str | None = None  # of the engine's request, from its first token to its end

    async def run(self) -> None:
        if self._job.key is None or self._job.priority == BATCH_PRIORITY:
            await self._run()
            return

        self._place = self._runner.fair_order.enter(self._job.key)
        try:
            await self._run()
        finally:
            self._runner.fair_order.leave(self._place)

    async def _run(self) -> None:
        go_on: GoOn = self._go_on
        is_batch = self._job.priority == BATCH_PRIORITY
        if is_batch and not self._runner.engine.can_resume(self._job, self._settings):
            go_on = self._go_on_without_pause
        elif is_batch:
            repeats = self._must_repeat_after_pause()
            go_on = partial(self._runner.spare_capacity.generate, go_on, repeats=repeats, hold=self._hold)

        budget = self._job.thinking_budget
        if budget and budget.tokens + len(budget.closing) <= self._settings["max_tokens"]:
            await self._run_with_budget(go_on, budget)
        else:
            await go_on(self._made_earlier, self._send)

    def may_pause(self) -> bool:
        """Say whether it can go on at another replica. A batch's seeded line must come out as it would alone."""
        is_sampled_with_seed = self._job.sampling.seed is not None and self._settings.get("temperature") != 0
        if self._job.priority == BATCH_PRIORITY and is_sampled_with_seed:
            return False
        return self._runner.engine.can_resume(self._job, self._settings)

    def seconds_left(self) -> float:
        made_here = self._offset - len(self._made_earlier)
        if not made_here:
            return math.inf
        tokens_left: int = self._settings["max_tokens"] - self._offset
        return tokens_left * (time.monotonic() - self._began_at) / made_here

    async def _run_with_budget(self, go_on: GoOn, budget: ThinkingBudget) -> None:
        decode = tokenizer_of(self._runner.model).decode
        has_logprobs = self._job.sampling.logprobs is not None
        made: list[int] | None = self._made_earlier

        markers = self._runner.engine.thought_markers
        # A grammar could refuse the token that the engine forces. Even one that waits for the thought's end may have
        # begun by then, since some models start a call without ending their thought.
        engine_budget = None
        if markers and not self._job.constraint and len(self._made_earlier) < budget.tokens:
            engine_budget = markers.engine_budget(budget, self._prompt)

        if markers and engine_budget is not None:
            self._settings["thinking_token_budget"] = engine_budget
            in_engine = EngineThought(budget, markers, self._prompt, self._made_earlier, decode)
            made = await in_engine.run(go_on, self._send, self._index, has_logprobs)
            del self._settings["thinking_token_budget"]

        if made is not None:
            await BudgetedThought(budget, made, decode).run(go_on, self._send, self._index, has_logprobs)

    def _hold(self, is_held: bool) -> bool:
        holds = self._runner.engine.holds
        # vLLM would give a held sequence's place among a step's LoRAs away, and fail when it comes back.
        if holds is None or self._running_id is None or self._job.lora:
            return False
        holds.set(self._running_id, is_held)
        return True

    async def _go_on_without_pause(self, made: list[int], deliver: Deliver) -> None:
        async with self._runner.spare_capacity.place():
            await self._go_on(made, deliver)

    def _must_repeat_after_pause(self) -> bool:
        """Say whether only a run from the start gives the tokens that the reply would have had with no pause."""
        has_penalty = self._settings.get("presence_penalty") or self._settings.get("frequency_penalty")
        return "seed" in self._settings or bool(has_penalty)

    def _send(self, chunk: EngineChunk) -> None:
        job = self._job
        self._link.send(Entry(job.stream, job.attempt, self._offset, chunk))
        self._offset += len(chunk.token_ids)

    async def _go_on(self, made: list[int], deliver: Deliver) -> None:
        settings = resumed(self._settings, len(made))
        if not settings["max_tokens"]:
            # This happens when a reply resumes on a replica with a smaller window than the last one's.
            deliver(EngineChunk([], self._index, "length"))
            return

        accepted = self._accepted
        with self._runner.ranks.take(self._prefix) as rank, ExitStack() as fetching:
            transfer = await accepted.fetches.begin(self._index, made, self._prefix, rank, fetching)
            began_at = time.monotonic()

            request = SequenceRequest(
                self._job, self._index, settings, made, accepted.lora, accepted.expanded, rank, transfer
            )
            request.priority = self._job.priority
            if self._place:
                request.priority = self._place.priority

            def on_first(chunk: EngineChunk) -> None:
                fetching.close()
                self._running_id = request.id
                if self._place:
                    self._runner.fair_order.start(self._place)
                # A fetched prompt has taken none of this engine's time.
                if not transfer:
                    self._runner.note_prompt(began_at + chunk.queued_s)

            try:
                async with watching_source(transfer, fetching):
                    await self._runner.engine.generate(request, deliver, on_first)
            finally:
                self._running_id = None
