"""Where a replay may send a capture, and what it reports. Its scores are tested on real weights."""

import pytest

from gateway.errors import GatewayError
from gateway.replay.report import report_of, report_text, shortfall_of
from tests.ingress.explain.conftest import AGENT, KEYS, admin, captured, chat
from tests.ingress.explain.test_captures import CALL, TOOLS
from tests.ingress.guards.conftest import ADDRESS
from tests.support.keys import key
from tests.support.protocols import asking
from tests.support.scripted import script

OFFERED = asking("chat", "", TOOLS)["tools"]


@pytest.fixture
def replay(server):
    def run(model, **query):
        replayer = server.service.replayer
        positions = server.run(replayer.positions(model, query, 200))
        report = report_of(model, [server.run(replayer.compare(model, position)) for position in positions])
        assert report_text(report).startswith(f"Replayed {report['requests']} requests")
        return report

    return run


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1}, {"logprobs": True}])
def test_a_model_agrees_with_itself_in_text_and_calls(http, replay, sampling):
    chat(http, "ada", AGENT, script(CALL), tools=OFFERED, **sampling)
    report = replay(AGENT)

    assert (report["text_agreement"], report["tool_call_agreement"], report["same_tools"]) == (1, 1, 1)
    assert report["scored_tokens"] == len(captured(http)[0]["token_ids"])
    assert shortfall_of(report, 0.99) is None


def test_a_replay_is_billed_to_no_key_or_team_and_is_not_captured(server, http, replay):
    limited = key("cy", team="search", requests_per_minute=1)
    server.configure(keys=[*KEYS, limited], teams=[{"name": "search"}], capture=True)
    chat(http, "cy", AGENT, script("Yes"), temperature=0)
    assert replay(AGENT)["agreement"] == 1

    rows = admin(http, "usage", by="key,team")["rows"]
    assert [(row["key"], row["team"], row["requests"]) for row in rows] == [("(replay)", None, 2), ("cy", "search", 1)]
    assert len(captured(http)) == 1


def test_an_upstream_gets_only_the_captures_of_keys_that_may_use_it(server, http, mock, replay):
    local = key("cy", capture=True, models=[AGENT])
    server.configure(keys=[*KEYS, local, key("di", capture=True)])
    for name in ("ada", "cy", "di"):
        chat(http, name, AGENT, f"I am {name}.", tools=OFFERED)
    server.configure(keys=[*KEYS, local], prices={"chat": {"input": 1, "output": 1}})
    report = replay("chat")

    assert [received.json["messages"][0]["content"] for received in mock.received["chat"]] == ["I am ada."]
    assert sum(report["left_out"].values()) == 2
    assert (report["agreement"], report["same_tools"], report["after"]["calls"]) == (None, 0, 2)
    assert report["after"]["cost"] > 0
    assert report["worst"][0]["trouble"] == "it calls read, read in place of none"
    assert "not known" in shortfall_of(report, 0.5)


def test_a_replay_has_no_fallback(server, http, mock, replay):
    server.configure(fallbacks={"anthropic": "chat"})
    mock.answer("anthropic", {"error": {"message": "No."}}, status=500)
    chat(http, "ada", AGENT, "Hi")
    assert replay("anthropic")["new_errors"] == 1
    assert not mock.received["chat"]


def test_the_new_models_guards_see_the_request_as_the_captured_keys(server, http, mock, replay):
    chat(http, "ada", AGENT, f"Write to {ADDRESS}.")
    chat(http, "ada", AGENT, "forbidden")
    server.configure(guards=[{"name": "pii", "url": f"{mock.url('guard')}/check", "models": "chat", "keys": "ada"}])
    report = replay("chat")

    assert [received.json["messages"][0]["content"] for received in mock.received["chat"]] == ["Write to [EMAIL]."]
    assert report["worst"][0]["trouble"] == "it fails with guard_blocked"


def test_a_model_that_refuses_what_was_answered_does_not_pass(http, replay):
    for text in ("Hi", "word " * 400):
        chat(http, "ada", AGENT, text, temperature=0)
    report = replay("scripted-short")
    assert report["agreement"] == 1
    assert shortfall_of(report, 0.9) == "1 of 2 requests fail that did not before."


def test_another_tokenizer_is_compared_and_not_scored(http, replay):
    chat(http, "ada", "scripted", script("Yes"), temperature=0)
    report = replay(AGENT)
    assert report["not_scored"] == {"the two models have different tokenizers": 1}
    assert report["after"]["errors"] == 0


def test_a_sampled_reply_is_not_scored_against_other_weights_under_the_old_name(server, http, replay, monkeypatch):
    chat(http, "ada", AGENT, script("Yes"))
    monkeypatch.setattr(server.service.catalog.local.loaded[AGENT], "fingerprint", "fp_new")
    (reason,) = replay(AGENT)["not_scored"]
    assert "has no logprobs" in reason


@pytest.mark.parametrize("model", ["none", "split"])
def test_a_wrong_model_is_refused_first(server, replay, model):
    server.configure(aliases={"split": {AGENT: 1, "chat": 1}})
    with pytest.raises(GatewayError, match="model"):
        replay(model)
