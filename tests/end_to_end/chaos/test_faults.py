"""`make chaos`: each kind of process is killed and frozen, under two ingresses, a key, and local and relayed streams.

It prints the longest wait that a client had. docs/operating/clusters.md has those figures.
"""

import contextlib
import json
import resource
import signal
import socket
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from deployments.cli.config.file import ConfigFile
from tests.support.keys import bearer, key
from tests.support.replicas import alive
from tests.support.replies import events_of, reasons_of, text_of, typed_events_of
from tests.support.scripted import script
from tests.support.server import Server, eventually, short_config
from tests.support.tiny_model import SMALL_CACHE, SMOL, write_tiny_model
from tests.support.upstream_replies import DONE, chunk, sse

WORD, COUNT = " tea", 40
CLIENT_TIMEOUT_S = 8
KILL, FREEZE = signal.SIGKILL, signal.SIGSTOP


@pytest.fixture(scope="module")
def server(tmp_path_factory, running_mock):
    folder = tmp_path_factory.mktemp("faults")
    scripted = {"name": "scripted", "source": SMOL, "replicas": 2, "engine": {"max_model_len": 999}}
    real = {"name": "real", "source": write_tiny_model(folder / "tiny"), "engine_timeout_s": 10}
    real["engine"] = {"max_model_len": 4096, "max_num_seqs": 4} | SMALL_CACHE
    config = short_config(scripted, real, ingress={"num_replicas": 2}, heartbeat_s=1)
    config["keys"] = [key("ann", concurrent_requests=99, admin=True), key("few", requests_per_minute=1)]
    config["upstreams"] = {"up": {"protocol": "openai-chat", "base_url": running_mock.url("up")}}
    served = ConfigFile(config).as_serve_file()
    served["applications"][1]["import_path"] = "tests.support.scripted:build_model"
    served["controller_options"]["runtime_env"]["env_vars"]["RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S"] = (
        f"{CLIENT_TIMEOUT_S}"
    )
    with Server(served, folder) as server:
        yield server.wait_until_ready()


@pytest.fixture
def http(server, mock):
    steps = [step for _ in range(COUNT) for step in (sse(chunk({"content": WORD})), 0.05)]
    mock.answer("up", *steps, sse(chunk(reason="stop")) + DONE)
    with httpx.Client(base_url=server.url, timeout=90, trust_env=False, headers=bearer("ann")) as client:
        eventually(lambda: is_whole(client), timeout=200, period=1)
        yield client


def is_whole(http):
    with contextlib.suppress(httpx.HTTPError, ValueError, KeyError):
        status = http.get("/admin/status", timeout=10).json()
        counts = [each["replicas"] for each in status["models"]], status["ingress"]["answering"]
        return counts == ([2, 1], 2) and all(http.get("/health").is_success for _ in range(6))
    return False


def named(server, title):
    def is_it(process):
        with contextlib.suppress(psutil.Error):
            return title in " ".join(process.cmdline()[:1])
        return False

    return sorted(filter(is_it, alive(server.tree())), key=lambda each: each.pid)


def outcome_of(http, model):
    """With the longest time for which the stream had no text."""
    request = {"model": model, "messages": [{"role": "user", "content": script(WORD, repeat=COUNT, pace_s=0.05)}]}
    wire, last, longest = "", time.monotonic(), 0
    try:
        with http.stream("POST", "/v1/chat/completions", json=request | {"stream": True}) as reply:
            for text in reply.iter_text():
                wire += text
                if "data:" in text:
                    longest, last = max(longest, time.monotonic() - last), time.monotonic()
    except httpx.TimeoutException:
        return "hung", 0
    except httpx.TransportError:
        return "broken", time.monotonic() - last
    if not reply.is_success:
        return "refused", time.monotonic() - last
    if "error" in (events := events_of(wire))[-1] or "error" in events[-2]:
        return "failure event", longest
    return "whole" if (text_of(events), reasons_of(events)) == (WORD * COUNT, ["stop"]) else "wrong", longest


@contextlib.contextmanager
def load(http):
    is_over, results, outcomes = threading.Event(), [], Counter()

    def client(model):
        while not is_over.wait(0.1):
            results.append(outcome_of(http, model))

    with ThreadPoolExecutor(16) as pool:
        clients = [pool.submit(client, model) for model in ["scripted", "up"] * 8]
        try:
            eventually(lambda: len(results) >= len(clients))
            time.sleep(1)
            yield outcomes
        finally:
            is_over.set()
    for each in clients:
        each.result()
    outcomes.update(outcome for outcome, _ in results)
    print(f"{dict(outcomes)}, longest wait {max(wait for _, wait in results):.0f} s")


