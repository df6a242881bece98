"""This part of the engine does both ends of a remote prefill: the prefiller's reading, and the decoder's checks."""

from contextlib import aclosing
from typing import Any

from cachetools import TTLCache
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.sampling_params import SamplingParams

from deployments.engine.remote_prefill import CacheUse, Transfer
from deployments.engine.vllm_outputs import queued_s_of, refusal_of
from deployments.engine.vllm_scheduler import CACHE_LOOKUP, END_LEASE, has_our_scheduler
from deployments.link.messages import PrefillJob
from gateway.conversation import Json
from gateway.vllm_versions import may_patch

_LEASE_S = 30  # After this, vLLM frees the blocks of a prompt that no decoder has fetched.
_MOST_RELEASED = 10_000


class Transfers:
    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._released: TTLCache[str, None] = TTLCache(_MOST_RELEASED, _LEASE_S)
        self._unsent: dict[str, Transfer] = {}  # by request id
        if llm.vllm_config.kv_transfer_config and may_patch():
            self._send = llm.engine_core.add_request_async
            llm.engine_core.add_request_async = self._note_and_send

    # On a prefiller

    async def prefill(self, job: PrefillJob, lora: Any, priority: int, rank: int | None) -> tuple[Json | None, float]:
        """Read a prompt. Return where its cache waits, and its time in the queue. Cancelling the call aborts it."""
        # Ray can lose a cancellation that arrives with its call, so the release may have come first.
        if job.id in self._released:
            return None, 0

        extra_args = {"kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False}}
        params = SamplingParams(max_tokens=1, temperature=0, extra_args=extra_args, detokenize=False)
        engine_input = tokens_input(job.prompt, cache_salt=job.cache_salt)
        try:
            outputs = self._llm.generate(
                engine_input, params, job.id, lora_request=lora, priority=priority, data_parallel_rank=rank
            )
            async with aclosing(outputs):
                received = [output async for output in outputs]
        except VLLMClientError as error:
            raise refusal_of(error, None) from None

        last = received[-1]
        return last.kv_transfer_params, queued_s_of(last)

    async def release(self, id: str) -> None:
        """Free the blocks of a `prefill`, whether that is yet to come, running or done."""
        self._released[id] = None
        await self._llm.abort(id)
        if has_our_scheduler(self._llm):
            await self._llm.engine_core.call_utility_async(END_LEASE, id)

    # On a decoder

    async def cache_use(self, job: PrefillJob, lora: Any, rank: int | None) -> CacheUse:
        """Ask that rank of the engine how much of the prompt it has cached."""
        if not has_our_scheduler(self._llm):
            return CacheUse(0, 0)

        lora_fields = None
        if lora:
            lora_fields = [lora.lora_name, lora.lora_int_id, lora.lora_path]

        core = self._llm.engine_core
        engine = core.core_engines[rank or 0]
        counts = await core._call_utility_async(CACHE_LOOKUP, job.prompt, job.cache_salt, lora_fields, engine=engine)
        return CacheUse(*counts)

    def hold_until_sent(self, id: str, transfer: Transfer) -> None:
        """Remember a request's transfer until the request reaches the engine.

        vLLM frees the prefiller's blocks only for a request that gets that far. From then on the engine may be copying
        the blocks, so only it may release them.
        """
        self._unsent[id] = transfer

    def release_if_unsent(self, id: str) -> None:
        transfer = self._unsent.pop(id, None)
        if transfer:
            transfer.release()

    async def _note_and_send(self, request: Any) -> None:
        self._unsent.pop(request.external_req_id, None)
        await self._send(request)
