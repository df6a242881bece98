"""vLLM's real Ray executor, up to the start of its workers, on any release. A table takes the place of Ray."""

import os
import signal
import sysconfig
from copy import deepcopy
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import ray
from vllm.platforms import current_platform
from vllm.v1.engine.utils import set_assigned_physical_gpu_ids_for_dp_rank
from vllm.v1.executor import Executor, ray_executor_v2, ray_utils

from deployments.engine.vllm_executor import prepare_for_ray
from tests.support.tiny_model import write_tiny_model
from tests.support.vllm_steps import engine_config

ADDRESSES = {"here": "127.0.0.2", "there": "127.0.0.3"}
# The replica itself is in the first bundle, which has no card.
NODES_OF_BUNDLES = ["here", "there", "here", "there", "here"]
BUNDLES = [{"CPU": 1}, *[{"GPU": 1}] * 4]


class WorkersWereMade(Exception):
    pass


@pytest.fixture
def remote(monkeypatch):
    """Gives the stand-in for `ray.remote`."""
    table = {"bundles": dict(enumerate(BUNDLES)), "bundles_to_node_id": dict(enumerate(NODES_OF_BUNDLES))}
    nodes = [{"NodeID": id, "NodeManagerAddress": address, "Alive": True} for id, address in ADDRESSES.items()]
    monkeypatch.setattr(type(current_platform), "ray_device_key", "GPU")
    monkeypatch.setattr(ray_utils, "placement_group_table", lambda _: table)
    monkeypatch.setattr(ray_executor_v2, "MessageQueue", MagicMock())
    monkeypatch.setattr(ray_executor_v2.RayExecutorV2, "shutdown", lambda _: None)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: ADDRESSES["here"])
    monkeypatch.setattr(ray.util, "placement_group", lambda *_, **__: pytest.fail("vLLM made a group of its own"))

    remote = MagicMock()
    on_terminate = signal.getsignal(signal.SIGTERM)
    with patch.multiple(
        ray,
        init=lambda **_: signal.signal(signal.SIGTERM, lambda *_: None),  # as the real one does
        is_initialized=lambda: True,
        nodes=lambda: nodes,
        get_runtime_context=lambda: SimpleNamespace(get_node_id=lambda: "here"),
        remote=remote,
        get=MagicMock(side_effect=WorkersWereMade),
    ):
        yield remote
    signal.signal(signal.SIGTERM, on_terminate)


@pytest.fixture(scope="module")
def usual_config(tmp_path_factory):
    return engine_config(write_tiny_model(tmp_path_factory.mktemp("model")))


def config_with(usual_config, ranks, workers):
    config = deepcopy(usual_config)
    parallel = config.parallel_config
    parallel.distributed_executor_backend = "ray"
    parallel.placement_group = SimpleNamespace(bundle_specs=BUNDLES)
    parallel.data_parallel_size = ranks
    parallel.tensor_parallel_size = workers
    parallel.world_size = workers
    return config


def workers_of(remote, config, rank=0):
    """Start one rank's executor as its own process would, and return Ray's options for each of its workers."""
    executor = prepare_for_ray(config.parallel_config, Executor.get_class(config))
    config.parallel_config.data_parallel_index = rank
    remote.reset_mock()
    with patch.dict(os.environ), pytest.raises(WorkersWereMade):
        executor(config)
    return [call.kwargs for call in remote.return_value.options.call_args_list]


@pytest.mark.parametrize("bundles_by_rank", [[[2, 4, 1, 3]], [[2, 4], [1, 3]], [[2], [4], [1], [3]]], ids=len)
def test_each_rank_has_its_own_of_serves_bundles_and_this_nodes_come_first(remote, usual_config, bundles_by_rank):
    for rank, bundles in enumerate(bundles_by_rank):
        config = config_with(usual_config, len(bundles_by_rank), len(bundles))
        places = [worker["scheduling_strategy"] for worker in workers_of(remote, config, rank)]
        assert [place.placement_group_bundle_index for place in places] == bundles
        assert all(place.placement_group is config.parallel_config.placement_group for place in places)


def test_a_rank_starts_on_a_node_that_lacks_its_cards(remote, usual_config, monkeypatch):
    monkeypatch.setattr(type(current_platform), "device_control_env_var", "CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    config = config_with(usual_config, ranks=2, workers=2)
    parallel = config.parallel_config
    with pytest.raises(Exception, match="device indices"):
        set_assigned_physical_gpu_ids_for_dp_rank(config, 1, parallel.assigned_physical_gpu_ids)

    prepare_for_ray(parallel, Executor.get_class(config))
    set_assigned_physical_gpu_ids_for_dp_rank(config, 1, parallel.assigned_physical_gpu_ids)
    assert parallel.assigned_physical_gpu_ids == [2, 3]
    assert parallel.data_parallel_master_ip == ADDRESSES["here"]


def test_a_worker_starts_with_the_environments_programs_and_the_models_folder(remote, usual_config):
    config = config_with(usual_config, ranks=1, workers=2)
    config.load_config.download_dir = "/models"
    first, second = [worker["runtime_env"]["env_vars"] for worker in workers_of(remote, config)]
    assert first == second
    assert first["PATH"].startswith(sysconfig.get_path("scripts"))
    assert first["HF_HUB_CACHE"] == "/models"


def test_the_engine_keeps_its_handler_for_termination(remote, usual_config):
    handler = signal.getsignal(signal.SIGTERM)
    workers_of(remote, config_with(usual_config, ranks=1, workers=2))
    assert signal.getsignal(signal.SIGTERM) is handler
