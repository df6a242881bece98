"""A rendered file under plain `serve run`, and changes on a machine whose one logical GPU is full."""

import json

import httpx
import ray
import yaml
from ray.serve.scripts import run as serve_run

from deployments.cli.config_file import ConfigFile
from tests.support.scripted import script
from tests.support.server import Server, attached, eventually, short_config
from tests.support.tiny_model import SMOL

NAME = "scripted/a"


def scripted(config, **engine):
    served = ConfigFile(config | {"models": [{"name": NAME, "source": SMOL, "engine": engine}]}).as_serve_file()
    served["applications"][1]["import_path"] = "tests.support.scripted:build_model"
    return served


def test_serve_run_adds_a_model_and_apply_replaces_it_in_place_and_restores_it(tmp_path):
    config = short_config()
    with (
        Server(config, tmp_path, RAY_OVERRIDE_RESOURCES='{"GPU": 1}') as server,
        attached(server.wait_until_ready().ray_address),
        httpx.Client(base_url=server.url, timeout=300, trust_env=False) as http,
    ):

        def answer():
            reply = http.post("/v1/completions", json={"model": NAME, "prompt": script("here")}).json()
            return reply["choices"][0]["text"], http.get(f"/v1/models/{NAME}").json()["max_model_len"]

        server.path.write_text(yaml.safe_dump(scripted(config, max_model_len=99)))
        serve_run.main([str(server.path), "--non-blocking"], standalone_mode=False)
        eventually(lambda: http.get(f"/v1/models/{NAME}").is_success)
        assert (http.get("/health").status_code, answer()) == (200, ("here", 99))
        assert ray.available_resources().get("GPU", 0) == 0

        changed = server.apply(scripted(config, max_model_len=88))
        assert (changed.returncode, "There is no room" in changed.stdout, answer()) == (0, True, ("here", 88))

        # A scripted engine does not start without a `max_model_len`.
        failed = server.apply(scripted(config))
        assert (failed.returncode != 0, "running again" in failed.stdout, answer()) == (True, True, ("here", 88))
        assert "No setting changes" in server.apply(scripted(config, max_model_len=88)).stdout
        assert json.loads(server.command("status", "--json").stdout) == http.get("/admin/status").json() | {
            "ingress": http.get("/admin/status").json()["ingress"] | {"requests": 0}
        }
