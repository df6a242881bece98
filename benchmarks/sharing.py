"""What one key's flood, and one hostile request, cost the others."""

import asyncio
import itertools
import random
import statistics
import time

import aiohttp
import orjson

from tests.support.keys import bearer, key
from tests.support.replies import user
from tests.support.scripted import script
from tests.support.server import Server, serve_config
from tests.support.tiny_model import SMOL, write_tiny_model

_SLOTS, _FLOOD, _PROBES, _PACE_S = 8, 160, 60, 0.01
_TEXT = "def add(a, b):\n    return [a + b, {'tea': 'green'}]\n"


def _chat(**fields):
    return orjson.dumps({"model": "scripted", "messages": user(script("a"))} | fields)


def _conversation(turns):
    """No two messages are alike, so none is tokenized from the cache."""
    texts = (f"{turns}.{number} {_TEXT * 10}" for number in range(2 * turns))
    messages = [
        {"role": role, "content": text} for role, text in zip(["user", "assistant"] * turns, texts, strict=True)
    ]
    return _chat(messages=[*messages, *user(script("a"))])


def _requests():
    words = [f"{number}x{number}" for number in range(200_000)]
    return {
        "none": _chat(),
        "25,000 tokens": _conversation(50),
        "250,000 tokens": _conversation(500),
        "30 MiB of text": _chat(messages=user("a1 " * (10 << 20))),
        "590,000 numbers": _chat(extra=[1234] * 590_000),
        "ten million arrays": _chat(extra=[[]] * 10**7),
        "590,000 bad messages": _chat(messages=[1] * 590_000),
        "240,000 arrays": _chat(extra=[[]] * 240_000),
        "16,000 messages": _chat(messages=user("a") * 16_000 + user(script("a"))),
        "a grammar of 200,000 words": _chat(model="tiny", max_tokens=1, structured_outputs={"json": {"enum": words}}),
        "a grammar of 2,000 words": _chat(
            model="tiny", max_tokens=1, structured_outputs={"json": {"enum": words[:2000]}}
        ),
        "128 choices": _chat(n=128),
    }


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


async def _longest_pause(session, body, ingress):
    """Of another stream, while this request is served."""

    async def watch():
        request = {"model": "scripted", "prompt": script("1", repeat=10**5, pace_s=_PACE_S), "max_tokens": 10**5}
        async with session.post(
            "/v1/completions", json=request | {"stream": True}, headers=bearer("other")
        ) as response:
            async for _ in response.content.iter_any():
                times.append(time.perf_counter())
                sizes.append(ingress.memory_info().rss)

    times, sizes = [], []
    watching = asyncio.create_task(watch())
    await asyncio.sleep(1)
    started, seen = time.perf_counter(), len(times) - 1
    async with session.post(
        "/v1/chat/completions", data=aiohttp.BytesPayload(body), headers=bearer("flood")
    ) as response:
        await response.read()
    seconds = time.perf_counter() - started
    await asyncio.sleep(0.3)
    watching.cancel()
    pause = max(late - early for early, late in itertools.pairwise(times[seen:])) - _PACE_S
    return f"{response.status:<8}{1e3 * seconds:<10.0f}{(max(sizes) - sizes[0]) >> 20:<14}{1e3 * pause:.0f}"


async def _measure(url, ingress):
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        full, flooded, own = [
            await _beside(session, *each) for each in [(_SLOTS, "other"), (_FLOOD, "other"), (_FLOOD, "flood")]
        ]
        print(
            f"first token, ms: {1e3 * full:.0f} when full, {1e3 * flooded:.0f} beside a flood ({flooded / full:.2f}×)"
        )
        print(f"  and {1e3 * own:.0f} for the key that floods")
        print(f"\n{'request':30}{'status':8}{'ms':10}{'ingress, +MiB':14}longest stall of a stream, ms")
        for name, body in _requests().items():
            print(f"{name:30}{await _longest_pause(session, body, ingress)}", flush=True)


def run(options, folder):
    models = [
        {"name": "tiny", "source": write_tiny_model(f"{folder}/tiny"), "engine": {"max_num_seqs": _SLOTS}},
        {"name": "scripted", "source": SMOL, "engine": {"max_model_len": 1 << 20}},
    ]
    ingress = {"name": "ingress", "user_config": {"keys": [key("flood"), key("other")]}}
    config = serve_config(import_path="tests.support.scripted:build", args={"models": models}, deployments=[ingress])
    with Server(config, folder) as server:
        (process,) = [
            each for each in server.wait_until_ready().tree() if "raygate:ingress" in "".join(each.cmdline()[:1])
        ]
        asyncio.run(_measure(server.url, process))
