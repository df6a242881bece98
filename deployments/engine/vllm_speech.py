"""This part of the engine hears one clip of a recording."""

import asyncio
import time
import uuid
from typing import Any

import numpy
from msgspec.structs import replace
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.sampling_params import RequestOutputKind, SamplingParams

from deployments.engine.vllm_outputs import refusal_of
from deployments.engine.voice import voice_in
from gateway.errors import overloaded
from gateway.speech.cuts import RATE
from gateway.speech.whisper import Heard, Listening

_FULL_SCALE = 1 << 15


async def listen(llm: Any, job: Listening, priority: int) -> Heard:
    settings = job.settings
    params = SamplingParams(**settings, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, skip_clone=True)
    try:
        outputs = llm.generate(await _engine_input(llm, job), params, uuid.uuid4().hex, priority=priority)
        (only_output,) = [output async for output in outputs]
    except VLLMClientError as error:
        raise refusal_of(error, None) from None
    except GracefulHTTPError as error:
        raise overloaded(error.message) from None

    reply = only_output.outputs[0]
    if reply.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"the engine has ended a clip with '{reply.finish_reason}'")
    asked = {token_id: reply.logprobs[0][token_id].logprob for token_id in settings.get("logprob_token_ids", ())}
    logprob = reply.cumulative_logprob
    for place, token_id in enumerate(reply.token_ids[: job.unscored]):
        logprob -= reply.logprobs[place][token_id].logprob
    heard = Heard(list(reply.token_ids), logprob, reply.finish_reason == "length", asked)
    if job.detects_voice:
        return replace(heard, voice=await asyncio.to_thread(voice_in, job.samples))
    return heard


async def _engine_input(llm: Any, job: Listening) -> Any:
    sound = numpy.frombuffer(job.samples, "<i2").astype(numpy.float32) / _FULL_SCALE
    prompt = {
        "encoder_prompt": {"prompt_token_ids": [], "multi_modal_data": {"audio": (sound, RATE)}},
        "decoder_prompt": {"prompt_token_ids": job.prompt},
    }
    engine_input = await llm.renderer.process_for_engine_async(prompt, time.time(), skip_mm_cache=True)
    # vLLM puts the start token first, but Whisper has learnt to find a caller's prompt ahead of that.
    engine_input["decoder_prompt"]["prompt_token_ids"] = job.prompt
    return engine_input
