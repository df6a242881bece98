"""Seeded schedules of faults, on one gateway with Redis. RAYGATE_SEEDS picks them, as in `3,7` or `20-39`."""

import os
import random
import sys
import time
from collections import Counter

import psycopg
import pytest

from tests.end_to_end.hosts import checks, upstream
from tests.end_to_end.hosts.cluster import NODES, SCRIPTED, STORE_URL, Cluster, config_with
from tests.end_to_end.hosts.network import ADDRESSES
from tests.end_to_end.hosts.schedule import MAIN_FAULTS, Runner, schedule_of
from tests.end_to_end.hosts.stored_work import StoredWork
from tests.end_to_end.hosts.traffic import StatusReader, Traffic
from tests.support.keys import bearer, key

_BUDGET = {"tokens": 10**9, "per": "month"}
_LIMITS = {"requests_per_minute": 10**5, "tokens_per_minute": 10**9, "concurrent_requests": 1000}
CONFIG = config_with(
    SCRIPTED | {"engine": {"max_model_len": 9999, "max_num_seqs": 32}},
    upstreams={
        "echo": {
            "protocol": "openai-chat",
            "base_url": f"http://{ADDRESSES['redis']}:{upstream.PORT}/v1",
            "model": "echo",
        }
    },
    keys=[
        key("live", budget=_BUDGET, **_LIMITS),
        key("unbudgeted", **_LIMITS),
        key("batch", budget=_BUDGET),
        key("background", budget=_BUDGET),
    ],
)
_WRITTEN_WITHIN_S = 30


def seeds():
    for part in os.environ.get("RAYGATE_SEEDS", f"0-{len(MAIN_FAULTS) - 1}").split(","):
        first, _, last = part.partition("-")
        yield from range(int(first), int(last or first) + 1)


@pytest.fixture(scope="module")
def cluster():
    with Cluster(has_redis=True) as cluster:
        cluster.headers = bearer("live")
        cluster["redis"].shell(f"{sys.executable} {upstream.__file__} &")
        cluster.deploy(CONFIG)
        yield cluster


def billed_by_user(since):
    query = "select end_user, sum(input_tokens), sum(output_tokens) from raygate_usage where time >= %s group by 1"
    with psycopg.connect(STORE_URL) as connection:
        return {user: (int(read), int(written)) for user, read, written in connection.execute(query, [since])}


def wrong_usage_once_written(calls, work, timeline, since):
    deadline = time.monotonic() + _WRITTEN_WITHIN_S
    while True:
        wrong = list(checks.wrong_usage(calls, work, billed_by_user(since), timeline))
        if not wrong or time.monotonic() > deadline:
            return wrong
        time.sleep(1)


@pytest.mark.parametrize("seed", list(seeds()))
def test_a_schedule(cluster, seed):
    schedule = schedule_of(seed)
    (_, main), (side_at, side) = schedule
    print(f"\n{seed}: {main.name}; after {side_at} s, {side.name}", flush=True)
    pids = {node: cluster.pids(node) for node in NODES}
    began_at = time.time()
    runner = Runner(cluster)
    timeline = runner.timeline

    is_head_away = ("head", "redis") in main.links
    with Traffic(seed) as traffic, StatusReader(cluster, "w1" if is_head_away else "head") as status:
        work = StoredWork(random.Random(seed))
        time.sleep(3)
        runner.run(schedule)
    work.collect()

    calls = traffic.calls
    broken = [
        *checks.broken_replies(calls, timeline),
        *checks.late_breaks(calls, timeline),
        *checks.long_pauses(calls, timeline),
        *checks.calls_to_drained(calls, timeline),
        *checks.wrong_results(work),
        *wrong_usage_once_written(calls, work, timeline, began_at),
        *checks.false_health(traffic.health, timeline),
        *checks.false_status(status.readings, timeline),
    ]
    for node in set(NODES) - timeline.lost_hosts:
        if cluster.pids(node) != pids[node]:
            broken.append(f"a healthy process on {node} was replaced")

    outcomes = Counter("whole" if call.is_whole else call.break_ or call.status for call in calls)
    pause_s = max(checks.longest_pause(call, timeline) for call in calls)
    print(f"  {dict(outcomes)}; longest pause {pause_s:.1f} s; {len(traffic.health)} + {len(status.readings)} readings")
    (cluster.folder / f"broken-{seed}.txt").write_text("\n".join([repr(timeline), *broken]))
    assert outcomes["whole"] > 20
    assert traffic.health
    assert status.readings
    assert not broken, f"{len(broken)} broken promises, the first of them:\n" + "\n".join(broken[:5])
