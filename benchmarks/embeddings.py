"""Embeddings beside `vllm serve`, on all-MiniLM-L6-v2."""

import asyncio
import base64
import itertools
import time

import aiohttp

from benchmarks.alone import alone
from benchmarks.report import compare
from tests.support.server import Server, example_models, serve_config
from tests.support.vllm_serve import VllmServe

# Clients, inputs in a request, and requests of each client.
_LOADS = {"singles a second, 32 clients": (32, 1, 64), "a second, in batches of 256": (1, 256, 4)}
_VECTOR_BYTES = 4 * 384
_numbers = itertools.count()


async def _client(session, size, requests):
    for _ in range(requests):
        texts = [f"Ferry number {next(_numbers)} leaves the north harbour at seven." for _ in range(size)]
        request = {"model": "embed", "input": texts if size > 1 else texts[0], "encoding_format": "base64"}
        async with session.post("/v1/embeddings", json=request) as response:
            vectors = (await response.json())["data"]
        if [len(base64.b64decode(each["embedding"])) for each in vectors] != [_VECTOR_BYTES] * size:
            raise RuntimeError("a reply lacks vectors")


async def _rate(url, clients, size, requests):
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        started = time.perf_counter()
        await asyncio.gather(*(_client(session, size, requests) for _ in range(clients)))
        return clients * size * requests / (time.perf_counter() - started)


def run(options, folder):
    model = example_models("retrieval")[0] | {"task": "embed", "engine": {"gpu_memory_utilization": 0.4}}
    config = serve_config(args={"models": [model]}, deployments=[])
    with Server(config, folder) as raygate, VllmServe(model, folder) as vllm:
        rounds = {raygate.wait_until_ready(): [], vllm.wait_until_ready(): []}
        for server in rounds:
            asyncio.run(_rate(server.url, 32, 2, 2))
        for server in [raygate, vllm] * options.rounds:
            with alone(server, rounds):
                rounds[server].append({row: asyncio.run(_rate(server.url, *load)) for row, load in _LOADS.items()})
    return compare({"raygate": rounds[raygate], "vllm serve": rounds[vllm]})
