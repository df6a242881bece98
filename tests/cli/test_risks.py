"""Which changes are asked about, what a rollback goes back to, and which applications are the gateway's."""

import random

import pytest

from deployments.cli.changes import deploy, history, ownership, running
from deployments.cli.changes.history import History
from deployments.cli.changes.preflight import check_cluster
from deployments.cli.changes.risks import risks_of
from deployments.cli.changes.running import Running
from deployments.cli.changes.warnings import print_exposure
from deployments.cli.config.file import ConfigFile
from deployments.cli.config.serve_file import read_serve_file
from deployments.cli.config.short import rendered
from deployments.cluster.applications import options_of, user_config_of
from gateway.errors import ConfigError
from tests.cli.test_plan import A, B, C, planned, running_of
from tests.support.keys import key

CLOUD = {"cloud": {"provider": "openai"}}
OPEN = {"models": [A, B], "upstreams": CLOUD}
OLD = OPEN | {"keys": [key("ann"), key("bob")]}
THEIRS = {"name": "theirs", "import_path": "their:app", "route_prefix": "/theirs"}


@pytest.fixture(autouse=True)
def shared(monkeypatch):
    values = {}
    for module in (history, ownership):
        monkeypatch.setattr(module, "read_shared", values.get)
        monkeypatch.setattr(module, "write_shared", values.__setitem__)


def apps_of(config):
    return ConfigFile(config).read().apps


@pytest.mark.parametrize(
    ("new", "risks"),
    [
        (OLD | {"models": [A]}, ["removes model 'b'"]),
        (OLD | {"upstreams": None}, ["removes upstream 'cloud'"]),
        (OPEN, ["opens the gateway to callers with no key"]),
        (OLD | {"keys": []}, ["revokes every key"]),
        (OLD | {"keys": [key("new")]}, ["revokes every key"]),
        (OLD | {"store": None}, ["changes the store"]),
        (OLD | {"store": {"url": "sqlite:///other.db"}}, ["changes the store"]),
        (OLD | {"store": {"ttl_s": 60}}, ["changes the store"]),
        (OLD | {"store": {}}, []),
        (OLD | {"models": []}, ["removes 2 models ('a', 'b')"]),
        (OLD | {"usage": {"ttl_s": 60}}, ["deletes older usage records, by lowering `usage.ttl_s`"]),
        (OLD | {"request_log": {"ttl_s": 60}}, ["deletes older request logs, by lowering `request_log.ttl_s`"]),
        (OLD | {"usage": {"ttl_s": 10**8}, "request_log": {"ttl_s": 10**8}}, []),
        (OLD | {"keys": [key("ann")]}, []),
        (OLD | {"models": [A | {"source": "org/x"}, B, C], "aliases": {"x": "c"}}, []),
    ],
)
def test_only_a_change_that_loses_something_is_asked_about(new, risks):
    assert risks_of(apps_of(new)["raygate"], running_of(OLD)) == risks


def test_a_first_deploy_and_a_first_key_need_no_question():
    assert risks_of(apps_of(OLD)["raygate"], Running({"applications": {}}, {})) == []
    assert risks_of(apps_of(OLD)["raygate"], running_of(OPEN)) == []


def test_going_back_to_the_default_from_a_longer_retention_is_asked_about():
    (risk,) = risks_of(apps_of(OLD)["raygate"], running_of(OLD | {"usage": {"ttl_s": 10**8}}))
    assert "`usage.ttl_s`" in risk


def test_a_rollback_that_leaves_no_key_says_how_to_get_the_old_ones_back(capsys):
    slip = apps_of(OLD | {"keys": [key("new")]})
    record = History("raygate")
    record.record(apps_of(OLD), [slip])
    before = record.config_before(slip["raygate"])
    print_exposure(read_serve_file({"applications": list(before.values())}), is_rollback=True)
    warning = capsys.readouterr().out
    assert "apply the file that had them" in warning
    assert "raygate key" not in warning


def test_no_run_of_changes_and_rollbacks_revives_a_key():
    chance = random.Random(0)
    record = History("raygate")
    now = apps_of(OLD)
    alive = {"ann", "bob"}
    revoked = set()
    for step in range(200):
        if step and chance.random() < 0.5:
            new = record.config_before(now["raygate"])
        elif chance.random() < 0.3:
            new = apps_of(OPEN)
        else:
            names = [name for name in sorted(alive) if chance.random() < 0.7]
            new = apps_of(OPEN | {"keys": [key(name) for name in [*names, f"new-{step}"]]})
        settings = user_config_of(new["raygate"])
        if "keys" in settings:
            names = {entry["name"] for entry in settings["keys"]}
            assert not names & revoked
            revoked |= {entry["name"] for entry in user_config_of(now["raygate"]).get("keys", ())} - names
            alive = names
        record.record(now, [new])
        now = new
    assert len(revoked) > 20


