"""Streams to Python, through the client and through a plain handle, from a scripted engine."""

import asyncio
import time
from functools import partial

from ray import serve

from benchmarks.front_end import costs
from benchmarks.load import Reply
from benchmarks.report import compare
from deployments.client import AsyncClient
from tests.support.replies import user
from tests.support.scripted import script
from tests.support.server import Server, connected, serve_config
from tests.support.tiny_model import SMOL

_STREAMS = 64


async def _read(stream, tokens):
    texts = [each["choices"][0]["delta"].get("content") or "" async for each in stream]
    if "".join(texts) != " tea" * tokens:
        raise RuntimeError("a stream lacks tokens")
    return Reply(0, tokens, len(texts))


async def _load(start, options):
    said, began_at = script(" tea", repeat=options.tokens, pace_s=options.pace_ms / 1000), time.perf_counter()
    streams = [start({"model": "scripted", "messages": user(said)}) for _ in range(_STREAMS)]
    return await asyncio.gather(*(_read(each, options.tokens) for each in streams)), time.perf_counter() - began_at


def run(options, folder):
    model = {"name": "scripted", "source": SMOL, "engine": {"max_model_len": 2048}}
    config = serve_config(import_path="tests.support.scripted:build", args={"models": [model]}, deployments=[])
    with connected(Server(config, folder)) as server:
        client, handle = AsyncClient(), serve.get_app_handle("raygate").options(stream=True)
        starts = {"client": lambda request: client.chat_stream(**request), "handle": handle.chat_stream.remote}
        rounds = {name: [] for name in starts}
        for name, start in [*starts.items()] * options.rounds:
            rounds[name].append(costs(server, partial(asyncio.run, _load(start, options))))
    return compare(rounds)
