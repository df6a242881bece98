"""`make serve` as a user runs it. Each test has a cluster of its own."""

import json
import re
import subprocess
from pathlib import Path

import httpx
import yaml
from ray import serve
from ray.serve.scripts import run as serve_run

from tests.support.replicas import alive
from tests.support.replies import events_of, text_of
from tests.support.scripted import script
from tests.support.server import attached, eventually, serve_config
from tests.support.tiny_model import SMOL


def test_the_default_file_serves_its_own_curl_command_and_leaves_only_its_stored_responses(start):
    server = start(serve_config()).wait_until_ready()
    assert f"Starting chat ({SMOL})" in server.output
    server.wait_for(lambda: "curl" in server.output)
    reply = json.loads(
        subprocess.check_output(re.search(r"curl .*", server.output)[0] + " -s --noproxy '*'", shell=True)
    )
    assert reply["choices"][0]["message"]["content"].strip()
    request = {"model": "chat", "input": "Hi", "max_output_tokens": 2}
    stored = httpx.post(f"{server.url}/v1/responses", json=request, trust_env=False, timeout=60).json()
    processes = server.tree()
    (raylet,) = [each for each in processes if each.name() == "raylet"]
    environment = raylet.environ()
    assert Path(environment["HOME"], "ray_bootstrap_config.yaml").exists()
    assert environment["HOME"] != str(Path.home())
    assert (environment["RAY_USAGE_STATS_ENABLED"], environment["VLLM_NO_USAGE_STATS"]) == ("0", "1")
    assert any("EngineCore" in each.name() for each in processes)
    server.interrupt()
    assert alive(processes) == []
    assert "Traceback" not in server.output

    # With no models, the gateway starts at once and still has the store.
    again = start(serve_config(args={}, deployments=[])).wait_until_ready()
    assert httpx.get(f"{again.url}/v1/responses/{stored['id']}", trust_env=False).json() == stored


def test_an_engine_that_cannot_start_is_explained_once(start):
    engine = {"max_model_len": 8192, "kv_cache_memory_bytes": 10_000_000}
    server = start(serve_config(args={"models": [{"name": "chat", "source": SMOL, "engine": engine}]}))
    server.wait_for(lambda: "Starting chat" in server.output)
    processes = server.tree()
    assert server.process.wait(600) != 0
    (error,) = [line for line in server.output.splitlines() if line.startswith("error: ")]
    assert "model 'chat'" in error
    assert "KV cache" in error
    assert "Traceback" not in server.output
    assert alive(processes) == []


def test_a_model_that_wants_more_gpus_than_the_machine_has_is_explained(start):
    model = {"name": "chat", "source": SMOL, "device": "gpu", "engine": {"tensor_parallel_size": 64}}
    server = start(serve_config(args={"models": [model]}))
    assert server.process.wait(300) != 0
    assert "model 'chat': device: it needs 64 GPU" in server.output


def test_the_slow_path_works_and_a_new_ingress_refuses_a_bad_config(start):
    model = {"name": "scripted", "source": SMOL, "engine": {"max_model_len": 99}}
    config = serve_config(import_path="tests.support.scripted:build", args={"models": [model]}, deployments=[])
    del config["controller_options"]
    server = start(config).wait_until_ready()
    assert "slow path" in server.output
    request = {"model": "scripted", "prompt": script("slow but right"), "stream": True}
    reply = httpx.post(f"{server.url}/v1/completions", json=request, trust_env=False, timeout=60)
    assert text_of(events_of(reply.text)) == "slow but right"

    # Plain `serve run` skips our check, and new `args` make a new ingress.
    config["applications"][0] |= {
        "args": {},
        "deployments": [{"name": "ingress", "user_config": {"aliases": {"a": "b"}}}],
    }
    server.path.write_text(yaml.safe_dump(config))
    with attached(server.ray_address):
        serve_run.main([str(server.path), "--non-blocking"], standalone_mode=False)

        def message():
            return "".join(each.message for each in serve.status().applications["raygate"].deployments.values())

        eventually(lambda: "failed to start" in message(), timeout=120)
        assert "'a' points to 'b'" in message()
