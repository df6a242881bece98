"""Budgets, expiry and rotation."""

import re
import time
from datetime import UTC, datetime, timedelta

import anthropic
import openai
import pytest
from google import genai
from google.genai import errors as gemini_errors

from deployments.cli.changes.revocation import without_revoked_keys
from deployments.cli.config.file import ConfigFile
from deployments.cli.config.serve_file import check_shared_store
from deployments.cluster.applications import user_config_of
from gateway.errors import ConfigError
from tests.support.keys import key, secret
from tests.support.protocols import ask, seen_by_client
from tests.support.replies import user
from tests.support.scripted import script
from tests.support.server import eventually
from tests.support.upstream_replies import stream
from tests.usage.conftest import KEYS, PRICES, rows_of

OLD, NEW = key("old")["sha256"], key("new")["sha256"]


def keys_with(**settings):
    return [*KEYS, key("team", **settings)]


def statuses(http, count):
    return [ask(http, "chat", "cloud", stream=True).status_code for _ in range(count)]


@pytest.fixture(autouse=True)
def replies_of_120_tokens(mock):
    mock.answer("cloud", stream("chat"))


@pytest.mark.parametrize("budget", [{"tokens": 300, "per": "day"}, {"cost": 0.007, "tokens": 9999, "per": "month"}])
def test_a_budget_is_spent_by_its_own_key_and_can_be_raised(server, as_, budget):
    server.configure(keys=keys_with(budget=budget, models=list(PRICES)))
    team = as_("team")
    assert (statuses(as_("ada"), 4), statuses(team, 5)) == ([200] * 4, [200] * 3 + [429] * 2)
    assert team.post("/v1/responses/input_tokens", json={"model": "scripted", "input": "a"}).status_code == 200
    (use,) = team.get("/v1/usage").json()["budgets"]
    assert (use["used_tokens"], use["used_cost"], as_("ada").get("/v1/usage").json()["budgets"]) == (360, 0.007272, [])
    server.configure(keys=keys_with(budget={"tokens": 361, "per": "week"}))
    assert statuses(team, 2) == [200, 429]


def test_no_sdk_retries_and_each_is_told_when_it_renews(server, as_):
    server.configure(keys=keys_with(budget={"tokens": 0, "per": "day"}))
    tomorrow, options = datetime.now(UTC).date() + timedelta(1), {"api_key": secret("team"), "max_retries": 3}
    renewal = f"renews at {tomorrow} 00:00 UTC"
    with pytest.raises(openai.RateLimitError, match=renewal) as raised:
        openai.OpenAI(base_url=f"{server.url}/v1", **options).responses.create(model="cloud", input="Hi")
    with pytest.raises(anthropic.RateLimitError, match=renewal):
        anthropic.Anthropic(base_url=server.url, **options).messages.create(
            model="cloud", messages=user("a"), max_tokens=9
        )
    google = genai.Client(api_key=secret("team"), http_options={"base_url": server.url})
    with pytest.raises(gemini_errors.ClientError, match=f"RESOURCE_EXHAUSTED.*{renewal}"):
        google.models.generate_content(model="cloud", contents="Hi")
    headers = raised.value.response.headers
    assert (raised.value.code, headers["x-should-retry"]) == ("insufficient_quota", "false")
    assert abs(int(headers["retry-after"]) - (86400 - time.time() % 86400)) < 30
    assert [(row["requests"], row["failures"]) for row in rows_of(as_("ops"))] == [(3, 3)]


def test_a_budget_holds_across_ingresses_and_restarts_and_then_renews(server, new_ingress, as_, monkeypatch):
    def spend(at):
        (status,) = statuses(as_("team", at), 1)
        eventually(lambda: not len(at.service.accounting.recorder), period=0.005)
        return status

    settings = {"keys": keys_with(budget={"tokens": 300, "per": "week"}), "store": server.user_config["store"]}
    server.configure(**settings)
    with new_ingress(**settings) as other:
        assert [spend(at) for at in (server, other) * 3] == [200] * 3 + [429] * 3
    with new_ingress(**settings) as restarted:
        assert spend(restarted) == 429
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 7 * 86400)
    assert spend(server) == 200


def test_a_budget_is_still_kept_while_the_store_is_down(server, as_, postgres):
    server.configure(keys=keys_with(budget={"tokens": 300, "per": "day"}), store={"url": postgres.new_database()})
    assert statuses(as_("team"), 1) == [200]
    postgres.stop()
    try:
        assert statuses(as_("team"), 3) == [200, 200, 429]
    finally:
        postgres.start()
    eventually(lambda: not len(server.service.accounting.recorder))
    assert as_("team").get("/v1/usage").json()["budgets"][0]["used_tokens"] == 360


