"""A search for the requests that stall other streams longest, or grow a process most."""

import asyncio
import contextlib
import itertools
import random
import re
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import aiohttp
from aiohttp import web

from benchmarks.costly_requests import Request, growth_of, known_requests, samples
from benchmarks.front_end import role_of
from tests.support.scripted import script
from tests.support.server import Server, example_models, free_port, serve_config
from tests.support.upstream_replies import stream

_PACE_S = 0.01
_STALL_MS, _GROWTH_MIB = 100, 320  # the targets, which make the two costs comparable
_PARENTS, _SHOWN = 30, 8
_LONGEST_S = 12  # after this the client leaves
_UPSTREAMS = ["openai-chat", "openai-responses", "anthropic", "gemini"]


class Cost(NamedTuple):
    stall_ms: float
    growth_mib: float
    process: str
    status: int | str
    seconds: float

    @property
    def score(self):
        return max(self.stall_ms / _STALL_MS, self.growth_mib / _GROWTH_MIB)

    def __str__(self):
        return "{3:<7}{4:<6.1f}{0:<11.0f}{1:<6.0f}{2:<10}".format(*self)


class Meter:
    """Keeps one steadily paced stream open, and sends other requests beside it."""

    def __init__(self, session, processes):
        self._session, self._processes, self._times = session, processes, []
        self._watching = asyncio.create_task(self._watch())

    async def _watch(self):
        request = {"model": "scripted", "prompt": script("1", repeat=10**6, pace_s=_PACE_S), "max_tokens": 10**6}
        async with self._session.post("/v1/completions", json=request | {"stream": True}) as response:
            async for _ in response.content.iter_any():
                self._times.append(time.perf_counter())

    async def cost(self, path, body):
        await self._after(1)
        before, status = {process: _reset_peak(process) for process in self._processes}, "left"
        started = time.perf_counter()
        self._times = [started]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_S), self._session.post(path, data=_in_pieces(body)) as response:
                status = response.status
                async for _ in response.content.iter_any():
                    pass
        seconds = time.perf_counter() - started
        await self._after(3)
        stall_s = max(late - early for early, late in itertools.pairwise(self._times)) - _PACE_S
        growth, process = max((_kib(each, "VmHWM") - kib, self._processes[each]) for each, kib in before.items())
        return Cost(1e3 * stall_s, growth / 1024, process, status, seconds)

    async def _after(self, tokens):
        await asyncio.sleep(0.002)
        seen = len(self._times)
        while len(self._times) < seen + tokens:
            assert not self._watching.done(), "the other stream has ended"
            await asyncio.sleep(_PACE_S / 2)


async def _in_pieces(body):
    """One large write would hold up this process, and so the stream that it reads."""
    for start in range(0, len(body), 1 << 18):
        yield body[start : start + (1 << 18)]
        await asyncio.sleep(0)


def _kib(process, name):
    return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


def _reset_peak(process):
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return _kib(process, "VmRSS")


def _models_for(operation):
    local = {"generate": ["scripted"] * 4, "embed": ["scripted-embed"], "rerank": ["scripted-rerank"]}[operation.task]
    return local + (
        _UPSTREAMS if operation.counting or operation.name == "chat" else _UPSTREAMS[:1] * bool(operation.relay)
    )


def _first_requests(chance):
    for operation, sample, fields in samples():
        for field in fields:
            model, stream = (
                chance.choice(_models_for(operation)),
                operation.task == "generate" and chance.random() < 0.5,
            )
            yield Request(operation, sample, (growth_of(field, chance),), model, stream), fields


def _changed(request, fields, chance):
    """With a growth done another way, or one more: often of a field around one that has grown, or of a number."""
    *kept, last = chance.sample(request.growths, len(request.growths))
    around = [each for each in fields if each.path == last.field.path[: len(each.path)] and each != last.field]
    numbers = [each for each in fields if "maximum" in each.schema and each.schema["type"] == "integer"]
    how = chance.randrange(5)
    if how == 0:
        return request._replace(model=chance.choice(_models_for(request.operation)))
    if how == 1:
        return request._replace(growths=(*kept, growth_of(last.field, chance)))
    added = growth_of(chance.choice([around, numbers, fields][how - 2] or fields), chance)
    return request._replace(growths=(*kept[:2], last._replace(share=last.share / chance.choice([1, 4, 500])), added))


async def search(meter, options):
    """Every field is tried once. Then the costliest requests so far are changed, one step at a time."""
    chance, tried = random.Random(options.seed), []

    async def measure(request, fields):
        with contextlib.suppress(LookupError, TypeError):  # from two growths that exclude each other
            tried.append((cost := await meter.cost(request.path, request.body()), request, fields))
            if cost.score > 1:
                print(cost, request, flush=True)

    for each in _first_requests(chance):
        await measure(*each)
    fields_tried = len(tried)
    for _ in range(options.steps):
        _, request, fields = chance.choice(sorted(tried, key=lambda each: -each[0].score)[:_PARENTS])
        await measure(_changed(request, fields, chance), fields)
    print(f"\n{fields_tried} fields, and {len(tried) - fields_tried} further requests")
    longest = sorted(tried, key=lambda each: -each[0].stall_ms)[:_SHOWN]
    largest = sorted(tried, key=lambda each: -each[0].growth_mib)[: _SHOWN // 2]
    print("The largest growth:", *largest[0][:2])  # sent again, it finds memory that the process has kept
    return {str(request): (request.path, request.body) for _, request, _ in longest + largest}


async def _answer(request):
    async for _ in request.content.iter_any():
        pass
    return web.Response(body=stream(request.match_info["protocol"].removeprefix("openai-")))


async def _measure(server, upstream_port, options):
    app = web.Application()
    app.router.add_post("/{protocol}/{rest:.*}", _answer)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", upstream_port).start()
    roles = {process: role_of(process) for process in server.tree()}
    processes = {each: role for each, role in roles.items() if role in ("ingress", "adapter", "replica", "HAProxy")}
    async with aiohttp.ClientSession(server.url, timeout=aiohttp.ClientTimeout()) as session:
        meter = Meter(session, processes)
        await meter.cost("/v1/completions", b'{"model": "scripted", "prompt": "a"}')
        requests = known_requests() | (await search(meter, options) if options.steps else {})
        print(f"\nMedian stall and largest growth in {options.rounds} rounds:\nstatus s     stall, ms  growth, MiB")
        for name, (path, body) in requests.items():
            costs = [await meter.cost(path, body()) for _ in range(options.rounds)]
            most = max(costs, key=lambda each: each.growth_mib)
            print(most._replace(stall_ms=statistics.median(each.stall_ms for each in costs)), name, flush=True)


def run(options, folder):
    (chat,), (embed, rerank, *_), port = example_models("tools"), example_models("retrieval"), free_port()
    models = [
        {"name": "scripted", "source": chat["source"], "engine": {"max_model_len": 1 << 20}},
        {"name": "scripted-embed", "source": embed["source"], "task": "embed", "engine": {"max_model_len": 8192}},
        {"name": "scripted-rerank", "source": rerank["source"], "task": "rerank", "engine": {"max_model_len": 8192}},
    ]
    upstreams = {name: {"protocol": name, "base_url": f"http://127.0.0.1:{port}/{name}"} for name in _UPSTREAMS}
    ingress = {"name": "ingress", "user_config": {"upstreams": upstreams}}
    config = serve_config(import_path="tests.support.scripted:build", args={"models": models}, deployments=[ingress])
    with Server(config, folder) as server:
        asyncio.run(_measure(server.wait_until_ready(), port, options))
