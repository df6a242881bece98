"""What a request's story and its prompt's hashes add to its CPU, with capture off, and what capture adds to that."""

import asyncio
import gc
import multiprocessing
import random
import sqlite3
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import aiohttp

from benchmarks.report import compare
from deployments.ingress.pipeline import prepare_local
from deployments.ingress.pipeline.request import OpenRequest
from tests.support.in_process import InProcessGateway
from tests.support.scripted import script
from tests.support.tiny_model import SMOL

AT_ONCE = 16
TURNS_IN_A_ROUND = 5  # The sides take many short turns, since the machine's speed drifts by more than they differ.
WITHOUT = "with no story and no hashes"
AS_SHIPPED = "as shipped"
CAPTURED = "with capture"
# Each has its number of turns, the words in a message, and the tokens in a reply.
LOADS = {"A short chat": (1, 5, 20), "An agent's ten turns": (10, 150, 100)}
WORDS = ["the", "file", "test", "return", "value", "error", "line", "read", "write", "change"]


async def _converse(url, load, conversations, seed):
    turns, words, tokens = load
    chance = random.Random(seed)
    left = iter(range(conversations))

    async def keep_talking(session):
        for _ in left:
            messages = []
            for _ in range(turns):
                text = " ".join(chance.choices(WORDS, k=words))
                messages.append({"role": "user", "content": text + script(" a", repeat=tokens, pace_s=0.001)})
                body = {"model": "scripted", "messages": messages, "stream": True}
                async with session.post(f"{url}/v1/chat/completions", json=body) as response:
                    assert (await response.read()).endswith(b"[DONE]\n\n")
                messages.append({"role": "assistant", "content": " ".join(chance.choices(WORDS, k=words))})

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(keep_talking(session) for _ in range(AT_ONCE)))


def _send(*arguments):
    asyncio.run(_converse(*arguments))


def _cpu_ms(server, client, side, load, folder):
    """The ingress, the stream adapter and the scripted replica share this process. Ray's own CPU is left out."""
    file = Path(folder, f"{side}.db")
    server.configure(store={"url": f"sqlite:///{file}"}, capture=side == CAPTURED)
    server.run(server.service.store.get().get(()))
    conversations = 320 // load[0]
    with ExitStack() as patches:
        if side == WITHOUT:
            sqlite3.connect(file).execute("DROP INDEX IF EXISTS ix_raygate_usage_request_id")
            patches.enter_context(patch.object(prepare_local, "notes_of", lambda *_: None))
            patches.enter_context(patch.object(OpenRequest, "_story", lambda _: None))
        gc.collect()
        before = time.process_time()
        client.submit(_send, server.url, load, conversations, random.random()).result()
        server.run(server.service.accounting.recorder.flush())
        server.run(server.service.accounting.captures.flush())
        return 1000 * (time.process_time() - before) / (conversations * load[0])


def run(options, folder):
    model = {"name": "scripted", "source": SMOL, "device": "cpu", "engine": {"max_model_len": 8192}}
    results = {}
    spawning = multiprocessing.get_context("spawn")
    with InProcessGateway([model], {}, Path(folder)) as server, ProcessPoolExecutor(1, spawning) as client:
        for name, load in LOADS.items():
            print(f"\n{name}")
            rounds = {AS_SHIPPED: [], WITHOUT: [], CAPTURED: []}
            _cpu_ms(server, client, AS_SHIPPED, load, folder)
            for _ in range(options.rounds):
                turns = [
                    [_cpu_ms(server, client, side, load, folder) for side in rounds] for _ in range(TURNS_IN_A_ROUND)
                ]
                for side, figures in zip(rounds, zip(*turns, strict=True), strict=True):
                    rounds[side].append({"CPU ms a request": min(figures)})
            for side, other in [(AS_SHIPPED, WITHOUT), (CAPTURED, AS_SHIPPED)]:
                compare({side: rounds[side], other: rounds[other]})
            results[name] = rounds
    return results
