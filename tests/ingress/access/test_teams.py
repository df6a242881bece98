from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.access.keys import Key, with_team
from gateway.access.teams import Team
from gateway.config.reading import read_live_config
from gateway.errors import ConfigError
from gateway.routing.fair_order import FairOrder
from tests.ingress.access.conftest import OPS, message_of
from tests.support.keys import key, secret
from tests.support.metered_upstream import PROMPT_TOKENS
from tests.support.server import eventually
from tests.support.tiny_model import SMOL

ADA = secret("ada")


@pytest.fixture
def with_search(start):
    """Start an ingress with a team of these settings, which has the key `ada` of the file."""

    def started(ada=None, config=None, **team):
        keys = [key("ops", admin=True), key("ada", team="search", **(ada or {}))]
        return start(keys=keys, teams=[{"name": "search", **team}, {"name": "ads"}], **(config or {}))

    return started


def test_a_key_has_only_the_models_that_its_team_has_too(with_search, mock):
    gateway = with_search(models="cloud", config={"fallbacks": {"cloud": "other"}})
    bob = gateway.create("bob", team="search", models=["cloud", "other"])

    for member in (ADA, bob):
        assert [model["id"] for model in gateway.send(member, "GET", "/v1/models").json()["data"]] == ["cloud"]
        assert gateway.chat(member, model="other").status_code == 404
    assert gateway.chat(ADA, "fail 0", models=["costly"]).status_code == 503
    (received,) = mock.received["cloud"]
    assert "models" not in received.json


def test_keys_share_their_teams_rate_and_a_refusal_by_one_limit_uses_up_no_other(with_search):
    gateway = with_search(requests_per_minute=3, ada={"requests_per_minute": 1})
    bob = gateway.create("bob", team="search", requests_per_minute=3)
    assert gateway.chat(ADA).status_code == 200
    for _ in range(3):
        assert "The key 'ada' has reached" in message_of(gateway.chat(ADA))
    assert [gateway.chat(bob).status_code for _ in range(2)] == [200, 200]
    assert "The team 'search' has reached its limit of 3 requests" in message_of(gateway.chat(bob))

    gateway.configure(teams=[{"name": "search"}])
    assert [gateway.chat(bob).status_code for _ in range(2)] == [200, 429]
    eventually(lambda: not any(gateway.run(gateway.service.open_entries()).values()))


def test_keys_share_their_teams_tokens_and_open_requests(with_search, metered):
    gateway = with_search(tokens_per_minute=1000, concurrent_requests=1)
    bob = gateway.create("bob", team="search")
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(gateway.chat, ADA, "slow 1000")
        eventually(lambda: metered.billed, period=0.005)
        assert "1 concurrent requests" in message_of(gateway.chat(bob))
    assert slow.result().status_code == 200

    eventually(lambda: "team 'search' has reached its limit of 1000 tokens" in gateway.chat(bob).text)
    assert len(metered.billed) == 1


def test_a_burst_of_many_keys_on_two_ingresses_passes_the_teams_budget_by_one_prompt_at_most(with_search, metered):
    budget = {"tokens": 5000, "per": "month"}
    gateways = [with_search(budget=budget), with_search(budget=budget)]
    own = {"tokens": 4000, "per": "month"}
    members = [ADA, *(gateways[0].create(f"k{number}", team="search", budget=own) for number in range(4))]
    eventually(lambda: gateways[1].status_for(members[-1]) == 200)

    def ask(number):
        return gateways[number % 2].chat(members[number % 5], "write 300", max_tokens=300)

    with ThreadPoolExecutor(10) as threads:
        refused = [response for response in threads.map(ask, range(40)) if not response.is_success]

    assert 4500 < sum(metered.billed) <= 5000 + PROMPT_TOKENS
    assert all("The team 'search'" in message_of(response) for response in refused)
    assert gateways[0].chat(gateways[0].create("outsider", team="ads")).status_code == 200


def test_the_smaller_of_a_keys_budget_and_its_teams_limits_the_reply(with_search):
    gateway = with_search(budget={"tokens": 1000, "per": "month"}, ada={"budget": {"tokens": 300, "per": "month"}})
    bob = gateway.create("bob", team="search", budget={"tokens": 5000, "per": "month"})

    assert gateway.chat(ADA, "write 9000").json()["usage"]["completion_tokens"] == 300
    assert "The key 'ada' has spent" in message_of(gateway.chat(ADA))
    assert gateway.chat(bob, "write 9000").json()["usage"]["completion_tokens"] == 1000 - 300 - PROMPT_TOKENS
    assert "The team 'search' has spent" in message_of(gateway.chat(bob))