def test_a_config_that_was_deployed_by_other_means_has_no_rollback():
    record = History("raygate")
    record.record(apps_of(OLD), [apps_of(OLD | {"models": [A]})])
    with pytest.raises(ConfigError, match="did not come from `raygate apply`"):
        record.config_before(apps_of(OPEN)["raygate"])


TWO_GPUS = {"engine": {"tensor_parallel_size": 2}}


@pytest.mark.parametrize("change", [TWO_GPUS, {"replicas": 2}, {"source": "org/x"}])
def test_a_model_that_goes_gives_its_gpus_to_a_change_that_needs_them(change):
    plan = planned({"models": [A, B]}, {"models": [A | change]}, gpus=2)
    assert "raygate-b" not in plan.stages[0]


def test_a_model_that_goes_serves_on_where_nothing_needs_its_gpus():
    plan = planned({"models": [A, B]}, {"models": [A | TWO_GPUS]}, gpus=4)
    assert "raygate-b" in plan.stages[0]


@pytest.mark.parametrize("growth", [TWO_GPUS, {"replicas": 2}])
def test_a_successor_does_not_count_on_a_gpu_that_another_model_grows_into(growth):
    plan = planned({"models": [A, B]}, {"models": [A | {"source": "org/x"}, B | growth]}, gpus=3)
    assert options_of(plan.stages[0]["raygate-a"], "a")["max_surge_percent"] == 0


class Cluster:
    """Serve's rule for a config: it replaces every application that came from one."""

    def __init__(self, monkeypatch, *apps):
        self.apps = {app["name"]: app for app in apps}
        monkeypatch.setattr(running, "serve_details", self._details)
        monkeypatch.setattr(deploy, "submit_config", self._take)

    def _details(self, timeout_s):
        states = {}
        for name, app in self.apps.items():
            route = app.get("route_prefix", "/")
            states[name] = {"deployed_app_config": app, "status": "RUNNING", "route_prefix": route, "deployments": {}}
        return {"applications": states, "http_options": {}}

    def _take(self, schema):
        assert schema.logging_config is None
        self.apps = {app.name: app.model_dump(exclude_unset=True) for app in schema.applications}

    def apply(self, config, *extra_apps, **top):
        serve_file = rendered(config) | top
        serve_file["applications"] += extra_apps
        file = ConfigFile(serve_file).read()
        check_cluster(file, Running.find(file))
        deploy.submit(file.schema, file.apps, Running.find(file))


def test_an_application_goes_only_if_the_gateways_own_file_made_it(monkeypatch):
    lookalike = THEIRS | {"name": "raygate-reports", "route_prefix": None, "args": {"models": 3}}
    cluster = Cluster(monkeypatch, THEIRS, lookalike, *apps_of(OLD).values())
    cluster.apply({"models": [A]}, THEIRS, THEIRS | {"name": "ours", "route_prefix": None})
    assert cluster.apps.keys() == {"theirs", "raygate-reports", "raygate", "raygate-a", "ours"}
    cluster.apply({}, logging_config={"log_level": "DEBUG"})
    assert cluster.apps.keys() == {"theirs", "raygate-reports", "raygate"}
    assert cluster.apps["theirs"] == THEIRS
    assert cluster.apps["raygate"]["logging_config"] == {"log_level": "DEBUG"}


def test_a_gateway_at_another_route_is_someone_elses(monkeypatch):
    other = apps_of({"keys": [key("ann")]})["raygate"] | {"name": "team", "route_prefix": "/team"}
    cluster = Cluster(monkeypatch, other)
    cluster.apply({"models": [A]})
    assert cluster.apps["team"] == other


@pytest.mark.parametrize(
    ("theirs", "top", "message"),
    [
        (THEIRS | {"name": "raygate-a"}, {}, "needs that name"),
        (THEIRS | {"route_prefix": "/"}, {}, "has the route /"),
        (THEIRS, {"target_capacity": 50}, "would also scale"),
    ],
)
def test_a_file_that_would_touch_someone_elses_application_is_refused(monkeypatch, theirs, top, message):
    with pytest.raises(ConfigError, match=message):
        Cluster(monkeypatch, theirs).apply({"models": [A]}, **top)


def test_leaving_single_sign_on_or_the_store_that_has_the_keys_may_open_the_gateway():
    signs_on = OPEN | {"jwt": {"issuer": "https://a.example", "audience": "a"}, "teams": [{"name": "a"}]}

    assert risks_of(apps_of(OPEN)["raygate"], running_of(signs_on)) == ["opens the gateway to callers with no key"]
    assert risks_of(apps_of(signs_on)["raygate"], running_of(signs_on | OLD)) == ["revokes every key"]
    assert "opens the gateway if" in risks_of(apps_of(OPEN | {"store": None})["raygate"], running_of(OPEN))[1]
