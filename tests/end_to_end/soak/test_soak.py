"""`make soak`: 100,000 mixed requests on the scripted engine."""

import asyncio
import contextlib
import random
from collections import Counter

import aiohttp
import orjson
import psutil
import ray
from ray import serve

from tests.support.keys import bearer, key
from tests.support.mock_upstream import MockUpstream
from tests.support.protocols import NAMES, asking
from tests.support.replicas import probes
from tests.support.scripted import script
from tests.support.server import Server, connected, eventually, serve_config
from tests.support.tiny_model import SMOL
from tests.support.upstream_replies import stream

PART, CLIENTS = 20_000, 48
# New prompts fill the ingress's caches. The last two parts repeat earlier ones, so what grows then is a leak.
SEEDS = [0, 1, 2, 0, 1]
NOISE_MB = 12
KEYS = [key("free"), key("metered", tokens_per_minute=10**9, concurrent_requests=1000)]
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "anthropic": "/v1/messages"}
# How often each kind comes, and its status.
KINDS = {"whole": (56, 200), "relayed": (8, 200), "leaves": (8, 200), "fails": (2, 500), "stalls": (0.02, 200)}
KINDS |= {"bad json": (8, 400), "bad value": (6, 400), "no model": (6, 404), "no key": (6, 401)}
SAID = {
    "leaves": script("a", then="hang"),
    "fails": script(then="error"),
    "stalls": script(" information" * 50, group=50, repeat=2000, pace_s=0.0001, then="hang"),
}
OURS = ("ray::ServeReplica", "ray::StreamAdapter", "ray::RateLimiterActor")


async def one(session, chance, kind):
    protocol = "chat" if kind in ("stalls", "fails") else chance.choice(NAMES)
    model = {"relayed": "up", "no model": f"m{chance.random()}"}.get(kind, "scripted")
    streams = kind in ("leaves", "stalls") or chance.random() < 0.5
    request = asking(protocol, f"{chance.random()} {SAID.get(kind, script('Yes, it is'))}", max_tokens=10**6)
    request |= {"model": model, "stream": streams, "store": chance.random() < 0.1}
    request |= {"cache_salt": 5} if kind == "bad value" else {}
    path = PATHS.get(protocol) or f"/v1beta/models/{model}:{'streamG' if streams else 'g'}enerateContent?alt=sse"
    body, headers = orjson.dumps(request), bearer("nobody" if kind == "no key" else chance.choice(KEYS)["name"])
    async with session.post(path, data=body[:-9] if kind == "bad json" else body, headers=headers) as response:
        assert response.status == KINDS[kind][1], (kind, await response.text())
        if kind == "stalls":
            await asyncio.sleep(5)
        if kind in ("leaves", "stalls"):
            response.close()
        else:
            assert b"Yes" in await response.read() or kind != "whole"


async def play(url, seed, count):
    async def client(session):
        while kinds:
            await one(session, chance, kinds.pop())

    chance = random.Random(seed)
    kinds = chance.choices(list(KINDS), [weight for weight, _ in KINDS.values()], k=count)
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(total=120)) as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))


def resident_mb(server):
    sizes = Counter()
    for process in server.tree():
        with contextlib.suppress(psutil.Error):
            if any(mark in (title := "".join(process.cmdline()[:1])) for mark in OURS):
                sizes[title.split(".")[0]] += process.memory_info().rss >> 20
    return sizes


def open_entries():
    tables = serve.get_app_handle("raygate").options(method_name="_open_entries").remote().result()
    tables["limiter"] = ray.get(ray.get_actor("raygate-limiter", namespace="serve").open_requests.remote())
    return tables | {"engine": probes("scripted", 1)[0]["running"]}


def test_memory_is_steady_and_every_table_ends_empty(tmp_path):
    with MockUpstream() as mock:
        mock.answer("up", stream("chat"))
        user_config = {"keys": KEYS, "stream_buffer_bytes": 100_000}
        user_config["upstreams"] = {"up": {"protocol": "openai-chat", "base_url": mock.url("up")}}
        config = serve_config(
            import_path="tests.support.scripted:build",
            args={"models": [{"name": "scripted", "source": SMOL, "engine": {"max_model_len": 10**7}}]},
            deployments=[{"name": "ingress", "user_config": user_config}],
        )
        with connected(Server(config, tmp_path)) as server:
            sizes = []
            for part, seed in enumerate(SEEDS):
                asyncio.run(play(server.url, seed, PART))
                eventually(lambda: not any(open_entries().values()))
                sizes.append(resident_mb(server))
                print(f"\nAfter {(part + 1) * PART}, MiB: {dict(sizes[-1])}", flush=True)
    assert len(sizes[0]) == len(OURS) + 1
    assert sizes[-1].total() < 1.05 * sizes[0].total()
    assert {name: grown for name, grown in (sizes[-1] - sizes[2]).items() if grown > NOISE_MB} == {}
