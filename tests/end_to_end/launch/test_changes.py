"""A short config on real vLLM, changed again and again while clients keep every model busy."""

import asyncio
import contextlib
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from ray import serve

from deployments.cluster.replica_status import ReplicaStatus
from deployments.engine.startup import stages_in
from tests.support.families import new_tokenizer, template
from tests.support.keys import bearer, key
from tests.support.replicas import alive
from tests.support.replies import events_of, reasons_of, user
from tests.support.server import Server, attached, eventually, example_models, short_config
from tests.support.tiny_model import SMALL_CACHE, write_tiny_model

ENGINE = {"max_model_len": 1024, "max_num_seqs": 16} | SMALL_CACHE
EMBED = {"name": "embed", "source": example_models("retrieval")[0]["source"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("changes")
    chat = {"name": "chat", "source": write_tiny_model(folder / "chat"), "engine": ENGINE}
    with Server(short_config(chat, keys=[key("ann", admin=True), key("bob"), key("cy")]), folder) as server:
        server.chat, server.folder = chat, folder
        yield server.wait_until_ready()


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, timeout=120, trust_env=False, headers=bearer("ann")) as client:
        yield client


def apply(server, *flags, **changes):
    server.path.write_text(json.dumps(server.config | changes))
    result = server.command("apply", server.path, "--yes", *flags)
    if result.returncode == 0 and not flags:
        server.config |= changes
    print(result.stdout, result.stderr)
    return result


def processes(server, *titles):
    def title(process):
        with contextlib.suppress(psutil.Error):
            return " ".join(process.cmdline())
        return ""

    return {process for process in alive(server.tree()) if any(word in title(process) for word in titles)}


def undisturbed(server):
    found = processes(server, ":raygate:ingress", "StreamAdapter", ":raygate-chat:")
    assert len(found) == 3
    return found


@contextlib.contextmanager
def under_load(server):
    """Every stream must be whole, and `/health` must never fail."""
    is_over = threading.Event()

    def repeat(call):
        outcomes = []
        with httpx.Client(base_url=server.url, timeout=120, trust_env=False, headers=bearer("ann")) as http:
            while not is_over.wait(0.2):
                outcomes.append(call(http))
        return outcomes

    def chat(http):
        fields = {"max_tokens": 100, "ignore_eos": True, "stream": True}
        reply = http.post("/v1/chat/completions", json={"model": "chat", "messages": user("Hi")} | fields)
        return "whole" if reply.is_success and reasons_of(events_of(reply.text)) == ["length"] else reply.text[-300:]

    def health(http):
        return "whole" if (reply := http.get("/health")).is_success else reply.text

    with ThreadPoolExecutor(5) as pool:
        clients = [pool.submit(repeat, call) for call in [chat] * 4 + [health]]
        try:
            yield
        finally:
            is_over.set()
    outcomes = [outcome for client in clients for outcome in client.result()]
    print(len(outcomes), "requests")
    assert set(outcomes) == {"whole"}
    assert len(outcomes) > 10


def test_the_start_showed_its_stages_and_a_lone_model_has_every_core(server):
    stages = ["importing vLLM", "starting the engine", "loading weights", "warming up"]
    assert stages_in(server.all_logs())[-2:] == stages[-2:]
    # A tiny model's last two stages can be over before the command looks again.
    shown = re.findall(r"chat: ([a-zA-Z ]+) \(", server.output)
    assert shown in (stages[:2], stages[:3], stages)
    # The engine is a fork, so the system still shows the variables of its standby.
    assert f"leaving Torch threads at {psutil.cpu_count(logical=False)} " in server.all_logs()


def test_a_dry_run_and_a_setting_that_the_model_rules_out_touch_nothing(server, http):
    before = undisturbed(server)
    planned = apply(server, "--dry-run", models=[server.chat, EMBED], keys=[key("ann")])
    assert "Add model 'embed'" in planned.stdout
    assert "Revoke key 'cy'" in planned.stdout
    assert [model["id"] for model in http.get("/v1/models", headers=bearer("cy")).json()["data"]] == ["chat"]
    refused = apply(server, models=[server.chat | {"engine": ENGINE | {"max_model_len": 9999}}])
    assert refused.returncode == 1
    assert "max_position_embeddings=8192" in refused.stderr
    assert "Plan" not in refused.stdout
    assert undisturbed(server) == before


def test_a_file_that_is_refused_still_revokes_its_key(server, http):
    refused = apply(server, keys=[key("ann", admin=True), key("bob"), key("new")], alias={})
    assert refused.returncode == 1
    assert "did you mean aliases" in refused.stderr
    assert [http.get("/v1/models", headers=bearer(name)).status_code for name in ("bob", "cy", "new")] == [
        200,
        401,
        401,
    ]
    server.config["keys"].pop()


def test_adding_changing_and_removing_a_model_disturbs_no_other(server, http):
    before, (engine,) = undisturbed(server), processes(server, "EngineCore")
    with under_load(server):
        assert apply(server, models=[server.chat, EMBED]).returncode == 0
        assert (
            len(http.post("/v1/embeddings", json={"model": "embed", "input": "a"}).json()["data"][0]["embedding"])
            == 384
        )
        (added,) = processes(server, "EngineCore") - {engine}
        assert added.environ()["OMP_NUM_THREADS"] == str(max(psutil.cpu_count(logical=False) // 2, 1))
        assert apply(server, models=[server.chat, EMBED | {"engine": {"max_model_len": 64}}]).returncode == 0
        assert http.get("/v1/models/embed").json()["max_model_len"] == 64
        assert apply(server, models=[server.chat]).returncode == 0
        assert http.get("/v1/models/embed").status_code == 404
        eventually(lambda: processes(server, "EngineCore") == {engine}, timeout=60, period=1)
    assert undisturbed(server) == before


def test_a_model_does_not_count_as_down_while_serve_deletes_it(server):
    """Serve begins that before the ingress has the new config, and `/health` must not fail in between."""

    @serve.deployment(name="going", ray_actor_options={"num_cpus": 0}, graceful_shutdown_wait_loop_s=5)
    class Going:
        pass

    def read():
        status.expire()
        return (replicas := asyncio.run(status.read())["going"]).ready, replicas.wanted

    status = ReplicaStatus("other")
    with attached(server.ray_address):
        serve.run(Going.bind(), name="other-going", route_prefix=None)
        before = read()
        serve.delete("other-going", _blocking=False)
        eventually(lambda: not read()[0])
        meanwhile = read()
        eventually(lambda: "other-going" not in serve.status().applications)
        assert before == (1, True)
        assert meanwhile == (0, False)
        assert read() == (0, True)


def test_a_change_that_fails_is_undone_but_for_its_revoked_key(server, http):
    before = undisturbed(server)
    broken = server.chat | {"engine": ENGINE | {"kv_cache_memory_bytes": 100_000}}
    with under_load(server):
        failed = apply(server, models=[broken], aliases={"new": "chat"}, keys=[key("ann", admin=True)])
    assert failed.returncode == 1
    assert "KV cache" in failed.stderr
    assert "running again" in failed.stderr
    assert [http.get("/v1/models/new").status_code, http.get("/v1/models", headers=bearer("bob")).status_code] == [
        404,
        401,
    ]
    (model,) = json.loads(server.command("status", "--json").stdout)["models"]
    assert model["state"] == "ready"
    assert model["replicas"] == 1
    assert "KV cache" in model["last_failure"]["cause"]
    assert undisturbed(server) == before
    server.config["keys"].pop()


def test_a_model_with_another_tokenizer_takes_over_with_no_failed_request(server, http):
    source = write_tiny_model(server.folder / "other", new_tokenizer(template("hermes", "qwen3")))
    with under_load(server):
        changed = apply(server, models=[server.chat | {"source": source}])
        assert changed.returncode == 0
        assert "serves until its successor is ready" in changed.stdout
    assert http.get("/v1/models/chat").json()["root"] == source
    request = {"model": "chat", "messages": user("Hi"), "max_tokens": 1, "response_format": {"type": "json_object"}}
    request["chat_template_kwargs"] = {"enable_thinking": False}
    assert http.post("/v1/chat/completions", json=request).json()["choices"][0]["message"]["content"][0] == "{"
    (log,) = server.data_home.glob("raygate/requests/*.jsonl")
    replicas = {entry["replica"] for entry in map(json.loads, log.read_text().splitlines()) if entry["model"] == "chat"}
    assert len(replicas) == 2
    assert [replica for replica in replicas if not list(server.logs.glob(f"serve/*{replica}.log"))] == []
