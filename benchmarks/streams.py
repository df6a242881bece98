"""One ingress and its adapter at 2,000 streams, behind a scripted engine that outruns them."""

import asyncio
from functools import partial

import aiohttp

from benchmarks.front_end import costs, memory, rows
from benchmarks.load import run_load
from benchmarks.report import compare
from benchmarks.wire import PROTOCOLS
from tests.support.scripted import script
from tests.support.server import Server, serve_config
from tests.support.tiny_model import SMOL

_MANY = 2000


async def _memory_of_open_streams(server, tokens):
    chat = PROTOCOLS["Chat"]
    request = chat.request(script(" tea", group=50, repeat=tokens, then="hang"), tokens + 1) | {"model": "scripted"}
    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        before, replies = memory(server), []
        while len(replies) < _MANY:
            opening = (session.post(chat.path, json=request, raise_for_status=True) for _ in range(100))
            replies += await asyncio.gather(*opening)
        await asyncio.sleep(2)
        return memory(server) - before


def run(options, folder):
    model = {"name": "scripted", "source": SMOL, "engine": {"max_model_len": 2048, "max_num_seqs": _MANY}}
    ingress = {"name": "ingress", "user_config": {"aliases": {"tiny": "scripted"}}}
    config = serve_config(import_path="tests.support.scripted:build", args={"models": [model]}, deployments=[ingress])
    with Server(config, folder, RAYGATE_PROXY="1") as server:  # as in a fleet
        said = script(" tea", repeat=options.tokens, pace_s=options.pace_ms / 1000)
        load = partial(run_load, server.wait_until_ready().url, script=said)
        load(16, options.tokens)
        grown = asyncio.run(_memory_of_open_streams(server, options.tokens))
        for row, value in rows("memory, KiB an open stream", grown, 2**-10 / _MANY).items():
            print(f"{row:34}{value:.1f}")
        rounds = {f"{streams} streams": [] for streams in (_MANY, options.streams)}
        for streams in [_MANY, options.streams] * options.rounds:
            rounds[f"{streams} streams"].append(costs(server, partial(load, streams, options.tokens)))
    return compare(rounds)
