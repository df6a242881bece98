"""Real vLLM on two workers, with no Redis. The tests share one cluster, in their order."""

import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest

from tests.end_to_end.hosts.checks import LONGEST_PAUSE_S
from tests.end_to_end.hosts.cluster import NODES, WORKERS, Cluster, config_with, url_of
from tests.end_to_end.hosts.network import ADDRESSES, links_of
from tests.support.replies import user
from tests.support.server import eventually
from tests.support.tiny_model import SMALL_CACHE, SMOL

ENGINE = {"max_model_len": 512, "max_num_seqs": 8, "dtype": "float32"} | SMALL_CACHE
MODEL = {"name": "logical", "source": SMOL, "device": "gpu", "engine": ENGINE, "replicas": 2}
# One ingress, on the head, so that only replicas come and go.
CONFIG = config_with(
    MODEL, ingress={"ray_actor_options": {"resources": {"node:__internal_head__": 0.01}}}, heartbeat_s=1
)
COLOURS = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 25, "maxItems": 25}
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "colours", "schema": COLOURS}}}
REQUESTS = [
    {"messages": user("Tell a long story about a cat."), "max_tokens": 70},
    {"messages": user("Explain at length how rain forms."), "max_tokens": 70},
    {"messages": user("List colours."), "max_tokens": 300} | AS_JSON,
    {"messages": user("Name many colours."), "max_tokens": 300} | AS_JSON,
]
FREE_WITHIN_S = 10
_VERDICTS_S = 45  # By then Ray and Serve have killed whatever they were going to.


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.start_deploying(CONFIG)
        eventually(lambda: ready_replicas() == 2, timeout=400, period=1)
        yield cluster


@pytest.fixture(scope="module")
def undisturbed(cluster):
    with streaming() as streams:
        pass
    return [stream.text for stream in streams]


def ready_replicas():
    try:
        return httpx.get(f"{url_of('head')}/health", trust_env=False).json().get("ready_replicas", {}).get("logical")
    except (httpx.TransportError, ValueError):
        return None


class Stream:
    def __init__(self, request):
        # With a new salt it is a new conversation, so the streams spread over the replicas.
        self._request = request | {"extra_body": {"cache_salt": uuid.uuid4().hex}}
        self.text = ""
        self.longest_pause_s = 0

    def read(self):
        with openai.OpenAI(base_url=f"{url_of('head')}/v1", api_key="unused", max_retries=0, timeout=15) as sdk:
            last_at = None
            for chunk in sdk.chat.completions.create(model="logical", temperature=0, stream=True, **self._request):
                if chunk.choices and chunk.choices[0].delta.content:
                    now = time.monotonic()
                    self.longest_pause_s = max(self.longest_pause_s, now - (last_at or now))
                    last_at = now
                    self.text += chunk.choices[0].delta.content


@contextmanager
def streaming():
    """Run the block in the middle of a stream for each request. The client's timeout is met only by heartbeats."""
    streams = [Stream(request) for request in REQUESTS]
    with ThreadPoolExecutor(len(streams)) as pool:
        readers = [pool.submit(stream.read) for stream in streams]
        eventually(lambda: all(len(stream.text) > 5 for stream in streams), timeout=120)
        yield streams
    for reader in readers:
        reader.result()


def failovers(cluster):
    return cluster["head"].logs("logs/serve/replica*ingress*").count("lost its replica")


def engines(cluster, worker):
    return cluster[worker].processes("EngineCore")


def test_streams_leave_a_vanished_worker_and_nothing_is_killed(cluster, undisturbed):
    pids = [cluster.pids(node) for node in NODES]
    with streaming() as streams:
        cluster.cut(links_of("w1"))
        time.sleep(20)
        cluster.cut(set())
    print(f"\n{failovers(cluster)} moved; longest pause {max(stream.longest_pause_s for stream in streams):.1f} s")

    assert [stream.text for stream in streams] == undisturbed
    assert len(json.loads(streams[-1].text)) == 25
    assert max(stream.longest_pause_s for stream in streams) < LONGEST_PAUSE_S
    assert failovers(cluster) > 0
    eventually(lambda: ready_replicas() == 2)
    assert [cluster.pids(node) for node in NODES] == pids


def test_a_head_that_was_cut_off_for_30_seconds_kills_nothing(cluster, undisturbed):
    pids = [cluster.pids(node) for node in NODES]
    with streaming() as streams:
        cluster.cut(links_of("head", WORKERS))
        time.sleep(30)
        cluster.cut(set())
        healed_at = time.monotonic()
    print(f"\nlongest pause {max(stream.longest_pause_s for stream in streams):.1f} s")

    # The ingress is on the head, so no stream could go on during the cut.
    assert [stream.text for stream in streams] == undisturbed
    assert max(stream.longest_pause_s for stream in streams) < 30 + LONGEST_PAUSE_S
    time.sleep(max(healed_at + _VERDICTS_S - time.monotonic(), 0))
    assert [cluster.pids(node) for node in NODES] == pids


def drain_as_ray_does(cluster, worker):
    """Give the notice of a spot machine that names no deadline."""
    listing = "import json, ray; ray.init(); print(json.dumps(ray.nodes()))"
    nodes = json.loads(cluster["head"].run("python", "-c", listing).stdout.splitlines()[-1])
    (node,) = [node["NodeID"] for node in nodes if node["Alive"] and node["NodeName"] == ADDRESSES[worker]]
    reason = "--reason DRAIN_NODE_REASON_PREEMPTION --reason-message spot"
    return lambda: cluster["head"].shell(f"ray drain-node --node-id {node} {reason}")


def test_a_drained_nodes_engine_is_gone_in_seconds_and_its_streams_go_on(cluster, undisturbed):
    failovers_before = failovers(cluster)
    drain = drain_as_ray_does(cluster, "w2")
    with streaming() as streams:
        drain()
        drained_at = time.monotonic()
        eventually(lambda: not engines(cluster, "w2"), timeout=FREE_WITHIN_S)
        print(f"\nfree after {time.monotonic() - drained_at:.1f} s")
    print(f"longest pause {max(stream.longest_pause_s for stream in streams):.1f} s")

    assert [stream.text for stream in streams] == undisturbed
    assert "so its 0 calls" not in cluster["w2"].logs("logs/serve/replica*logical*")
    assert failovers(cluster) == failovers_before


def test_with_nowhere_to_go_streams_wait_for_a_replacement(cluster, undisturbed):
    failovers_before = failovers(cluster)
    with streaming() as streams:
        done = cluster.raygate("drain", ADDRESSES["w1"])
        assert done.returncode == 0, done.stderr
        assert not engines(cluster, "w1")
        assert [stream.text for stream in streams] != undisturbed
        print(f"\n{done.stdout}")

        cluster["w2"].shell("ray stop --force")
        cluster.start_node("w2")

    assert [stream.text for stream in streams] == undisturbed
    assert failovers(cluster) == failovers_before
