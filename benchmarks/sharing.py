"""What one key's flood costs the others."""

import asyncio
import random
import statistics
import time

import aiohttp

from tests.support.keys import bearer, key
from tests.support.server import Server, serve_config
from tests.support.tiny_model import write_tiny_model

_SLOTS, _FLOOD, _PROBES = 8, 160, 60


async def _first_token_s(session, name, tokens):
    request = {"model": "tiny", "prompt": [7], "max_tokens": tokens, "ignore_eos": True, "stream": True}
    started = time.perf_counter()
    async with session.post("/v1/completions", json=request, headers=bearer(name), raise_for_status=True) as response:
        await response.content.readuntil(b"data:")  # heartbeats may come first
        first = time.perf_counter() - started
        await response.read()
    return first


async def _beside(session, clients, name):
    """The mean wait of `name`, while the key "flood" has that many requests open."""

    async def flood():
        while True:
            await _first_token_s(session, "flood", chance.randint(100, 300))

    chance, waits = random.Random(0), []
    tasks = [asyncio.create_task(flood()) for _ in range(clients)]
    await asyncio.sleep(3)
    for _ in range(_PROBES if name != "flood" else 1):
        await asyncio.sleep(chance.uniform(0, 0.1))
        waits.append(await _first_token_s(session, name, 1))
    for task in tasks:
        task.cancel()
    await asyncio.sleep(1)
    return statistics.mean(waits)


async def _measure(url):
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        full, flooded, own = [
            await _beside(session, *each) for each in [(_SLOTS, "other"), (_FLOOD, "other"), (_FLOOD, "flood")]
        ]
        print(
            f"first token, ms: {1e3 * full:.0f} when full, {1e3 * flooded:.0f} beside a flood ({flooded / full:.2f}×)"
        )
        print(f"  and {1e3 * own:.0f} for the key that floods")


def run(options, folder):
    models = [{"name": "tiny", "source": write_tiny_model(f"{folder}/tiny"), "engine": {"max_num_seqs": _SLOTS}}]
    ingress = {"name": "ingress", "user_config": {"keys": [key("flood"), key("other")]}}
    with Server(serve_config(args={"models": models}, deployments=[ingress]), folder) as server:
        asyncio.run(_measure(server.wait_until_ready().url))
