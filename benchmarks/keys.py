"""A short relayed request's CPU with one key in the config, and with 100,000 in the store."""

import asyncio
import itertools
import json
import time
import uuid

import aiohttp
import httpx

from benchmarks.report import compare
from deployments.store import tables
from deployments.store.database import Database
from gateway.access.stored_keys import FOREVER, KEY
from tests.support.keys import bearer, key
from tests.support.mock_upstream import MockUpstream
from tests.support.server import Server, eventually, short_config
from tests.support.upstream_replies import reply

KEYS = 100_000
REQUESTS = 4000
AT_ONCE = 16
BODY = {"model": "cloud", "messages": [{"role": "user", "content": "Hi"}]}
ONE_USED = "one of 100,000 stored keys"
MANY_USED = "a thousand of them in turn"
IN_FILE = "one key in the config"


def _fill(connection):
    """Write the rows at once, since a transaction for each key would take minutes."""
    same = {"kind": KEY, "settings": b"{}", "created_at": 0, "created_by": "", "is_revoked": False, "changed_at": 0}
    rows = []
    for number in range(KEYS):
        name = f"k{number}"
        secrets = json.dumps({key(name)["sha256"]: FOREVER}).encode()
        rows.append(same | {"id": f"key:{uuid.uuid4().hex}", "name": name, "secrets": secrets, "revision": number + 1})
    connection.execute(tables.keys.insert(), rows)


async def _send(url, names, count):
    turns = itertools.islice(itertools.cycle(names), count)

    async def keep_sending(session):
        for name in turns:
            async with session.post(f"{url}/v1/chat/completions", json=BODY, headers=bearer(name)) as response:
                await response.read()

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(keep_sending(session) for _ in range(AT_ONCE)))


def _measure(server, mock, names):
    asyncio.run(_send(server.url, names, 1000))
    processes = server.tree()
    (ingress,) = [process for process in processes if ":ingress" in " ".join(process.cmdline())]
    before = [sum(process.cpu_times()[:2]) for process in processes]
    asyncio.run(_send(server.url, names, REQUESTS))
    time.sleep(1)  # for the last usage to be written
    used_ms = [1000 * (sum(now.cpu_times()[:2]) - then) for now, then in zip(processes, before, strict=True)]
    mock.received.clear()
    return {
        "CPU ms a request": sum(used_ms) / REQUESTS,
        "of that, the ingress's": used_ms[processes.index(ingress)] / REQUESTS,
        "ingress's memory, MiB": ingress.memory_info().rss / 2**20,
    }


def run(options, folder):
    full = f"sqlite:///{folder}/full.db"
    Database(full).write(_fill)
    rounds = {ONE_USED: [], MANY_USED: [], IN_FILE: []}
    with MockUpstream() as mock:
        mock.answer("cloud", reply("chat")[1])
        cloud = {"protocol": "openai-chat", "base_url": mock.url("cloud")}
        config = short_config(upstreams={"cloud": cloud}, keys=[key("file")])
        with Server(config | {"store": {"url": f"sqlite:///{folder}/empty.db"}}, folder) as server:
            server.wait_until_ready()

            def use_store(url, status_of_last_key):
                server.apply(config | {"store": {"url": url}}).check_returncode()
                asked = {"url": f"{server.url}/v1/models", "headers": bearer(f"k{KEYS - 1}"), "trust_env": False}
                eventually(lambda: httpx.get(**asked).status_code == status_of_last_key)

            for _ in range(options.rounds):
                use_store(f"sqlite:///{folder}/empty.db", 401)
                rounds[IN_FILE].append(_measure(server, mock, ["file"]))
                use_store(full, 200)
                rounds[ONE_USED].append(_measure(server, mock, ["k7"]))
                rounds[MANY_USED].append(_measure(server, mock, [f"k{number}" for number in range(0, KEYS, 100)]))

    for side in (ONE_USED, MANY_USED):
        compare({side: rounds[side], IN_FILE: rounds[IN_FILE]})
    return rounds
