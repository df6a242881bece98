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

from benchmarks.report import spread
from deployments.ingress.pipeline import prepare_local
from deployments.ingress.pipeline.cache_notes import CacheNotes
from deployments.ingress.pipeline.request import OpenRequest
from deployments.store import usage
from tests.support.in_process import InProcessGateway
from tests.support.scripted import script
from tests.support.tiny_model import SMOL

AT_ONCE = 16
WITHOUT = "without"
AS_SHIPPED = "as shipped"
CAPTURED = "with capture"
# A whole request's CPU drifts by more than these add to it, so they are timed apart. The last also writes usage.
PARTS = [(prepare_local, "notes_of"), (CacheNotes, "ended"), (OpenRequest, "_story"), (usage, "write")]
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


def _timed(work, times):
    def timed(*arguments, **options):
        before = time.thread_time()
        try:
            return work(*arguments, **options)
        finally:
            times.append(time.thread_time() - before)

    return timed


def _cpu_ms(server, client, side, load, folder):
    """Return a request's CPU, and that of the parts. Ray's is left out, since all else shares this process."""
    file = Path(folder, f"{side}.db")
    server.configure(store={"url": f"sqlite:///{file}"}, capture=side == CAPTURED)
    server.run(server.service.store.get().get(()))
    conversations = 640 // load[0]
    with ExitStack() as patches:
        if side == WITHOUT:
            sqlite3.connect(file).execute("DROP INDEX IF EXISTS ix_raygate_usage_request_id")
            patches.enter_context(patch.object(prepare_local, "notes_of", lambda *_: None))
            patches.enter_context(patch.object(OpenRequest, "_story", lambda _: None))
        times = []
        for holder, name in PARTS:
            patches.enter_context(patch.object(holder, name, _timed(getattr(holder, name), times)))
        gc.collect()
        before = time.process_time()
        client.submit(_send, server.url, load, conversations, random.random()).result()
        server.run(server.service.accounting.recorder.flush())
        server.run(server.service.accounting.captures.flush())
        requests = conversations * load[0]
        return 1000 * (time.process_time() - before) / requests, 1000 * sum(times) / requests


def _round(server, client, load, folder):
    whole_ms, parts_ms = _cpu_ms(server, client, AS_SHIPPED, load, folder)
    _, bare_parts_ms = _cpu_ms(server, client, WITHOUT, load, folder)
    captured_ms, _ = _cpu_ms(server, client, CAPTURED, load, folder)
    added_ms = parts_ms - bare_parts_ms
    return {
        "CPU ms a request": whole_ms,
        "of that, for its story and hashes": added_ms,
        "which adds, in percent": 100 * added_ms / (whole_ms - added_ms),
        "with capture, as a ratio": captured_ms / whole_ms,
    }


def run(options, folder):
    model = {"name": "scripted", "source": SMOL, "device": "cpu", "engine": {"max_model_len": 8192}}
    results = {}
    spawning = multiprocessing.get_context("spawn")
    with InProcessGateway([model], {}, Path(folder)) as server, ProcessPoolExecutor(1, spawning) as client:
        for name, load in LOADS.items():
            _cpu_ms(server, client, AS_SHIPPED, load, folder)
            results[name] = [_round(server, client, load, folder) for _ in range(options.rounds)]
            print(f"\n{name}, as median (range)")
            for row in results[name][0]:
                print(f"{row:44}{spread([figures[row] for figures in results[name]])}", flush=True)
    return results
