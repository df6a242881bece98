"""Five models on real vLLM share one `raygate serve` that has room for two. Each has weights of its own."""

import pytest

from deployments.cluster.ray_internals import resources_of_this_machine
from tests.support.one_gpu import GPU_BUILD, with_share
from tests.support.server import Server, example_models, short_config
from tests.support.tiny_model import SMALL_CACHE, write_tiny_model

WRITERS = ["a", "b", "c", "d"]
MODELS = [*WRITERS, "embed"]


def taking_half(model):
    model = with_share(model, 0.5) | {"replicas": {"min": 0}}
    if GPU_BUILD:
        return model
    return model | {"deployment": {"ray_actor_options": {"num_cpus": 0.45 * resources_of_this_machine()["CPU"]}}}


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("swapping")


@pytest.fixture(scope="package")
def server(folder):
    models = []
    for seed, name in enumerate(WRITERS):
        source = write_tiny_model(folder / name, weights_seed=seed)
        models.append({"name": name, "source": source, "engine": dict(SMALL_CACHE)})
    if not GPU_BUILD:
        models[-1]["engine"] = {"kv_cache_memory_bytes": 1 << 21}  # which holds less than the model's own window
    embedder, *_ = example_models("retrieval")
    config = short_config(*map(taking_half, [*models, embedder]), heartbeat_s=0.5)
    with Server(config, folder) as server:
        yield server.wait_until_ready()