@pytest.mark.parametrize(
    ("change", "status"), [({"budget": {"tokens": 1, "per": "day"}}, 429), ({"expires": "2020-01-01"}, 401)]
)
def test_no_stream_is_cut(server, as_, change, status):
    server.configure(keys=keys_with(budget={"tokens": 100_000, "per": "day"}))
    request = {"model": "scripted", "messages": user(script(" a", repeat=40, pace_s=0.02)), "stream": True}
    with as_("team").stream("POST", "/v1/chat/completions", json=request) as running:
        assert statuses(as_("team"), 1) == [200]
        server.configure(keys=keys_with(**change))
        assert statuses(as_("team"), 1) == [status]
        assert seen_by_client("chat", running.read()).text == " a" * 40


def test_a_key_works_through_its_last_day_and_then_says_that_it_expired(server, as_):
    today, team = datetime.now(UTC).date(), as_("team")
    server.configure(keys=keys_with(expires=today))
    assert (team.get("/v1/models").status_code, "'team' expires at" in team.get("/health").text) == (200, True)
    server.configure(keys=keys_with(expires=today - timedelta(1), admin=True))
    for answer in (team.get("/admin/usage"), ask(team, "anthropic", "cloud")):
        assert (answer.status_code, f"expired at {today} 00:00 UTC" in answer.text) == (401, True)
    assert team.get("/health").json()["ready_replicas"] == {}


def test_each_hash_of_a_key_is_that_key_until_it_is_removed(server, as_):
    server.configure(keys=keys_with(sha256=[OLD, NEW.upper()]))
    assert statuses(as_("old"), 1) + statuses(as_("new"), 1) == [200, 200]
    assert [(row["key"], row["requests"]) for row in rows_of(as_("ops"))] == [("team", 2)]
    refused_edit = server.user_config | {"keys": keys_with(sha256=[NEW]), "no_such_setting": 1}
    server.run(server.service.configure(refused_edit))
    assert statuses(as_("old"), 1) + statuses(as_("new"), 1) == [401, 200]
    running = {"deployments": [{"name": "ingress", "user_config": {"keys": keys_with(sha256=[OLD, NEW])}}]}
    app, names = without_revoked_keys(running, refused_edit)
    assert (user_config_of(app)["keys"], names) == (refused_edit["keys"], ["a hash of team"])


BUDGET = "budget: {tokens: 5, per: month}"


def read(tmp_path, of_key, rest=""):
    (path := tmp_path / "my.yaml").write_text(
        f"models: [{{name: chat, source: a/b}}]\naliases: {{mini: chat}}\n{rest}\n"
        f"keys: [{{name: team, sha256: [{OLD}], {of_key}}}]"
    )
    return ConfigFile.load(path).read()


@pytest.mark.parametrize("expires", ["2027-06-30", "'2027-06-30'", "2027-07-01T02:00:00+02:00", "2027-07-01 00:00:00"])
def test_every_form_of_a_date_reaches_serve_as_text(tmp_path, expires, monkeypatch):
    (team,) = (file := read(tmp_path, f"expires: {expires}")).live.keys
    assert isinstance(user_config_of(file.apps["raygate"])["keys"][0]["expires"], str)
    monkeypatch.setattr(time, "time", lambda: 2e9)
    assert "2027-07-01 00:00 UTC" in team.expiry_error().message


@pytest.mark.parametrize(
    ("of_key", "rest", "message"),
    [
        (BUDGET, "store: null", "key 'team': budget: it needs the store"),
        (BUDGET, "ingress: {num_replicas: 2, max_replicas_per_node: 1}", "every ingress replica shares"),
        ("budget: {per: day}", "", "needs `tokens` or `cost`"),
        ("budget: {tokens: 1, per: year}", "", "budget.per: it should be 'day', 'week' or 'month'"),
        ("expires: 2027-02-30", "", "expires: it should be a date"),
        ("admin: true", "prices: {mini: {input: 1}}", "'mini' is an alias: name its model, 'chat'"),
        ("admin: true", "prices: {chat: {inputs: 1}}", "did you mean input?"),
        ("admin: true", "usage: {user_header: Authorization}", "holds a secret"),
    ],
)
def test_a_mistake_is_named(tmp_path, of_key, rest, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        read(tmp_path, of_key, rest)


def test_sqlite_is_shared_only_on_one_node(tmp_path):
    def check(rest, nodes=2):
        check_shared_store(read(tmp_path, "admin: true", rest), nodes)

    check("")
    check("ingress: {num_replicas: 2}", nodes=1)
    check("ingress: {num_replicas: 2}\nstore: {url: 'postgres://db/a'}")
    check("ingress: {num_replicas: 2}\nstore: null")
    check("ingress: {num_replicas: 2, ray_actor_options: {resources: {'node:10.0.0.2': 0.01}}}")
    for several in ("num_replicas: 2", "num_replicas: auto", "autoscaling_config: {max_replicas: 2}"):
        with pytest.raises(ConfigError, match="PostgreSQL"):
            check(f"ingress: {{{several}}}")
