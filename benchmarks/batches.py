"""A batch's rate when it is alone, what it costs live requests, and the memory that a large one takes."""

import asyncio
import json
import random
import statistics
import time

import aiohttp
from openai import AsyncOpenAI

from benchmarks.front_end import memory
from deployments.engine.spare_capacity import QUIET_S
from tests.support.scripted import script
from tests.support.server import Server, serve_config
from tests.support.tiny_model import SMOL, write_tiny_model

_SLOTS, _LINES, _TOKENS, _PROBES, _MANY_LINES = 64, 256, 200, 40, 50_000
_BODY = {"model": "tiny", "prompt": [7], "max_tokens": _TOKENS, "ignore_eos": True}


async def _submit(sdk, body, count):
    lines = "\n".join(json.dumps({"custom_id": str(number), "body": body}) for number in range(count))
    file = await sdk.files.create(file=lines.encode(), purpose="batch")
    return (await sdk.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")).id


async def _ended(sdk, id, period_s=0.2, meanwhile=lambda: None):
    while not (batch := await sdk.batches.retrieve(id)).status.endswith("ed"):
        meanwhile()
        await asyncio.sleep(period_s)
    return batch


async def _live_rate(session):
    async def one():
        async with session.post("/v1/completions", json=_BODY) as response:
            return (await response.json())["usage"]["completion_tokens"]

    started = time.perf_counter()
    return sum(await asyncio.gather(*(one() for _ in range(_LINES)))) / (time.perf_counter() - started)


async def _batch_rate(sdk):
    await asyncio.sleep(QUIET_S)
    started = time.perf_counter()
    batch = await _ended(sdk, await _submit(sdk, _BODY, _LINES))
    return batch.usage.output_tokens / (time.perf_counter() - started)


async def _first_tokens_ms(session):
    """Each prompt is 200 tokens that the engine has not seen."""
    waits = []
    for _ in range(_PROBES):
        await asyncio.sleep(random.uniform(0, 0.1))
        request = _BODY | {"prompt": random.choices(range(100, 9999), k=200), "max_tokens": 5, "stream": True}
        started = time.perf_counter()
        async with session.post("/v1/completions", json=request) as response:
            await response.content.readuntil(b"data:")
            waits.append(1e3 * (time.perf_counter() - started))
            await response.read()
    return waits


async def _round(session, sdk):
    live, alone, usual = await _live_rate(session), await _batch_rate(sdk), await _first_tokens_ms(session)
    id = await _submit(sdk, _BODY, 20 * _LINES)
    await asyncio.sleep(QUIET_S + 1)
    beside = await _first_tokens_ms(session)
    await _ended(sdk, (await sdk.batches.cancel(id)).id)
    usual_ms, beside_ms = statistics.median(usual), statistics.median(beside)
    print(f"tokens a second: {live:.0f} live, {alone:.0f} as a batch ({alone / live:.2f}×)")
    print(
        f"first token, ms: {usual_ms:.1f} alone, {beside_ms:.1f} beside a batch ({beside_ms / usual_ms:.2f}×),", end=" "
    )
    print(f"{beside[0]:.1f} for the first to interrupt it ({beside[0] / usual_ms:.2f}×)", flush=True)


async def _memory(server, sdk):
    body = {"model": "scripted", "prompt": "Some words. " * 80 + script("a")}
    await _ended(sdk, await _submit(sdk, body, 10))
    sizes, started = [sum(memory(server).values())], time.perf_counter()
    batch = await _ended(
        sdk, await _submit(sdk, body, _MANY_LINES), 2, lambda: sizes.append(sum(memory(server).values()))
    )
    print(f"{batch.request_counts.completed} lines of 1 KiB in {time.perf_counter() - started:.0f} s", end=" ")
    print(f"added at most {(max(sizes) - sizes[0]) / 2**20:.0f} MiB")


async def _measure(server, rounds):
    async with (
        aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as session,
        AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as sdk,
    ):
        await _first_tokens_ms(session)
        for _ in range(rounds):
            await _round(session, sdk)
        await _memory(server, sdk)


def run(options, folder):
    models = [
        {"name": "tiny", "source": write_tiny_model(f"{folder}/tiny"), "engine": {"max_num_seqs": _SLOTS}},
        {"name": "scripted", "source": SMOL, "engine": {"max_model_len": 2048}},
    ]
    config = serve_config(import_path="tests.support.scripted:build", args={"models": models}, deployments=[])
    with Server(config, folder) as server:
        asyncio.run(_measure(server.wait_until_ready(), options.rounds))
