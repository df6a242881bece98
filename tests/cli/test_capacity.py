"""The count of a whole config's GPUs."""

import re

import pytest
import yaml

from deployments.cli.models.capacity import footprints_of, shortfalls
from deployments.cluster.placement import Nodes
from tests.end_to_end.main_job.conftest import config_in as main_config
from tests.end_to_end.replicas_and_images.conftest import config_in as heavy_config
from tests.end_to_end.serving.conftest import config_in as cluster_config
from tests.support.serve_files import file_with, read_file, write_file
from tests.support.server import ROOT

ONE, TWO = [{"GPU": 1}], [{"GPU": 2}]
MIXED = [{"CPU": 8}, {"GPU": 2, "accelerator_type:H100": 1}, {"GPU": 2, "accelerator_type:L4": 1}]
PAIR = {"engine": {"tensor_parallel_size": 2}}
TRIPLE = {"engine": {"tensor_parallel_size": 3}}


def report(file, nodes):
    return shortfalls(footprints_of(file, Nodes(nodes)), Nodes(nodes))


def file_of(folder, models, options=None, **top):
    """The models are named a, b, c and so on. The deployment options are a's."""
    named = [{"name": name, "source": "org/model"} | model for name, model in zip("abcdefgh", models, strict=False)]
    return file_with(folder, *named, deployments=[{"name": "a"} | options] if options else [], **top)


def shares(*sizes):
    return [{"gpus": size} for size in sizes]


@pytest.mark.parametrize(
    ("nodes", "models", "options", "unfit"),
    [
        (ONE, [{}, {}, {"device": "cpu"}, {}], None, "bd"),
        ([{"CPU": 2}], [{}, {"gpus": 0.5}, {"device": "gpu"}], None, "c"),
        (ONE, shares(0.1, 0.2, 0.3, 0.4), None, ""),
        (TWO, shares(0.6, 0.6, 0.6), None, "c"),
        (TWO, shares(0.4, 0.4, 0.3, 0.3, 0.3, 0.3), None, ""),  # the largest first would not find it
        (TWO, [{"gpus": 0.1}, PAIR], None, "b"),
        (TWO, [{}], {"num_replicas": 3}, "a"),
        (TWO, [{}, {}], {"num_replicas": "auto"}, ""),
        (TWO, [{}, {}], {"num_replicas": "auto", "autoscaling_config": {"min_replicas": 2}}, "b"),
        (TWO, [{}, {}], {"autoscaling_config": {"min_replicas": 0, "initial_replicas": 2, "max_replicas": 9}}, "b"),
        (ONE, [{}, {}], {"autoscaling_config": {"min_replicas": 0, "max_replicas": 9}}, ""),
        (ONE, [PAIR], {"autoscaling_config": {"min_replicas": 0}}, "a"),
        (ONE, [{}, {"gpus": 0.5}], {"ray_actor_options": {"num_gpus": 0.5}}, ""),
        (TWO, [{}], {"ray_actor_options": {"num_gpus": 1, "resources": {"rack": 1}}}, "a"),
        (TWO, [{}], {"num_replicas": 2, "max_replicas_per_node": 1}, "a"),
        (MIXED, [{}, {"accelerator_type": "L4"} | PAIR, {}], None, ""),
        (MIXED, [{"accelerator_type": "L4"}], {"num_replicas": 3}, "a"),
        (MIXED, [{"accelerator_type": "B200"}, {}], None, "a"),
        (MIXED, [{"accelerator_type": "L4"}, {"accelerator_type": "H100"}, PAIR], None, "c"),
        (MIXED, [TRIPLE, {}], None, ""),
        (MIXED, [TRIPLE, PAIR], None, "b"),
        ([{"GPU": 3}] * 2, [PAIR], {"num_replicas": 3}, "a"),
        ([{"GPU": 8}] * 16, [{"gpus": 0.25}, TRIPLE], {"num_replicas": 500}, ""),
    ],
)
def test_the_models_that_do_not_fit_are_named(tmp_path, nodes, models, options, unfit):
    lines = report(file_of(tmp_path, models, options), nodes)
    assert "".join(re.findall(r"(?m)^model '(.)'", "\n".join(lines))) == unfit, lines


def test_the_report_says_who_has_the_room_and_what_to_do(tmp_path):
    nodes = [{"GPU": 2, "accelerator_type:L4": 1}]
    *lines, advice = report(file_of(tmp_path, shares(0.6, 0.6), {"num_replicas": 2}), nodes)
    assert lines == [
        "model 'b': there is no room for its 0.6 GPU after placing 'a' (2 replicas of 0.6 GPU)",
        "GPUs needed: 1.8. GPUs found: 2 L4. A share must fit on one card.",
    ]
    assert "`gpus: 0.25`" in advice


def test_a_target_capacity_scales_the_count(tmp_path):
    fits = [
        not report(file_of(tmp_path, [{}], {"num_replicas": 4}, target_capacity=percent), TWO) for percent in (50, 75)
    ]
    assert fits == [True, False]


@pytest.mark.parametrize("path", [ROOT / "serve.yaml", *sorted(ROOT.glob("examples/*.yaml"))], ids=lambda p: p.name)
def test_an_example_fits_one_gpu(path):
    assert report(read_file(path), ONE) == []


def test_the_retrieval_pages_models_fit_one_gpu(tmp_path):
    block = re.search(r"```yaml\n(models:.*?)```", (ROOT / "docs/guides/requests.md").read_text(), re.DOTALL)[1]
    assert report(file_with(tmp_path, *yaml.safe_load(block)["models"]), ONE) == []


@pytest.mark.parametrize("config_in", [main_config, cluster_config, heavy_config])
def test_a_fixtures_real_engines_all_go_on_one_gpu(tmp_path, config_in):
    file = write_file(tmp_path, config_in(tmp_path, gpu=True))
    footprints = footprints_of(file, Nodes(ONE))
    assert all(footprint.plan.model.name.startswith("scripted") == (footprint.gpus == 0) for footprint in footprints)
    assert (
        sum(footprint.plan.settings.get("gpu_memory_utilization", 0) * footprint.replicas for footprint in footprints)
        < 0.95
    )
    assert report(file, ONE) == []
