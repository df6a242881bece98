"""Pauses of running streams while long prompts arrive: a prefiller and a decoder, beside two whole engines."""

import asyncio
import itertools
import random
import statistics
import time

import aiohttp

from benchmarks.report import compare
from tests.support.server import Server, short_config
from tests.support.tiny_model import SMOL

_STREAMS, _PROMPTS, _PROMPT_TOKENS = 4, 4, 1500
_chance = random.Random(0)


def _request(model, prompt_tokens, tokens):
    prompt = [_chance.randrange(100, 40000) for _ in range(prompt_tokens)]
    return {"model": model, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}


async def _note_events(session, model, times):
    # With logprobs, every token is an event, even one that is half of a character.
    async with session.post(
        "/v1/completions", json=_request(model, 8, 2000) | {"stream": True, "logprobs": 0}
    ) as reply:
        async for _ in reply.content.iter_any():
            times.append(time.perf_counter())


async def _round(url, model):
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        times, waits = [[] for _ in range(_STREAMS)], []
        streams = [asyncio.create_task(_note_events(session, model, each)) for each in times]
        await asyncio.sleep(3)
        began_at = time.perf_counter()
        for _ in range(_PROMPTS):
            sent_at = time.perf_counter()
            async with session.post("/v1/completions", json=_request(model, _PROMPT_TOKENS, 1)):
                waits.append(time.perf_counter() - sent_at)
        ended_at = time.perf_counter()
        if sum(stream.cancel() for stream in streams) < _STREAMS:
            raise RuntimeError("a stream ended before the long prompts did")
    pauses = [1e3 * (b - a) for each in times for a, b in itertools.pairwise(each) if b > began_at]
    return {
        "longest pause, ms": max(pauses),
        "99th percentile of pauses, ms": statistics.quantiles(pauses, n=100)[-1],
        "median pause, ms": statistics.median(pauses),
        "the streams' tokens a second": len(pauses) / (ended_at - began_at),
        "a long prompt's first token, s": statistics.median(waits),
    }


def run(options, folder):
    # On a GPU four engines share the card.
    model = {"source": SMOL, "engine": {"max_model_len": 2048, "gpu_memory_utilization": 0.2}}
    sides = {"split": {"prefill": True}, "whole": {"replicas": 2}}
    with Server(short_config(*(model | {"name": name} | own for name, own in sides.items())), folder) as server:
        url, rounds = server.wait_until_ready().url, {name: [] for name in sides}
        for name in [*sides] * options.rounds:
            rounds[name].append(asyncio.run(_round(url, name)))
    return compare(rounds)
