"""Models take turns on one machine. The tests run in order, and the last one ends the turns."""

import copy
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

from tests.end_to_end.swapping.conftest import MODELS, WRITERS
from tests.support.one_gpu import GPU_BUILD
from tests.support.server import eventually
from tests.support.standby import engine_processes, fork_servers, replica_process

PROMPT = "Once upon a time"
WINDOWS = {"a": 8192, "b": 8192, "c": 8192, "d": 8192 if GPU_BUILD else 3968, "embed": 256}


@cache
def greedy_text(source, tokens):
    """What transformers writes with these weights."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(source)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    made = AutoModelForCausalLM.from_pretrained(source).generate(**prompt, max_new_tokens=tokens, do_sample=False)
    return tokenizer.decode(made[0, prompt.input_ids.shape[1] :])


def complete(sdk, model, tokens=8):
    return sdk.completions.create(model=model, prompt=PROMPT, max_tokens=tokens, temperature=0).choices[0].text


def models_in(http):
    return {model["name"]: model for model in http.get("/admin/status").json()["models"]}


def windows_in(http):
    return {model["id"]: model["max_model_len"] for model in http.get("/v1/models").json()["data"]}


def loaded(http):
    return {name for name, model in models_in(http).items() if model["replica_states"]}


@contextmanager
def watching(look):
    """Give a list that gets the result of `look` twice a second."""
    seen = []
    is_over = threading.Event()

    def watch():
        while not is_over.wait(0.5):
            seen.append(look())

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield seen
        finally:
            is_over.set()
        watcher.result()


def test_listing_and_bad_requests_load_nothing(server, http):
    assert "The 5 models with `min: 0` take turns, 2 at a time." in server.output
    assert windows_in(http) == WINDOWS
    assert http.get("/props?model=a").json()["default_generation_settings"]["n_ctx"] == 8192

    too_long = http.post("/v1/completions", json={"model": "a", "prompt": [5] * 9000, "stream": True})
    assert too_long.status_code == 400
    assert too_long.json()["error"]["code"] == "context_length_exceeded"
    time.sleep(2)
    assert loaded(http) == set()
    assert http.get("/health").status_code == 200


def test_a_waiting_stream_gets_heartbeats(http):
    request = {"model": "a", "prompt": PROMPT, "max_tokens": 2, "stream": True}
    lines = [line for line in http.post("/v1/completions", json=request).text.splitlines() if line]
    assert lines[0].startswith(":")
    assert lines[-1] == "data: [DONE]"


def test_a_request_that_waits_for_a_start_is_explained_by_it(server, sdk, http):
    ids = [sdk.completions.create(model="b", prompt=PROMPT, max_tokens=1)._request_id for _ in range(2)]
    cold, warm = (http.get(f"/admin/requests/{id}").json()["phases"] for id in ids)
    assert max(cold, key=cold.get) == "model_start_s"
    assert warm["model_start_s"] == 0
    assert "waiting for its model to start" in server.command("request", ids[0]).stdout


def test_the_least_recently_used_model_gives_way_and_no_other(sdk, http):
    for name in ("b", "a"):
        complete(sdk, name)
        time.sleep(3)  # Replicas report their use once a second, so closer uses have no sure order.
    time.sleep(5)  # Both have stayed long enough.
    complete(sdk, "c")
    eventually(lambda: models_in(http)["c"]["swap"]["last_s"])  # The status lags a little behind the reply.
    assert loaded(http) == {"a", "c"}


def test_replicas_and_their_replacements_are_forks_of_the_standby(server, sdk, folder):
    (standby,) = fork_servers(server)
    first = replica_process(server, "c")
    assert first.ppid() == standby.pid
    (engine,) = [process for process in engine_processes(server) if process.ppid() == first.pid]

    first.kill()
    assert complete(sdk, "c") == greedy_text(folder / "c", 8)
    assert replica_process(server, "c").ppid() == standby.pid
    eventually(lambda: engine not in engine_processes(server))


def test_five_models_serve_a_seeded_mix_in_room_for_two(sdk, http, folder):
    expected = {name: greedy_text(folder / name, 8) for name in WRITERS}
    assert len(set(expected.values())) == len(WRITERS)

    def client(seed):
        rng = random.Random(seed)
        asked = []
        for _ in range(4):
            name = rng.choice(MODELS)
            for _ in range(rng.randint(1, 4)):
                time.sleep(rng.random())
                if name == "embed":
                    assert len(sdk.embeddings.create(model=name, input=PROMPT).data[0].embedding) == 384
                else:
                    assert complete(sdk, name) == expected[name]
            asked.append(name)
        return asked

    def look():
        return http.get("/health").status_code, models_in(http)

    with watching(look) as seen, ThreadPoolExecutor(5) as clients:
        asked = list(clients.map(client, range(5)))

    assert {name for names in asked for name in names} == set(MODELS)
    assert windows_in(http) == WINDOWS  # which the engines have now said
    assert {health for health, _ in seen} == {200}
    assert max(sum(len(model["replica_states"]) for model in models.values()) for _, models in seen) == 2
    waiting = [model for _, models in seen for model in models.values() if model["state"] == "waiting"]
    assert any(model["swap"]["waits_for"] for model in waiting)


def test_models_that_are_never_idle_take_turns(server, sdk, folder):
    is_over = threading.Event()

    def keep_busy(name):
        texts = set()
        while not is_over.is_set():
            texts.add(complete(sdk, name, 64))
        return texts

    for name in ("a", "b"):
        complete(sdk, name)
    with ThreadPoolExecutor(4) as clients:
        busy = {(name, index): clients.submit(keep_busy, name) for name in ("a", "b") for index in range(2)}
        try:
            assert complete(sdk, "d") == greedy_text(folder / "d", 8)
        finally:
            is_over.set()
    for (name, _), texts in busy.items():
        assert texts.result() == {greedy_text(folder / name, 64)}
    assert "TAKES TURNS" in server.command("status").stdout


def test_a_model_that_can_never_fit_is_refused(server):
    config = copy.deepcopy(server.config)
    config["models"][0]["deployment"] = {"ray_actor_options": {"num_cpus": 9999, "num_gpus": 1}}
    refused = server.apply(config)
    assert refused.returncode != 0
    assert "it can never run" in refused.stdout


def test_idle_s_ends_an_unused_model(server, sdk, http):
    config = copy.deepcopy(server.config)
    config["models"][0]["replicas"]["idle_s"] = 3
    assert server.apply(config).returncode == 0
    complete(sdk, "b")
    for _ in range(6):
        complete(sdk, "a")
        time.sleep(1)
    loads = models_in(http)["a"]["swap"]["loads"]
    complete(sdk, "a")
    assert models_in(http)["a"]["swap"]["loads"] == loads
    eventually(lambda: "a" not in loaded(http))
    assert "b" in loaded(http)


def test_a_model_that_stays_takes_its_room_and_the_standby_ends_with_the_last_turn(server, sdk, http):
    for name in ("b", "c"):
        complete(sdk, name)
    config = copy.deepcopy(server.config)
    config["models"][3]["replicas"] = 1
    applied = server.apply(config)
    assert applied.returncode == 0, applied.stdout
    assert "d" in loaded(http)

    config["models"] = [config["models"][3]]
    assert server.apply(config).returncode == 0
    eventually(lambda: not fork_servers(server))
    assert complete(sdk, "d")
