"""`serve run` of a rendered file, on a head and two nodes with two logical GPUs each. It has two ingresses."""

import contextlib
import io

import pytest
import yaml
from ray.serve.scripts import run as serve_run

from deployments.cli.config.short import rendered
from tests.support.fleet import Fleet
from tests.support.server import answers, eventually, free_port
from tests.support.tiny_model import SMOL

SIZES = {
    "whole": {},
    "other": {},
    "half": {"gpus": 0.5},
    "twin": {"gpus": 0.5},
    "pair": {"engine": {"tensor_parallel_size": 2}},
    "quad": {"engine": {"tensor_parallel_size": 4}},
}


def scripted(name, **settings):
    engine = {"max_model_len": 9999} | settings.pop("engine", {})
    return {
        "name": f"scripted-{name}",
        "source": SMOL,
        "device": "gpu",
        "replicas": {"min": 0},
        "engine": engine,
    } | settings


@pytest.fixture(scope="package")
def server(postgres):
    models = [scripted(name, **size) for name, size in SIZES.items()]
    models.append(scripted("broken"))
    ingress = {"num_replicas": 2, "ray_actor_options": {"num_cpus": 0, "resources": {"front": 1}}}
    port = free_port()
    file = rendered({"port": port, "models": models, "ingress": ingress, "store": {"url": postgres.new_database()}})
    for app in file["applications"]:
        app["import_path"] = app["import_path"].replace("deployments.app", "tests.support.scripted")

    with Fleet() as fleet:
        fleet.nodes = [fleet.add_node(num_gpus=2) for _ in range(2)]
        fleet.url = f"http://127.0.0.1:{port}"
        (fleet.folder / "serve.yaml").write_text(yaml.safe_dump(file | {"proxy_location": "HeadOnly"}))
        with contextlib.redirect_stdout(io.StringIO()):
            serve_run.main([str(fleet.folder / "serve.yaml"), "--non-blocking"], standalone_mode=False)
        eventually(lambda: answers(f"{fleet.url}/health"), timeout=300, period=1)
        yield fleet
