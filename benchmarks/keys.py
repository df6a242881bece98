"""A short relayed request's CPU with keys in the config, and with 100,000 in the store.

Each side is an ingress with its stream adapter in a process of its own, without Ray, whose CPU would dilute the ratio.
The sides get their requests in turn, so that a busy machine slows them alike.
"""

import asyncio
import itertools
import json
import multiprocessing
import time
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil

from benchmarks.report import compare
from deployments.store import tables
from deployments.store.database import Database
from deployments.util.gc_tuning import tune_garbage_collector
from gateway.access.stored_keys import FOREVER, KEY
from tests.support.in_process import InProcessGateway
from tests.support.keys import bearer, key
from tests.support.mock_upstream import MockUpstream
from tests.support.server import eventually
from tests.support.upstream_replies import reply

KEYS = 100_000
REQUESTS = 2000
AT_ONCE = 8
BODY = {"model": "cloud", "messages": [{"role": "user", "content": "Hi"}]}


class Side(NamedTuple):
    callers: list[str]
    is_stored: bool


_THOUSAND = [f"k{number}" for number in range(0, KEYS, KEYS // 1000)]
SIDES = {
    "1 of 100,000 stored keys": Side(["k7"], is_stored=True),
    "1 key in the config": Side(["k7"], is_stored=False),
    "1,000 of 100,000 stored": Side(_THOUSAND, is_stored=True),
    "1,000 keys in the config": Side(_THOUSAND, is_stored=False),
}


def _fill(connection):
    """Write the rows at once, since a transaction for each key would take minutes."""
    same = {"kind": KEY, "settings": b"{}", "created_at": 0, "created_by": "", "is_revoked": False, "changed_at": 0}
    rows = []
    for number in range(KEYS):
        name = f"k{number}"
        secrets = json.dumps({key(name)["sha256"]: FOREVER}).encode()
        rows.append(same | {"id": f"key:{uuid.uuid4().hex}", "name": name, "secrets": secrets, "revision": number + 1})
    connection.execute(tables.keys.insert(), rows)


def _serve(side, upstream, folder, urls):
    folder.mkdir(exist_ok=True)
    config = {"upstreams": {"cloud": {"protocol": "openai-chat", "base_url": upstream}}, "keys": []}
    if not side.is_stored:
        config["keys"] = [key(name) for name in side.callers]
    with InProcessGateway([], config, folder) as gateway:
        tune_garbage_collector()
        if side.is_stored:
            eventually(lambda: len(gateway.service.catalog.access.stored.index.by_id) == KEYS, timeout=120)
        urls.put(gateway.url)
        time.sleep(3600)


async def _send(urls, count):
    callers = [itertools.cycle(side.callers) for side in SIDES.values()]
    turns = iter(range(count))

    async def keep_sending(session):
        for _ in turns:
            for url, names in zip(urls, callers, strict=True):
                async with session.post(f"{url}/v1/chat/completions", json=BODY, headers=bearer(next(names))) as answer:
                    await answer.read()

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(keep_sending(session) for _ in range(AT_ONCE)))


def _cpu_s(process):
    return sum(process.cpu_times()[:2])


def run(options, folder):
    context = multiprocessing.get_context("spawn")
    rounds = {name: [] for name in SIDES}
    with MockUpstream() as mock, ExitStack() as started:
        mock.answer("cloud", reply("chat")[1])
        urls = []
        processes = []
        for number, side in enumerate(SIDES.values()):
            home = Path(folder, str(number))
            if side.is_stored:
                Database(f"sqlite:///{home}/responses.db").write(_fill)
            told = context.Queue()
            child = context.Process(target=_serve, args=[side, mock.url("cloud"), home, told])
            child.start()
            started.callback(child.kill)
            urls.append(told.get(timeout=180))
            processes.append(psutil.Process(child.pid))

        asyncio.run(_send(urls, 1000))
        for _ in range(options.rounds):
            before = list(map(_cpu_s, processes))
            asyncio.run(_send(urls, REQUESTS))
            mock.received.clear()
            for name, process, cpu_s in zip(SIDES, processes, before, strict=True):
                used_ms = 1000 * (_cpu_s(process) - cpu_s)
                memory = process.memory_info().rss / 2**20
                rounds[name].append({"CPU ms a request": used_ms / REQUESTS, "memory, MiB": memory})

    names = list(SIDES)
    for stored, in_config in zip(names[::2], names[1::2], strict=True):
        compare({stored: rounds[stored], in_config: rounds[in_config]})
    return rounds