def strike(server, title, fault):
    """Returns when the process is gone."""
    victim = named(server, title)[0]
    victim.send_signal(fault)
    eventually(lambda: not alive([victim]), timeout=90, period=0.2)


@pytest.mark.parametrize("fault", [KILL, FREEZE], ids=["killed", "frozen"])
@pytest.mark.parametrize("title", ["StreamAdapter", "raygate-scripted:scripted", "RateLimiterActor"])
def test_no_stream_is_lost_with_a_process_that_holds_no_connection(server, http, title, fault):
    with load(http) as outcomes:
        strike(server, title, fault)
    assert set(outcomes) == {"whole"}


@pytest.mark.parametrize("fault", [KILL, FREEZE], ids=["killed", "frozen"])
def test_a_real_engines_stream_goes_on_at_its_successor(server, http, fault):
    request = {"model": "real", "prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with http.stream("POST", "/v1/completions", json=request | {"stream_options": {"include_usage": True}}) as reply:
        wire, began_at = next(texts := reply.iter_text()), time.monotonic()
        strike(server, "EngineCore", fault)
        print(f"gone after {time.monotonic() - began_at:.0f} s")
        wire += "".join(texts)
    logs = "".join(file.read_text() for file in server.logs.rglob("replica_raygate-real_*.log"))
    assert f"{'did not answer for 10 s' if fault == FREEZE else 'died'}, so this replica exits" in logs
    assert (events_of(wire)[-2]["usage"]["completion_tokens"], ": ping" in wire) == (4000, True)


def test_a_command_gives_up_on_a_frozen_controller(server, http):
    (controller,) = named(server, "ServeController")
    controller.suspend()
    try:
        done = server.command("status")
    finally:
        controller.resume()
    assert done.returncode == 1
    assert "Serve's controller does not answer" in done.stderr
    assert server.command("status").returncode == 0


def test_requests_and_health_go_on_without_the_controller(server, http):
    replicas = named(server, "ServeReplica")
    with load(http) as outcomes:
        (controller,) = named(server, "ServeController")
        controller.suspend()
        replies = [http.get("/health") for _ in range(10) if not time.sleep(1)]
        controller.kill()
        replies += [http.get("/health") for _ in range(10) if not time.sleep(1)]
    failed = [f"{place}: {reply.text}" for place, reply in enumerate(replies) if not reply.is_success]
    assert (failed, set(outcomes)) == ([], {"whole"}), failed
    assert named(server, "ServeReplica") == replicas


@pytest.mark.parametrize("fault", [KILL, FREEZE], ids=["killed", "frozen"])
def test_a_grammar_checker_is_replaced_and_no_stream_notices(server, http, fault):
    def status():
        request = {"model": "real", "prompt": "a", "structured_outputs": {"choice": [str(time.time())]}}
        return http.post("/v1/completions", json=request).status_code

    assert [status() for _ in range(8)] == [200] * 8  # so that both ingresses have one
    checkers = [each for each in alive(server.tree()) if "deployments.grammar.worker" in each.cmdline()]
    with load(http) as outcomes:
        for each in checkers:
            each.send_signal(fault)
        began_at = time.monotonic()
        eventually(lambda: status() == 200, timeout=120)
        print(f"a new grammar was served after {time.monotonic() - began_at:.0f} s")
    assert (len(checkers), set(outcomes)) == (2, {"whole"})


@pytest.mark.parametrize("fault", [KILL, FREEZE], ids=["killed", "frozen"])
@pytest.mark.parametrize("title", ["raygate:ingress", "bin/haproxy"])
def test_a_stream_that_loses_its_connection_breaks_and_none_hangs(server, http, title, fault):
    with load(http) as outcomes:
        began_at = time.monotonic()
        for victim in (victims := named(server, title)[: 1 if "ingress" in title else None]):
            victim.send_signal(fault)
        eventually(lambda: not alive(victims), timeout=80, period=0.2)
        eventually(lambda: outcome_of(http, "up")[0] == "whole", timeout=90, period=0.2)
        print(f"a new stream was whole after {time.monotonic() - began_at:.0f} s")
    assert ("broken" in outcomes, set(outcomes) - {"whole", "broken", "refused"}) == (True, set())


def test_background_responses_and_batches_outlive_every_ingress(server, http):
    def fetched(path):
        with contextlib.suppress(httpx.TransportError):
            return (reply := http.get(path)).is_success and reply

    words = " ".join(map(str, range(60)))
    request = {"model": "scripted", "input": script(words, pace_s=0.05), "background": True}
    ids = [http.post("/v1/responses", json=request).json()["id"] for _ in range(4)]
    body = {"model": "scripted", "prompt": script("a b", pace_s=0.1)}
    lines = "\n".join(json.dumps({"custom_id": str(number), "body": body}) for number in range(200))
    file = http.post("/v1/files", data={"purpose": "batch"}, files={"file": lines.encode()}).json()
    batch = http.post("/v1/batches", json={"input_file_id": file["id"], "endpoint": "/v1/completions"}).json()["id"]
    eventually(lambda: http.get(f"/v1/batches/{batch}").json()["request_counts"]["completed"])
    assert http.get(f"/v1/responses/{ids[0]}").json()["status"] == "in_progress"
    for ingress in named(server, "raygate:ingress"):
        ingress.kill()
    for id in ids:
        wire = eventually(lambda id=id: fetched(f"/v1/responses/{id}?stream=true"), timeout=90, period=1).text
        events = typed_events_of(wire.replace(": ping\n\n", ""))
        assert [each["sequence_number"] for each in events] == list(range(len(events)))
        assert ("".join(each.get("delta", "") for each in events), events[-1]["type"]) == (words, "response.completed")
    output = eventually(lambda: (now := fetched(f"/v1/batches/{batch}")) and now.json()["output_file_id"], timeout=90)
    results = map(json.loads, http.get(f"/v1/files/{output}/content").text.splitlines())
    assert [each["custom_id"] for each in results] == [*map(str, range(200))]


def test_a_keys_count_outlives_every_ingress(server, http):
    def status():
        with contextlib.suppress(httpx.TransportError):
            return http.post("/tokenize", json={"prompt": "a"}, headers=bearer("few")).status_code

    assert status() == 200
    for ingress in named(server, "raygate:ingress"):
        ingress.kill()
    time.sleep(1)
    assert eventually(lambda: (code := status()) in (200, 429) and code, timeout=50, period=0.5) == 429


@pytest.mark.parametrize("title", ["StreamAdapter", "raygate-scripted:scripted", "raygate:ingress"])
def test_usage_equals_what_clients_were_told_but_for_the_last_second_of_a_killed_ingress(server, http, title):
    def client(number):
        request = {"model": "scripted", "prompt": script(WORD, repeat=number + 1, pace_s=0.03), "stream": True}
        while not is_over.wait(0.05):
            fields = {"user": (name := f"{title} {uuid.uuid4()}"), "stream_options": {"include_usage": True}}
            with contextlib.suppress(httpx.HTTPError):
                used = events_of(http.post("/v1/completions", json=request | fields).raise_for_status().text)[-2][
                    "usage"
                ]
                told[name] = (1, used["prompt_tokens"], used["completion_tokens"]), time.monotonic()

    is_over, told = threading.Event(), {}
    with ThreadPoolExecutor(8) as pool:
        clients = pool.map(client, range(8))
        time.sleep(4)
        killed_at = time.monotonic()
        strike(server, title, KILL)
        time.sleep(6)
        is_over.set()
        list(clients)
    time.sleep(1)
    rows = json.loads(server.command("usage", "--by", "user", "--json").stdout)["rows"]
    stored = {row["user"]: (row["requests"], row["input_tokens"], row["output_tokens"]) for row in rows}
    lost = [killed_at - at for name, (_, at) in told.items() if name not in stored]
    print(
        f"{len(told)} requests, {len(lost)} records lost, the oldest from {max(lost, default=0):.2f} s before the kill"
    )
    assert (len(told) > 100, [name for name in told.keys() & stored.keys() if stored[name] != told[name][0]]) == (
        True,
        [],
    )
    assert [age for age in lost if "ingress" not in title or not -0.5 < age < 1] == []


def test_idle_connections_lock_nobody_out_and_are_closed_but_a_waiting_client_is_not(server, http):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.ExitStack() as sockets:
        idle = [sockets.enter_context(socket.create_connection(("127.0.0.1", server.port), 30)) for _ in range(4200)]
        assert httpx.get(f"{server.url}/health", timeout=3, trust_env=False).status_code == 200
        slow = http.post(
            "/v1/completions", json={"model": "scripted", "prompt": script("a", wait_s=2 * CLIENT_TIMEOUT_S)}
        )
        assert slow.json()["choices"][0]["text"] == "a"
        assert idle[0].makefile("rb").read()[:12] in (b"", b"HTTP/1.1 408")
