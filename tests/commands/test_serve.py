"""`make serve` as a user runs it. Each test has a cluster of its own."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx

from tests.support.replicas import alive
from tests.support.server import ROOT, free_port, serve_config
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


def test_with_the_hub_out_of_reach_the_cache_serves():
    program = "import os, runpy; runpy.run_module('deployments.cli'); print(os.environ['HF_HUB_OFFLINE'])"
    environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_HUB_OFFLINE": "0"}
    command = [sys.executable, "-c", program, "models", "serve.yaml"]
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert output.splitlines() == [f"The hub is out of reach: using the cached {SMOL}", "1"]


def test_a_busy_port_is_explained(start):
    config = serve_config()
    with socket.create_server(("127.0.0.1", config["http_options"]["port"])):
        server = start(config)
        assert server.process.wait(120) != 0
    assert "Address already in use" in server.output
