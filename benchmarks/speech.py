"""Seconds of audio a second beside `vllm serve`, on whisper-tiny."""

import asyncio
import time

import aiohttp

from benchmarks.alone import alone
from benchmarks.report import compare
from tests.support.server import Server, example_models, short_config
from tests.support.speech import SENTENCES, lecture, word_error_rate
from tests.support.vllm_serve import VllmServe

_MOST_ERRORS = 0.3  # a server must not win by saying less


async def _transcribe(session, sentences, fields):
    file, times = lecture(sentences)
    form = aiohttp.FormData({"model": "whisper", "temperature": "0", **fields})
    form.add_field("file", file, filename="a.wav")
    async with session.post("/v1/audio/transcriptions", data=form) as response:
        return (await response.json())["text"], times[-1][1]


async def _rate(url, recordings, fields):
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        started = time.perf_counter()
        replies = await asyncio.gather(*(_transcribe(session, sentences, fields) for sentences in recordings))
        elapsed_s = time.perf_counter() - started
    truths = [" ".join(sentences) for sentences in recordings]
    if word_error_rate(truths, [text for text, _ in replies]) > _MOST_ERRORS:
        raise RuntimeError("the transcripts are wrong")
    return sum(seconds for _, seconds in replies) / elapsed_s


def run(options, folder):
    clips = [SENTENCES[start : start + 2] for start in range(0, len(SENTENCES), 2)]
    loads = {
        "12 clips of 8 s at once": (clips, {"language": "en"}),
        "the same, with no language": (clips, {}),
        "one recording of 5 minutes": ([SENTENCES * 3], {"language": "en"}),
    }
    lecture(SENTENCES)
    (model,) = example_models("speech")
    model |= {"engine": {"gpu_memory_utilization": 0.4}}
    with Server(short_config(model), folder) as raygate, VllmServe(model | {"task": "transcribe"}, folder) as vllm:
        rounds = {raygate.wait_until_ready(): [], vllm.wait_until_ready(): []}
        for server in rounds:
            asyncio.run(_rate(server.url, clips[:2], {}))
        for server in [raygate, vllm] * options.rounds:
            with alone(server, rounds):
                rounds[server].append({row: asyncio.run(_rate(server.url, *load)) for row, load in loads.items()})
    return compare({"raygate": rounds[raygate], "vllm serve": rounds[vllm]})
