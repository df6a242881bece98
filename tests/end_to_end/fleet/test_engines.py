"""Real vLLM in the forms that it takes on GPUs, as far as its CPU build goes.

This has a cluster of its own, and runs before the one that the folder's other tests share.
"""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import httpx
import psutil
import pytest
import ray
import torch
from peft import LoraConfig, get_peft_model
from ray import serve
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from deployments.engine.card_lock import card_lock
from tests.support.cpu_as_gpu import plugin_environment
from tests.support.families import function, new_tokenizer, template
from tests.support.fleet import Fleet
from tests.support.mock_hub import TOKEN, MockHub
from tests.support.one_gpu import GPU_BUILD
from tests.support.replicas import alive, probes
from tests.support.replies import events_of, folded, user
from tests.support.server import answers, eventually
from tests.support.tiny_model import SMALL_CACHE, write_tiny_model

pytestmark = pytest.mark.skipif(GPU_BUILD, reason="it needs vLLM's CPU build; `make test-gpu` is for the other")

PROMPT = [1, 100, 200, 300]
COATS = 30  # a random model fills every gap with whitespace, so these take hundreds of tokens
COLOURS = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": COATS, "maxItems": COATS}
PAINTS = {"type": "object", "properties": {"coats": COLOURS}, "required": ["coats"], "additionalProperties": False}


@pytest.fixture(scope="module")
def hub():
    with MockHub() as hub:
        yield hub


@pytest.fixture(scope="module")
def server(tmp_path_factory, hub):
    """Two nodes with one L4 each, and one with two H100s."""
    environment = plugin_environment(tmp_path_factory.mktemp("plugin")) | {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_OFFLINE": "0",
    }
    with patch.dict(os.environ, environment), Fleet() as fleet:
        for count, kind in [(1, "L4"), (1, "L4"), (2, "H100")]:
            fleet.add_node(num_gpus=count, resources={f"accelerator_type:{kind}": 1})
        yield fleet


@pytest.fixture
def deploy(server):
    def deploy(*models, **user_config):
        small = {"max_model_len": 1024, "max_num_seqs": 8} | SMALL_CACHE
        ingress = {"name": "ingress", "user_config": {"store": None} | user_config}
        server.deploy([each | {"device": "gpu", "engine": small | each["engine"]} for each in models], [ingress])

        def is_up():
            app = serve.status().applications["raygate"]
            assert app.status != "DEPLOY_FAILED", app
            return app.status == "RUNNING" and answers(f"{server.url}/health")

        eventually(is_up, timeout=400, period=1)
        return client

    with httpx.Client(base_url=server.url, timeout=400, trust_env=False) as client:
        yield deploy
    serve.delete("raygate")
    eventually(lambda: ray.available_resources().get("GPU") == 4, timeout=60)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("dense"), new_tokenizer(template("qwen3_coder", "qwen3")))


@pytest.fixture(scope="module")
def experts(tmp_path_factory, dense):
    folder, like = tmp_path_factory.mktemp("experts"), AutoConfig.from_pretrained(dense)
    names = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    names += ["num_key_value_heads", "initializer_range", "bos_token_id", "eos_token_id"]
    config = AutoConfig.for_model("mixtral", num_local_experts=4, **{name: getattr(like, name) for name in names})
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(dense).save_pretrained(folder)
    return str(folder)


def by_transformers(model, source):
    tokens = model.generate(torch.tensor([PROMPT]), max_new_tokens=16, do_sample=False)
    return AutoTokenizer.from_pretrained(source).decode(tokens[0, len(PROMPT) :], skip_special_tokens=True)


def completions(http, model, count=1):
    request = {"model": model, "prompt": [PROMPT] * count, "max_tokens": 16, "temperature": 0}
    return [
        choice["text"] for choice in http.post("/v1/completions", json=request).raise_for_status().json()["choices"]
    ]


