"""Stored work waits for its model, and each of its results is billed once."""

import gzip
import json
import random
import time

import pytest

from deployments.store import workers
from gateway.batches import retries
from gateway.batches.retries import ModelRetries
from gateway.errors import GatewayError
from tests.ingress.batches.test_batches import chat, ended, lines_of, results, said, submit
from tests.support import upstream_replies as replies
from tests.support.keys import key
from tests.support.mock_upstream import RESET
from tests.support.scripted import script
from tests.support.server import eventually
from tests.support.stored_work import KEYS, sdk_for


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_LONGEST_PAUSE_S", 0.05)
    monkeypatch.setattr(workers, "_LEFT_FOR_OTHERS_S", 0.1)
    monkeypatch.setattr(workers, "_POLL_S", 0.1)


def usage_of(server):
    (row,) = server.run(server.service.admin.usage({"by": ""}))["rows"]
    return row


@pytest.mark.parametrize("status", [401, 402, 403, 429, 500, 502, 503, 529])
def test_a_batch_waits_for_its_upstream_while_other_models_go_on(sdk, mock, status):
    mock.answer("cloud", {"error": {"message": "Not now."}}, status=status)
    id = submit(sdk, lines_of([chat("a", model="cloud")] * 40 + [chat("local")] * 5))
    eventually(lambda: sdk.batches.retrieve(id).request_counts.completed == 5 and len(mock.received["cloud"]) > 80)
    assert sdk.batches.retrieve(id).request_counts.failed == 0
    mock.answer("cloud", replies.stream("chat"))
    assert ended(sdk, id).request_counts.to_dict() == {"total": 45, "completed": 45, "failed": 0}


@pytest.mark.parametrize(
    ("steps", "status", "sent"),
    [
        ([{"error": {"message": "No."}}], 403, 3),
        ([{"error": {"message": "No."}}], 500, 3),
        ([0.3, RESET], 200, 3),
        ([{"error": {"message": "Request too large for gpt-4o on tokens per min."}}], 429, 1),
    ],
)
@pytest.mark.parametrize("good_lines", [0, 8])
def test_lines_that_fail_by_themselves_do_not_hold_a_batch(sdk, mock, steps, status, sent, good_lines):
    def answer(received):
        if b"poison" in received.body:
            return steps, status
        return [replies.stream("chat")], 200

    mock.answer_with("cloud", answer)
    bodies = [chat("a", model="cloud")] * good_lines + [chat("poison", model="cloud")] * 2
    counts = ended(sdk, submit(sdk, lines_of(bodies))).request_counts
    assert counts.completed == good_lines
    assert counts.failed == 2
    assert len([call for call in mock.received["cloud"] if b"poison" in call.body]) == 2 * sent


def test_a_lone_line_waits_out_errors_that_every_request_gets_and_is_not_sent_meanwhile(sdk, mock):
    mock.answer("cloud", {"error": {"message": "Oops."}}, status=500)
    id = submit(sdk, lines_of([chat("costly", model="cloud")]))
    eventually(lambda: len(mock.received["cloud"]) > 3 * retries.TRIES)
    mock.answer("cloud", replies.stream("chat"))
    assert ended(sdk, id).request_counts.completed == 1
    assert len([call for call in mock.received["cloud"] if b"costly" in call.body]) == 2


@pytest.mark.parametrize(("steps", "status"), [([0.3, RESET], 200), ([0.1, {"error": {"message": "No."}}], 500)])
def test_rate_limits_on_other_lines_earn_a_bad_line_no_more_tries(sdk, mock, steps, status):
    def poisoned():
        return [call for call in mock.received["cloud"] if b"poison" in call.body]

    def answer(received):
        if b"poison" in received.body:
            return steps, status
        if b"limited" in received.body and is_limiting:
            return [{"error": {"message": "Slow down."}}], 429
        return [replies.stream("chat")], 200

    is_limiting = True
    mock.answer_with("cloud", answer)
    id = submit(sdk, lines_of([chat("poison", model="cloud"), chat("limited", model="cloud")]))
    eventually(lambda: sdk.batches.retrieve(id).request_counts.failed)
    is_limiting = False
    assert ended(sdk, id).request_counts.completed == 1
    assert len(poisoned()) == retries.TRIES


