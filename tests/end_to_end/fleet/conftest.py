"""A CPU head and three nodes with logical GPUs. Two ingress replicas run on two of them."""

import httpx
import pytest

from tests.support.fleet import Fleet
from tests.support.server import answers, eventually
from tests.support.tiny_model import SMOL, write_tiny_model

SCALING = {
    "min_replicas": 0,
    "max_replicas": 1,
    "downscale_delay_s": 3,
    "look_back_period_s": 2,
    "metrics_interval_s": 1,
}


@pytest.fixture(scope="package")
def server(tmp_path_factory, postgres):
    folder = tmp_path_factory.mktemp("fleet")
    scripted = {"source": SMOL, "device": "gpu", "engine": {"max_model_len": 9999}}
    split = {"tensor_parallel_size": 2, "max_model_len": 256, "max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 26}
    models = [
        {"name": "scripted", "accelerator_type": "L4", "gpus": 0.5, **scripted},
        {"name": "scripted-homeless", "accelerator_type": "B200", **scripted, "engine": {"enable_lora": True}},
        {"name": "split", "source": write_tiny_model(folder / "tiny"), "device": "cpu", "engine": split},
    ]
    ingress = {
        "num_replicas": 2,
        "max_replicas_per_node": 1,
        "ray_actor_options": {"num_cpus": 0, "resources": {"front": 1}},
    }
    user_config = {"store": {"url": postgres.new_database()}, "heartbeat_s": 1, "max_failovers": 1}
    with Fleet() as fleet:
        fleet.nodes = [
            fleet.add_node(num_gpus=4, resources={"accelerator_type:H100": 1, "front": 1}),
            fleet.add_node(num_gpus=4, resources={"accelerator_type:H100": 1}),
            fleet.add_node(num_gpus=3, resources={"accelerator_type:L4": 1}),
        ]
        fleet.models = models
        fleet.deployments = {
            "ingress": ingress | {"user_config": user_config},
            "scripted": {"num_replicas": 2},
            "split": {"autoscaling_config": SCALING},
        }
        fleet.change = lambda **changes: change(fleet, changes)
        fleet.change()
        eventually(lambda: list(fleet.statuses().values()).count("HEALTHY") == 3, timeout=400, period=1)
        eventually(lambda: answers(f"{fleet.url}/v1/models"))
        yield fleet


def change(fleet, changes):
    for name, options in changes.items():
        fleet.deployments[name] |= options
    fleet.deploy(fleet.models, [{"name": name, **options} for name, options in fleet.deployments.items()])


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, timeout=400, trust_env=False) as client:
        yield client
