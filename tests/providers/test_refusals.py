"""A 400 that names an optional setting."""

import pytest

from tests.support.mock_upstream import Received
from tests.support.pictures import PDF_URL
from tests.support.protocols import send
from tests.support.replies import user
from tests.support.upstream_replies import reply


@pytest.fixture
def ask(http, mock, only):
    """The upstream refuses while `problem` finds one. Returns the reply, and the bodies that went up for it."""
    only(protocol="openai-chat", base_url=mock.url("up"))

    def ask(problem, client="chat", **fields):
        def answer(received: Received):
            words = problem(received.json)
            return ([{"error": {"message": words}}], 400) if words else ([reply("chat")[1]], 200)

        mock.answer_with("up", answer)
        mock.received.clear()
        return send(http, client, "up", {"messages": user("Hi")} | fields), [each.json for each in mock.received["up"]]

    return ask


def unknown(*names):
    return lambda body: next((f"Unknown parameter: '{name}'." for name in names if name in body), None)


def test_unknown_settings_are_left_out_and_remembered_for_any_value(ask):
    for value, calls in [(1, 3), (2, 1)]:
        answer, sent = ask(unknown("top_k", "seed"), top_k=value, seed=value, temperature=0)
        assert (answer.status_code, answer.headers["x-raygate-dropped"], len(sent)) == (200, "seed, top_k", calls)
        assert sent[-1]["temperature"] == 0


@pytest.mark.parametrize(
    ("problem", "bad", "good"),
    [
        (
            lambda body: body.get("temperature", 0) > 1 and "temperature: at most 1",
            {"temperature": 2},
            {"temperature": 1},
        ),
        (
            lambda body: "top_p" in body and "temperature" in body and "`temperature` is not supported with `min_p`",
            {"temperature": 1, "top_p": 1},
            {"temperature": 1},
        ),
        (
            lambda body: body.get("max_tokens", 0) > 9 and "max_tokens is too large",
            {"max_tokens": 10},
            {"max_tokens": 9},
        ),
        (
            lambda body: (
                body.get("reasoning_effort") == "xhigh" and "This model does not support reasoning_effort 'xhigh'"
            ),
            {"reasoning_effort": "xhigh"},
            {"reasoning_effort": "low"},
        ),
    ],
)
def test_one_requests_refusal_costs_another_nothing(ask, problem, bad, good):
    assert [(each.status_code, len(sent)) for each, sent in (ask(problem, **bad), ask(problem, **bad))] == [
        (200, 2),
        (200, 1),
    ]
    assert ask(problem, **good)[1][0].items() >= good.items()


@pytest.mark.parametrize("setting", [{"response_format": {"type": "json_object"}}, {"stop": "a"}, {"novel": 1}])
def test_a_setting_that_has_a_meaning_is_never_left_out(ask, setting):
    answer, sent = ask(unknown(*setting), **setting)
    assert (answer.status_code, len(sent), next(iter(setting)) in answer.text) == (400, 1, True)


def test_nothing_is_remembered_if_the_second_try_fails_too(ask):
    answer, sent = ask(lambda _: "Unknown parameter: 'top_k'.", top_k=1)
    assert (answer.status_code, len(sent), ask(lambda _: None, top_k=1)[1][0]["top_k"]) == (400, 2, 1)


def test_reasoning_that_the_upstream_cannot_verify_is_left_out_of_that_request(ask):
    history = [*user("Hi"), {"role": "assistant", "content": "a", "reasoning_details": [{}]}, *user("Again")]
    for _ in range(2):
        answer, sent = ask(lambda body: "reasoning_details" in str(body) and "Bad signature", messages=history)
        assert (answer.status_code, len(sent)) == (200, 2)


def test_a_pdf_that_the_upstream_cannot_read_becomes_a_note(ask):
    pdf = {
        "type": "document",
        "source": {"type": "base64", "media_type": "application/pdf", "data": PDF_URL.partition(",")[2]},
    }
    answer, sent = ask(
        lambda body: "file_data" in str(body) and "Unknown part type: file", "anthropic", messages=user([pdf])
    )
    assert (answer.headers["x-raygate-dropped"], "Left out" in str(sent[1])) == ("pdf", True)


@pytest.mark.parametrize(
    ("config", "words"),
    [({}, "`max_tokens` must be greater than the budget"), ({"max_output_tokens": 99}, "max_tokens is too large")],
)
def test_a_limit_that_is_too_small_or_is_the_operators_is_never_left_out(ask, only, mock, config, words):
    only(protocol="openai-chat", base_url=mock.url("up"), **config)
    answer, sent = ask(lambda body: "max_tokens" in body and words, max_tokens=50)
    assert (answer.status_code, len(sent)) == (400, 1)


def test_what_a_translation_leaves_behind_is_listed(ask):
    answer, _ = ask(lambda _: None, "responses", input="Hi", tools=[{"type": "web_search"}], service_tier="flex")
    assert answer.headers["x-raygate-dropped"] == "hosted tools, service_tier"