def test_a_batch_of_images_waits_out_an_outage(sdk, mock):
    mock.answer("cloud", {"error": {"message": "Oops."}}, status=500)
    url = "/v1/images/generations"
    id = submit(sdk, lines_of([{"model": "cloud", "prompt": "A cat"}] * 2, url), url)
    eventually(lambda: len(mock.received["cloud"]) > 4 * retries.TRIES)
    mock.answer("cloud", {"created": 1, "data": [{"url": "https://example.com/a.png"}]})
    assert ended(sdk, id).request_counts.completed == 2


def test_a_bad_line_ends_at_an_upstream_that_serves_only_completions(sdk, mock):
    def answer(received):
        if received.path != "/completions":
            return [{"error": {"message": "No such model.", "code": "model_not_found"}}], 404
        if b"poison" in received.body:
            return [{"error": {"message": "Oops."}}], 500
        return [{"id": "1", "model": "m", "choices": [{"index": 0, "text": "a", "finish_reason": "stop"}]}], 200

    mock.answer_with("cloud", answer)
    url = "/v1/completions"
    id = submit(sdk, lines_of([{"model": "cloud", "prompt": "poison"}], url), url)
    assert ended(sdk, id).request_counts.failed == 1


def test_each_try_that_an_upstream_has_billed_is_billed(new_ingress, tmp_path, mock):
    usage = {"prompt_tokens": 40, "completion_tokens": 1000}
    choice = {"index": 0, "message": {"role": "assistant", "content": "a"}, "finish_reason": "error"}
    mock.answer("cloud", replies.chunk() | {"object": "chat.completion", "choices": [choice], "usage": usage})
    with new_ingress(tmp_path) as server:
        sdk = sdk_for(server)
        assert ended(sdk, submit(sdk, lines_of([chat("a", model="cloud")]))).request_counts.failed == 1
        row = usage_of(server)
    assert len(mock.received["cloud"]) == retries.TRIES
    assert row["output_tokens"] == 1000 * retries.TRIES


@pytest.mark.parametrize("seed", range(20))
def test_requests_that_fail_together_make_one_pause_and_an_answer_resets_it(monkeypatch, seed):
    monkeypatch.setattr(retries, "_LONGEST_PAUSE_S", 15)
    chance = random.Random(seed)
    model = ModelRetries()
    outage = GatewayError("", 503)
    now = 0
    pauses = 0
    for _ in range(50):
        began_at = max(now, model.paused_until) + 1
        now = began_at + 1
        if chance.random() < 0.3:
            model.note_answer(began_at)
            pauses = 0
            assert model.has_answered_since(began_at - 0.5)
            assert not model.was_down_since(began_at)
            continue
        for later_s in range(chance.randint(1, 5)):
            model.note_outage(outage, began_at, now + later_s / 10)
        assert model.paused_until == now + min(2**pauses, 15)
        assert model.was_down_since(began_at)
        assert not model.has_answered_since(began_at)
        pauses += 1


@pytest.mark.parametrize("slip", [None, [key("bob")]])
def test_a_slip_that_removes_a_key_fails_none_of_its_lines(server, sdk, mock, slip):
    mock.answer("cloud", {"error": {"message": "Not now."}}, status=503)
    id = submit(sdk, lines_of([chat("a", model="cloud")] * 20))
    without_keys = {name: value for name, value in server.user_config.items() if name != "keys"}
    server.run(server.service.configure(without_keys | {"keys": slip} if slip else without_keys))
    eventually(lambda: id in server.service.workers._left_until, period=0.01)
    mock.answer("cloud", replies.stream("chat"))
    server.configure()
    assert ended(sdk, id).request_counts.completed == 20


@pytest.mark.parametrize("lacks", [{"upstreams": {}}, {"keys": [key("bob")]}])
def test_work_waits_for_a_gateway_that_has_its_model_and_its_key(new_ingress, tmp_path, mock, lacks):
    mock.answer("cloud", {"error": {"message": "Not now."}}, status=503)
    with new_ingress(tmp_path) as first:
        sdk = sdk_for(first)
        batch_id = submit(sdk, lines_of([chat("a", model="cloud")] * 20 + [chat("a", model="typo")]))
        response_id = sdk.responses.create(model="cloud", input="a", background=True).id
        eventually(lambda: sdk.batches.retrieve(batch_id).request_counts.failed)
    mock.answer("cloud", replies.stream("chat"))
    other = new_ingress(tmp_path)
    other.user_config |= lacks
    with other:
        eventually(lambda: len(other.service.workers._left_until) == 2)
        with new_ingress(tmp_path) as last:
            sdk = sdk_for(last)
            assert ended(sdk, batch_id).request_counts.to_dict() == {"total": 21, "completed": 20, "failed": 1}
            eventually(lambda: sdk.responses.retrieve(response_id).status == "completed")
            assert eventually(lambda: (row := usage_of(last))["requests"] == 22 and row)["output_tokens"] == 21 * 20


