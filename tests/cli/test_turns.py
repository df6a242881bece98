"""What `check`, `serve` and `apply` say of models that take turns."""

import pytest

from deployments.cli.config.serve_file import read_serve_file
from deployments.cli.config.short import rendered
from deployments.cli.models.turns import check_turns, is_for_other_machines
from deployments.cluster.placement import Nodes
from gateway.errors import ConfigError

GIB = 1 << 30
TWO_CARDS = Nodes([{"CPU": 8, "GPU": 2}])
PAIR = {"engine": {"tensor_parallel_size": 2}}
STAYS = {"replicas": 1}


def file_of(*models):
    """The models are named a, b, c and so on, and give way unless they say otherwise."""
    usual = {"source": "org/model", "replicas": {"min": 0}}
    named = [usual | {"name": name} | model for name, model in zip("abcdef", models, strict=False)]
    return read_serve_file(rendered({"models": named}))


@pytest.fixture
def said(capsys):
    def said(nodes, *models, can_grow=False):
        check_turns(file_of(*models), nodes, can_grow)
        return [line.strip() for line in capsys.readouterr().out.splitlines()]

    return said


def weights_of(folder, size):
    (folder / "config.json").write_text("{}")
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(size)
    return {"source": str(folder)}


def test_it_says_how_many_run_at_a_time_and_who_cannot_meet(said):
    assert said(TWO_CARDS, {}, {}) == ["All 2 models with `min: 0` can run together."]
    assert said(TWO_CARDS, STAYS, {}, {}) == ["The 2 models with `min: 0` take turns, 1 at a time."]
    assert said(TWO_CARDS, {}, {}, {})[1] == "Any two of them can run together."
    assert said(TWO_CARDS, PAIR, {}, {"gpus": 0.5}, {"gpus": 0.5}) == [
        "The 4 models with `min: 0` take turns, 1 to 3 at a time.",
        "'a' runs with none of the others.",
        "'b' does not run with 'a'.",
        "'c' does not run with 'a'.",
        "'d' does not run with 'a'.",
    ]
    assert said(TWO_CARDS, STAYS, STAYS) == []


def test_a_model_that_can_never_fit_is_refused_unless_a_node_may_come(said):
    with pytest.raises(ConfigError, match=r"'b'.*can never run: no node has 2 GPU, 0.1 CPU free beside 'a'"):
        said(TWO_CARDS, STAYS, PAIR)
    assert "has yet to add" in said(TWO_CARDS, STAYS, PAIR, can_grow=True)[0]


def test_only_the_least_replicas_of_a_range_stay(said):
    assert "1 at a time" in said(TWO_CARDS, {"replicas": {"min": 1, "max": 2}}, {}, {})[0]


def test_on_a_cpu_the_room_is_memory_and_cores(said, tmp_path):
    machine = Nodes([{"CPU": 4, "memory": 14 * GIB, "object_store_memory": 6 * GIB}])
    model = weights_of(tmp_path, 2 * GIB)
    assert "2 at a time" in said(machine, model, model, model)[0]
    assert "All 3" in said(machine, *[model | {"engine": {"dtype": "bfloat16"}}] * 3)[0]
    assert "1 at a time" in said(machine, *[model | {"deployment": {"ray_actor_options": {"num_cpus": 2}}}] * 2)[0]
    with pytest.raises(ConfigError, match=r"its weights take 22\.0 GiB on a CPU"):
        said(machine, weights_of(tmp_path, 11 * GIB))


def test_a_file_for_another_cluster_is_told_from_one_that_does_not_fit():
    assert is_for_other_machines(file_of({"device": "gpu"}), Nodes([{"CPU": 8}]))
    assert is_for_other_machines(file_of({"accelerator_type": "H100"}), TWO_CARDS)
    assert not is_for_other_machines(file_of(STAYS, PAIR), TWO_CARDS)


def test_idle_s_needs_a_model_that_gives_way():
    file = file_of({"replicas": {"min": 0, "max": 2, "idle_s": 30}})
    assert file.options_of(file.pools[0])["autoscaling_config"]["downscale_to_zero_delay_s"] == 30
    with pytest.raises(ConfigError, match="needs `min: 0`"):
        file_of({"replicas": {"min": 1, "max": 2, "idle_s": 30}})