def cached_shares(http, number):
    """Of each turn of one conversation."""
    messages, shares = user(f"{number} " + "tea " * 300), []
    for _ in range(3):
        reply = http.post("/v1/chat/completions", json={"model": "logical", "messages": messages, "max_tokens": 1})
        usage = reply.raise_for_status().json()["usage"]
        shares.append(usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"])
        messages = [*messages, {"role": "assistant", "content": "Yes?"}, *user("More")]
    return shares


def ray_workers():
    actors = ray._private.state.actors().values()
    return [each for each in actors if each["ActorClassName"] == "RayWorkerProc" and each["State"] == "ALIVE"]


EXPERT_PARALLEL = {"data_parallel_size": 2, "enable_expert_parallel": True}


@pytest.mark.parametrize(
    ("kind", "accelerator", "engine", "worker_nodes"),
    [
        pytest.param("experts", "H100", EXPERT_PARALLEL, 0, id="experts on one node"),
        pytest.param("experts", "L4", EXPERT_PARALLEL, 2, id="experts across nodes"),
        pytest.param("dense", None, {"data_parallel_size": 2, "tensor_parallel_size": 2}, 3, id="data and tensor"),
    ],
)
def test_ranks_answer_alike_and_a_conversation_returns_to_its_own(
    request, deploy, kind, accelerator, engine, worker_nodes
):
    source = request.getfixturevalue(kind)
    model = {"name": "logical", "source": source, "accelerator_type": accelerator, "engine": engine}
    http = deploy(model, max_failovers=0)
    assert len({each["Address"]["NodeID"] for each in ray_workers()}) == worker_nodes
    assert http.get("/props", params={"model": "logical"}).json()["total_slots"] == 16

    expected = by_transformers(AutoModelForCausalLM.from_pretrained(source), source)
    assert completions(http, "logical", 4) == [expected] * 4
    before = probes("logical", 1)[0]["tokens_by_rank"]
    assert before.keys() == {0, 1}

    with ThreadPoolExecutor(3) as pool:
        shares = list(pool.map(lambda number: cached_shares(http, number), range(12)))
    assert [(first, min(later) > 0.5) for first, *later in shares] == [(0, True)] * 12
    assert (probes("logical", 1)[0]["tokens_by_rank"] - before).keys() == {0, 1}


def replies(http, models, meanwhile=lambda: None):
    """To requests that have stop strings and grammars, by model. `meanwhile` runs once all have begun."""
    shared = {"messages": user("Go"), "tools": [function("paint", PAINTS)], "tool_choice": "none", "temperature": 0}
    shared |= {"reasoning_effort": "none", "max_tokens": 700, "stream": True, "stream_options": {"include_usage": True}}
    requests = {
        "text": {"ignore_eos": True, "max_tokens": 401},
        "json": {"structured_outputs": {"json": PAINTS}},
        "call": {"tool_choice": function("paint")},
        "stop": {"structured_outputs": {"regex": "ab(1){400}cd"}, "stop": "b" + "1" * 398},
    }
    begun = threading.Semaphore(0)

    def ask(model, name):
        with http.stream("POST", "/v1/chat/completions", json=shared | requests[name] | {"model": model}) as response:
            lines = response.iter_lines()
            first = [next(lines) for _ in range(2 if name == "stop" else 6)]
            begun.release()
            events = events_of("\n".join([*first, *lines, ""]))
        return folded(events), events[-2]["usage"]["completion_tokens"]

    with ThreadPoolExecutor(len(models) * len(requests)) as pool:
        asked = {model: {name: pool.submit(ask, model, name) for name in requests} for model in models}
        assert all(begun.acquire(timeout=120) for _ in range(len(models) * len(requests)))
        meanwhile()
    return [{name: each.result() for name, each in asked[model].items()} for model in models]


def test_speculation_and_the_ray_executor_change_no_reply_even_when_a_process_dies(server, deploy, dense):
    ngram = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    http = deploy(
        {"name": "logical-ngram", "source": dense, "accelerator_type": "H100", "engine": {"speculative_config": ngram}},
        {"name": "logical-ray", "source": dense, "accelerator_type": "L4", "engine": {"tensor_parallel_size": 2}},
    )
    assert completions(http, "logical-ray") == [by_transformers(AutoModelForCausalLM.from_pretrained(dense), dense)]
    speculated, plain = replies(http, ["logical-ngram", "logical-ray"])
    assert speculated == plain
    assert len(json.loads(plain["json"][0][1])["coats"]) == COATS
    assert (plain["call"][0][3], plain["stop"][0][1], plain["text"][1]) == ("tool_calls", "a", 401)
    (speculating,), (spanning,) = probes("logical-ngram", 1), probes("logical-ray", 1)
    assert (speculating["most_in_a_step"], spanning["most_in_a_step"], spanning["is_async"]) == (5, 1, True)

    workers = [psutil.Process(each["Pid"]) for each in ray_workers()]
    for model, victim in [("logical-ngram", psutil.Process(speculating["pid"])), ("logical-ray", workers[1])]:
        lost = server.logs("replica*ingress*").count("lost its replica")
        assert replies(http, [model], victim.kill) == [plain]
        assert server.logs("replica*ingress*").count("lost its replica") - lost == len(plain)
    assert (alive(workers), len(ray_workers())) == ([], 2)


def test_a_models_token_and_folder_serve_every_download_and_the_token_is_not_logged(
    server, hub, deploy, dense, tmp_path
):
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=32, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    (tuned := get_peft_model(AutoModelForCausalLM.from_pretrained(dense), config)).save_pretrained(tmp_path / "lora")
    for repo, folder in [("org/private", Path(dense)), ("org/private-lora", tmp_path / "lora")]:
        hub.repos[repo] = {file.name: file.read_bytes() for file in folder.iterdir()}

    engine = {"hf_token": TOKEN, "download_dir": str(tmp_path / "files"), "enable_lora": True}
    adapters = {"tuned": {"model": "logical", "source": "org/private-lora"}}
    http = deploy({"name": "logical", "source": "org/private", "engine": engine}, adapters=adapters)
    assert completions(http, "tuned") == [by_transformers(tuned, dense)]

    kept = {file.name for file in (tmp_path / "files").glob("models--org--*/snapshots/*/*")}
    assert kept >= {"config.json", "tokenizer.json", "model.safetensors", "adapter_model.safetensors"}
    assert sorted(hub.downloads) == sorted(set(hub.downloads)), "a file went to a second folder too"
    logs = [file for file in Path(server.cluster.head_node.get_logs_dir_path()).rglob("*") if file.is_file()]
    # Under plain `serve run`, as here, Serve itself writes the application's `args` to that one.
    logs = [file for file in logs if not file.name.startswith("controller_build")]
    assert [file.name for file in logs if TOKEN.encode() in file.read_bytes()] == []


def test_models_that_share_a_card_wait_while_another_engine_starts_on_it(server, deploy, dense):
    def hold_until_both_wait():
        with card_lock(["0", "1"]):
            holds.set()
            eventually(lambda: server.logs("replica*scripted*").count("so this one waits") == 2, timeout=300)
            return [server.statuses()[name] for name in names]

    names, holds = ["scripted-a", "scripted-b"], threading.Event()
    with ThreadPoolExecutor() as pool:
        meanwhile = pool.submit(hold_until_both_wait)
        holds.wait()
        deploy(*({"name": name, "source": dense, "gpus": 0.5, "engine": {}} for name in names))
    assert meanwhile.result() == ["UPDATING"] * 2