def test_a_batch_that_waits_for_a_removed_model_can_be_cancelled(server, sdk, mock):
    mock.answer("cloud", {"error": {"message": "Not now."}}, status=503)
    id = submit(sdk, lines_of([chat("a", model="cloud")] * 3))
    server.configure(upstreams={})
    eventually(lambda: id in server.service.workers._left_until, period=0.01)
    sdk.batches.cancel(id)
    batch = ended(sdk, id)
    assert [result["error"]["code"] for result in results(sdk, batch.error_file_id)] == ["batch_cancelled"] * 3


def test_restarts_bill_each_line_once(new_ingress, tmp_path):
    bodies = [chat(" a", repeat=10, pace_s=0.04) for _ in range(300)]
    with new_ingress(tmp_path) as first:
        sdk = sdk_for(first)
        id = submit(sdk, lines_of(bodies))
        eventually(lambda: sdk.batches.retrieve(id).request_counts.completed)
        time.sleep(0.1)  # so that some results wait to be written
        assert sdk.batches.retrieve(id).status == "in_progress"
    with new_ingress(tmp_path) as last:
        batch = ended(sdk_for(last), id)
        row = usage_of(last)
    assert row["requests"] == 300
    assert row["input_tokens"] + row["output_tokens"] == batch.usage.total_tokens


def test_a_background_response_keeps_to_its_budget_through_a_restart(new_ingress, tmp_path):
    def ingress():
        made = new_ingress(tmp_path)
        made.user_config["keys"] = [*KEYS, key("team", budget={"tokens": 300, "per": "day"})]
        return made

    with ingress() as first:
        sdk = sdk_for(first, "team")
        with sdk.responses.create(
            model="scripted", input=script(" a", repeat=900, pace_s=0.005), background=True, stream=True
        ) as events:
            id = next(events).response.id
            assert any(event.sequence_number > 20 for event in events)
    with ingress() as last:
        sdk = sdk_for(last, "team")
        response = eventually(lambda: (now := sdk.responses.retrieve(id)).status == "incomplete" and now)
        row = eventually(lambda: (row := usage_of(last))["requests"] and row)
    assert row["requests"] == 1
    assert row["input_tokens"] == response.usage.input_tokens
    assert row["output_tokens"] == response.usage.output_tokens
    assert 200 < row["output_tokens"] <= 300


def _file(form):
    requests = [json.loads(line) for line in lines_of([chat("café") | {"user": "Zoë"}] * 2)]
    lines = [json.dumps(request, ensure_ascii=False) for request in requests]
    return {
        "array": json.dumps(requests, indent=2).encode(),
        "indented": "\n".join(json.dumps(request, indent=2) for request in requests).encode(),
        "utf-16": "\r\n".join(lines).encode("utf-16"),
        "utf-16-be": "\n".join(lines).encode("utf-16-be"),
        "windows-1252": lines[0].encode("cp1252"),
        "cr": "\r".join(lines).encode(),
        "gzip": gzip.compress("\n".join(lines).encode()),
        "joined": b"\n".join(line.encode("utf-8-sig") for line in lines),
    }[form]


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("array", "one whole request on each line"),
        ("indented", "one whole request on each line"),
        ("utf-16", "Save it as UTF-8"),
        ("utf-16-be", "Save it as UTF-8"),
        ("windows-1252", "Line 1: It is not in UTF-8"),
        ("cr", "LF or CRLF"),
        ("gzip", "compressed"),
    ],
)
def test_a_file_in_another_form_gets_one_error_with_the_cause(sdk, form, cause):
    (error,) = ended(sdk, submit(sdk, _file(form))).errors.data
    assert cause in error.message


def test_files_that_were_joined_keep_their_text(sdk):
    assert said(sdk, ended(sdk, submit(sdk, _file("joined")))) == [("r0", "café"), ("r1", "café")]
