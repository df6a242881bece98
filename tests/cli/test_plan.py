"""What `raygate apply` would do, from two configs."""

from unittest.mock import patch

import pytest

from deployments.cli.changes import room
from deployments.cli.changes.plan import plan_of
from deployments.cli.changes.running import Running, models_of
from deployments.cli.config.file import ConfigFile
from deployments.cluster.applications import options_of, user_config_of
from deployments.cluster.cpu_share import cpu_workers_on
from deployments.cluster.placement import Nodes
from tests.support.keys import key
from tests.support.server import serve_config

A, B, C = ({"name": name, "source": f"org/{name}"} for name in "abc")


def running_of(raw):
    file = ConfigFile(raw).read()
    apps = {name: {"deployments": {}, "deployed_app_config": app} for name, app in file.apps.items()}
    for model in file.models:
        count = file.options_of(model).get("num_replicas", 1)
        replicas = [{"state": "RUNNING", "node_id": "here"}] * count
        apps[file.app_of(model)]["deployments"][model.name] = {"replicas": replicas, "target_num_replicas": count}
    return Running({"applications": apps, "http_options": {}}, file.apps)


def planned(old, new, gpus=8):
    file, running = ConfigFile(new).read(), running_of(old)
    with patch.object(Nodes, "live", lambda: Nodes([{"GPU": gpus}])):
        space = room.Room(file, running, is_local=False)
    held = sum(footprint.gpus * footprint.replicas for footprint in space._now.values())
    with patch("ray.available_resources", lambda: {"GPU": gpus - held}):
        return plan_of(file, running, space.beside)


def test_the_same_file_changes_nothing():
    plan = planned({"models": [A, B], "keys": [key("ann")]}, {"keys": [key("ann")], "models": [A, B]})
    assert plan.lines == []
    assert plan.touched == []
    assert len(plan.stages) == 1


def test_while_a_model_starts_the_old_names_serve_but_a_revoked_key_does_not():
    old = {"models": [A, B], "aliases": {"x": "a"}, "keys": [key("ann"), key("bob")]}
    plan = planned(old, {"models": [C, B], "aliases": {"x": "c"}, "keys": [key("ann")]})
    assert plan.lines == [
        "Add model 'c' (org/c).",
        "Remove model 'a'. Its open streams finish.",
        "Change alias 'x'.",
        "Revoke key 'bob'.",
    ]
    first, last = plan.stages
    meanwhile = user_config_of(first["raygate"])
    assert meanwhile["aliases"] == {"x": "a"}
    assert meanwhile["keys"] == [key("ann")]
    assert list(models_of(first["raygate"])) == ["c", "b", "a"]
    assert "raygate-a" in first
    assert "raygate-a" not in last
    assert first["raygate-b"] == last["raygate-b"] == running_of(old).apps["raygate-b"]


def test_with_no_room_a_model_that_goes_stops_first():
    plan = planned({"models": [A]}, {"models": [C]}, gpus=1)
    assert plan.lines[-1] == "Remove model 'a'. It stops first, to make room."
    assert "raygate-a" not in plan.stages[0]


@pytest.mark.parametrize(
    ("replicas", "gpus", "effect", "surge"),
    [
        (1, 2, "It serves until its successor is ready.", None),
        (3, 4, "It serves until its successor is ready.", None),
        (1, 1, "There is no room for its successor beside it, so it is down until that is ready.", 0),
        (3, 3, "There is no room for its successor beside it, so its replicas restart a few at a time.", 0),
    ],
)
def test_a_changed_model_serves_on_where_there_is_room(replicas, gpus, effect, surge):
    model = A | {"replicas": replicas}
    plan = planned({"models": [model]}, {"models": [model | {"engine": {"hf_token": "secret"}}]}, gpus)
    assert plan.lines == [f"Change model 'a': engine.hf_token. {effect}"]
    assert [options_of(stage["raygate-a"], "a").get("max_surge_percent") for stage in plan.stages] == [surge, None]


def test_two_changed_models_do_not_count_on_the_same_spare_gpu():
    plan = planned({"models": [A, B]}, {"models": [A | {"source": "org/x"}, B | {"source": "org/y"}]}, gpus=3)
    assert ["no room" in line for line in plan.lines] == [False, True]


@pytest.mark.parametrize("change", [{"replicas": 2}, {"chat_template_kwargs": {"a": 1}}])
def test_some_changes_restart_no_replica(change):
    plan = planned({"models": [A]}, {"models": [A | change]})
    assert plan.lines[0].endswith("No replica restarts.")
    assert plan.starting == []
    assert plan.touched == ["a"]


def test_a_single_application_restarts_whole():
    old, new = (serve_config(args={"models": [A, second]}, deployments=[]) for second in (B, C))
    plan = planned(old, new)
    assert plan.lines[0].startswith("Restart the ingress and every model")
    assert plan.starting == ["a", "c"]


def test_a_model_that_moves_between_the_two_forms_is_said_to_be_down():
    forms = [{"models": [A]}, serve_config(args={"models": [A]}, deployments=[])]
    assert ["so it is down" in planned(*pair).lines[1] for pair in (forms, forms[::-1])] == [True, True]


def test_the_replicas_of_every_cpu_model_on_a_node_count_toward_its_share():
    split = B | {"engine": {"tensor_parallel_size": 2}}
    details = running_of({"models": [A | {"replicas": 3}, split, C | {"device": "gpu"}]}).details
    assert [cpu_workers_on(node, details, Nodes([{}, {}])) for node in ("here", "there")] == [5, 0]
    details["applications"]["raygate-a"]["deployments"] = {}  # as while Serve builds it
    assert [cpu_workers_on(node, details, Nodes([{}, {}])) for node in ("here", "there")] == [4, 2]


def test_a_new_model_has_its_guard_while_it_starts():
    guard = {"name": "pii", "app": "pii", "models": ["a"]}
    plan = planned({"models": [A], "guards": [guard]}, {"models": [A, B], "guards": [guard | {"models": ["a", "b"]}]})

    assert plan.lines == ["Add model 'b' (org/b).", "Change guard 'pii'."]
    meanwhile = user_config_of(plan.stages[0]["raygate"])
    assert [guard["models"] for guard in meanwhile["guards"]] == [["a"], ["b"]]


def test_no_stage_has_a_guard_for_a_key_that_comes_only_later():
    guard = {"name": "pii", "app": "pii", "keys": ["ada"]}
    new = {"models": [A, B], "keys": [{"name": "ada", "sha256": "a" * 64}], "guards": [guard]}

    configs = [user_config_of(stage["raygate"]) for stage in planned({"models": [A]}, new).stages]
    assert configs
    assert all(config["guards"] == [guard] and config["keys"][0]["name"] == "ada" for config in configs)
