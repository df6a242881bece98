"""Routing and failover between two real vLLM replicas."""

import json
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.families import function
from tests.support.replicas import alive, details, engine_of, probes
from tests.support.replies import events_of, folded, reasons_of, text_of, user
from tests.support.server import eventually

FLAGS = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 150, "maxItems": 150}
PAINTS = {"type": "object", "properties": {"coats": FLAGS}, "required": ["coats"], "additionalProperties": False}


def test_each_conversation_goes_back_to_its_cache(sdk):
    def conversation(number):
        messages, shares = user(f"{number} " + "tea " * 300), []
        for _ in range(4):
            reply = sdk.chat.completions.create(model="thinker", messages=messages, max_tokens=1)
            shares.append(reply.usage.prompt_tokens_details.cached_tokens / reply.usage.prompt_tokens)
            messages = [*messages, {"role": "assistant", "content": "Yes?"}, *user("More")]
        return shares

    with ThreadPoolExecutor(4) as pool:
        shares = list(pool.map(conversation, range(12)))
    assert [(first, min(later) > 0.5) for first, *later in shares] == [(0, True)] * 12


def test_unrelated_prompts_one_at_a_time_spread_over_both(sdk):
    before = Counter({each["pid"]: each["served"] for each in probes("thinker", 2)})
    for number in range(40):
        sdk.completions.create(model="thinker", prompt=f"Number {number}", max_tokens=1)
    assert min(each["served"] - before[each["pid"]] for each in probes("thinker", 2)) >= 10


def explained_turn(http, number, later=()):
    messages = [*user(f"{number} " + "milk " * 300), *later]
    reply = http.post("/v1/chat/completions", json={"model": "thinker", "messages": messages, "max_tokens": 1})
    return http.get(f"/admin/requests/{reply.headers['x-request-id']}").json()


def test_a_replica_that_is_killed_inside_text_json_and_a_call_changes_no_reply(server, http):
    shared = {"model": "thinker", "messages": user("Go"), "tools": [function("paint", PAINTS)], "tool_choice": "none"}
    shared |= {"temperature": 0, "max_tokens": 900, "stream": True, "stream_options": {"include_usage": True}}
    unthinking = {"reasoning_effort": "none"}
    requests = {
        "reasoning": {"ignore_eos": True, "max_tokens": 600},
        "two texts": unthinking | {"ignore_eos": True, "max_tokens": 600, "n": 2},
        "json": unthinking | {"structured_outputs": {"json": PAINTS}},
        "call": unthinking | {"tool_choice": function("paint")},
        "stop": unthinking | {"structured_outputs": {"regex": "ab(1){400}cd"}, "stop": "b" + "1" * 400},
    }
    begun = threading.Semaphore(0)

    def ask(name):
        with http.stream("POST", "/v1/chat/completions", json=shared | requests[name]) as response:
            pieces = response.iter_text()
            text = next(pieces)
            begun.release()
            events = events_of(text + "".join(pieces))
        second = (text_of(events, 1), reasons_of(events, 1))
        return folded(events), second, events[-2]["usage"]["prompt_tokens"], events[-2]["usage"]["completion_tokens"]

    first_turns = [explained_turn(http, number) for number in range(8)]
    with ThreadPoolExecutor(len(requests)) as pool:
        before = {each["pid"]: each["served"] for each in probes("thinker", 2)}
        undisturbed = dict(zip(requests, pool.map(ask, requests), strict=True))
        # Found now, since a probe goes to an idle replica. The conversation will come back to this one.
        replica = psutil.Process(
            max(probes("thinker", 2), key=lambda each: each["served"] - before[each["pid"]])["pid"]
        )
        its_processes, begun = replica.children(recursive=True), threading.Semaphore(0)
        disturbed = pool.map(ask, requests)
        assert all(begun.acquire(timeout=60) for _ in requests)
        replica.kill()
        assert dict(zip(requests, disturbed, strict=True)) == undisturbed
    (log,) = server.logs.glob("serve/replica*ingress*")
    assert log.read_text().count("lost its replica") == len(requests)
    assert len(json.loads(undisturbed["json"][0][1])["coats"]) == 150
    assert (undisturbed["call"][0][3], undisturbed["stop"][0][1]) == ("tool_calls", "a")
    eventually(lambda: not any(each.is_running() for each in its_processes))

    (latest,) = http.get("/admin/requests?limit=1").json()["data"]
    (failover,) = http.get(f"/admin/requests/{latest['id']}").json()["failovers"]
    assert failover["replica"] not in (None, latest["replica"])
    assert "replica was lost" in failover["cause"]
    lost = [number for number, turn in enumerate(first_turns) if turn["replica"] == failover["replica"]]
    moved = explained_turn(http, lost[0], [{"role": "assistant", "content": "Yes?"}, *user("More")])["cache_miss"]
    assert (moved["reason"], moved["previous_replica"]) == ("moved", failover["replica"])


def test_a_dead_engine_takes_its_replica_out_and_another_is_started(http):
    replica = psutil.Process(probes("thinker", 1)[0]["pid"])
    processes = [replica, *replica.children(recursive=True)]
    engine_of(replica).send_signal(signal.SIGKILL)
    killed_at = time.monotonic()
    eventually(lambda: not alive([replica]), timeout=10, period=0.01)
    print(f"\nThe replica exited {time.monotonic() - killed_at:.2f} s after its engine.")
    eventually(lambda: not alive(processes), timeout=10)

    def pids():
        return {each.get("pid") for each in details("thinker")["replicas"]}

    eventually(lambda: replica.pid not in pids() and len(pids()) == 2)