def test_usage_groups_and_filters_by_team_and_shows_what_is_left(with_search):
    gateway = with_search(budget={"tokens": 1000, "per": "month"})
    bob = gateway.create("bob", team="search", budget={"tokens": 500, "per": "month"})
    cy = gateway.create("cy", team="ads", budget={"tokens": 700, "per": "month"})
    for caller in (ADA, bob, cy, OPS):
        gateway.chat(caller).raise_for_status()
    eventually(lambda: not gateway.service.accounting.running)

    by_team = gateway.usage(by="team")
    assert [(row["team"], row["requests"]) for row in by_team["rows"]] == [(None, 1), ("ads", 1), ("search", 2)]
    for query in ({}, {"since": "1h"}, {"by": "key,user"}):
        filtered = gateway.usage(team="search", **query)
        assert [row["key"] for row in filtered["rows"]] == ["ada", "bob"]
    left = [(use["key"], use["team"], use["left_tokens"]) for use in filtered["budgets"]]
    assert left == [(None, "search", 900), ("bob", "search", 450)]

    own = gateway.usage(bob, "/v1/usage")
    assert [row["key"] for row in own["rows"]] == ["bob"]
    assert [use["left_tokens"] for use in own["budgets"]] == [450, 900]
    assert gateway.usage(bob, "/v1/usage", team="ads")["rows"] == []
    assert "900 tokens" in gateway.send(OPS, "GET", "/admin/usage", format="table").text


def test_a_teammate_cannot_read_what_a_key_has_stored(with_search):
    gateway = with_search()
    conversation = gateway.send(ADA, "POST", "/v1/conversations", {}).json()["id"]

    bob = gateway.create("bob", team="search")
    assert gateway.send(bob, "GET", f"/v1/conversations/{conversation}").status_code == 404


def test_a_stored_key_whose_team_is_gone_stops_until_it_is_back(with_search):
    gateway = with_search()
    cy = gateway.create("cy", team="ads")

    gateway.configure(teams=[{"name": "search"}])
    assert "team 'ads' is no longer in the config" in message_of(gateway.chat(cy))
    assert gateway.send(OPS, "GET", "/admin/usage").status_code == 200
    gateway.configure()
    assert gateway.chat(cy).status_code == 200


def test_an_engine_orders_its_queue_by_team_and_a_lone_key_is_a_team_of_its_own(start, monkeypatch):
    entered = []
    enter = FairOrder.enter
    monkeypatch.setattr(FairOrder, "enter", lambda order, party: entered.append(party) or enter(order, party))
    model = {"name": "scripted", "source": SMOL, "device": "cpu", "engine": {"max_model_len": 2048}}
    gateway = start([model], teams=[{"name": "search"}])

    for caller in (gateway.create("ada", team="search"), gateway.create("bob", team="search"), OPS):
        gateway.chat(caller, model="scripted", max_tokens=1).raise_for_status()

    assert entered == ["team:search", "team:search", "ops"]


def test_a_guard_can_be_for_one_team(with_search, mock):
    mock.answer("guard", {"action": "BLOCKED"})
    gateway = with_search(config={"guards": [{"name": "g", "url": f"{mock.url('guard')}/check", "teams": "search"}]})

    assert [gateway.chat(caller).status_code for caller in (ADA, OPS)] == [400, 200]


def test_a_team_shares_one_cache_except_for_a_key_that_wants_its_own():
    def salt(name, **settings):
        return with_team(Key(**key(name, **settings)), [Team(name="search"), Team(name="ads")]).salted(None)

    assert salt("ada", team="search") == salt("bob", team="search") == salt("cy", team="search", private_cache=False)
    others = [salt("di", team="search", private_cache=True), salt("ed", team="ads"), salt("search")]
    assert len({salt("ada", team="search"), *others, salt("flo", private_cache=False)}) == 5


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"keys": [key("ada", team="serch")], "teams": [{"name": "search"}]}, "key 'ada': team: 'serch' is not a team"),
        ({"teams": [{"name": "a"}, {"name": "a"}]}, "two teams"),
        ({"teams": [{"name": "a", "models": ["clod"]}]}, "team 'a': models: 'clod' is not a model"),
        ({"teams": [{"name": "a", "budget": {"cost": 1, "per": "day"}}]}, "needs a price for 'cloud'"),
        ({"guards": [{"name": "g", "app": "g", "teams": "a"}]}, "is not a team"),
        ({"jwt": None}, "it is empty"),
        ({"jwt": {"issuer": "https://a.example"}}, "audience: it is required"),
        ({"jwt": {"issuer": "https://a.example", "audience": ""}}, "audience: it is required"),
        ({"jwt": {"issuer": "http://a.example", "audience": "a"}}, "https://"),
        ({"jwt": {"issuer": "https://a.example", "audience": "a"}}, "needs `teams`"),
    ],
)
def test_a_wrong_setting_is_named(config, problem):
    with pytest.raises(ConfigError, match=problem):
        read_live_config({"upstreams": {"cloud": {"provider": "openai"}}} | config, [])
