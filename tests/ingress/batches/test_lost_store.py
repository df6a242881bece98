"""Two ingresses share PostgreSQL over a network that goes silent. Work is done once, and is billed once."""

import time
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import anthropic
import openai
import pytest

from deployments.ingress.responses import background_state
from deployments.store import current, leases, objects, store, workers
from gateway.access.keys import Key
from tests.ingress.batches.test_batches import chat, ended, lines_of, results, submit
from tests.ingress.batches.test_outages import usage_of
from tests.ingress.responses import test_background as background
from tests.support import upstream_replies as replies
from tests.support.database_relay import SHORT, Relay
from tests.support.keys import key
from tests.support.replies import user
from tests.support.server import eventually
from tests.support.stored_work import LEASE_S, claude_for, sdk_for

LINES = 300
UNDER_WAY = 5 * 16  # the lines at the upstream, and the rounds of them that end before the silence is noticed
OUTAGE_S = 2 * LEASE_S
KEYS = [key("ada", budget={"tokens": 10**8, "per": "day"})]


@pytest.fixture
def pair(new_ingress, postgres, tmp_path, monkeypatch, short_leases):
    """Each of the two has its own way to the database."""
    monkeypatch.setattr(current, "Store", partial(store.Store, deadlines=SHORT))
    monkeypatch.setattr(store, "_RETRY_S", 0.1)
    monkeypatch.setattr(workers, "_POLL_S", 0.2)
    monkeypatch.setattr(leases, "_RENEWAL_S", 0.3)
    url = postgres.new_database()
    with ExitStack() as stack:

        def start():
            relay = stack.enter_context(Relay(url))
            server = new_ingress(tmp_path)
            server.user_config |= {"store": {"url": relay.url}, "keys": KEYS}
            stack.enter_context(server)
            stack.callback(relay.heal)
            return SimpleNamespace(server=server, relay=relay, sdk=stack.enter_context(sdk_for(server)))

        first = start()
        second = start()
        # Until then the first holds the whole budget, which a successor would have to wait 15 seconds for.
        eventually(lambda: second.server.service.accounting.budgets._ledger.books["ada"].accounts["tokens"].credit)
        yield first, second


def engine_of(ingress):
    return ingress.server.run(ingress.server.handles["scripted"].target.probe())


def settled_usage(*ingresses):
    for ingress in ingresses:
        server = ingress.server
        eventually(lambda server=server: not any(server.run(server.service.open_entries()).values()))
        eventually(lambda server=server: not len(server.service.accounting.recorder))
    return usage_of(server)


def begin_batch(ingress, mock):
    mock.answer_with("cloud", lambda _: ([0.25, replies.stream("chat")], 200))
    id = submit(ingress.sdk, lines_of([chat("a", model="cloud")] * LINES))
    eventually(lambda: ingress.sdk.batches.retrieve(id).request_counts.completed)
    return id


def check_batch(id, first, second):
    batch = ended(second.sdk, id)
    custom_ids = [result["custom_id"] for result in results(second.sdk, batch.output_file_id)]
    assert custom_ids == [f"r{number}" for number in range(LINES)]
    usage = settled_usage(first, second)
    assert usage["requests"] == LINES
    assert usage["input_tokens"] + usage["output_tokens"] == batch.usage.total_tokens


def begin_response(ingress, pace_s):
    stream = background.start(ingress.sdk, stream=True, pace_s=pace_s)
    return background.until_text(stream)[0]["response"]["id"]


def check_response(id, first, second):
    response = background.ended(second.sdk, id)
    assert response.output_text == background.COUNT
    assert background.text_in(background.events(second.sdk, id)) == background.COUNT
    usage = settled_usage(first, second)
    assert usage["requests"] == 1
    assert usage["input_tokens"] == response.usage.input_tokens
    assert usage["output_tokens"] == response.usage.output_tokens


@pytest.fixture(params=["silence", "restart", "crash"])
def outage(request, pair, postgres):
    def silence():
        for ingress in pair:
            ingress.relay.go_silent()
        time.sleep(OUTAGE_S)
        for ingress in reversed(pair):  # the one that has no work is back first
            ingress.relay.heal()
            time.sleep(0.3)

    def restart(mode):
        postgres.stop(mode)
        try:
            time.sleep(OUTAGE_S)
        finally:
            postgres.start()

    kinds = {"silence": silence, "restart": partial(restart, "fast"), "crash": partial(restart, "immediate")}
    return kinds[request.param]


def test_a_batch_waits_out_an_outage_and_runs_no_line_again(pair, outage, mock):
    first, second = pair
    id = begin_batch(first, mock)
    outage()
    assert len(mock.received["cloud"]) < LINES / 2
    check_batch(id, first, second)
    assert len(mock.received["cloud"]) == LINES


@pytest.mark.parametrize("outage", ["silence"], indirect=True)
@pytest.mark.parametrize("pace_s", [0.01, 0.05], ids=["ends meanwhile", "outlasts its lease"])
def test_a_background_response_waits_out_an_outage(pair, outage, pace_s):
    first, second = pair
    id = begin_response(first, pace_s)
    outage()
    check_response(id, first, second)


@pytest.mark.parametrize("fault", ["mid-statement", "commit", "answer"])
def test_another_ingress_finishes_the_batch_of_one_that_is_cut_off_as_it_stores_results(pair, fault, mock):
    first, second = pair
    id = begin_batch(first, mock)
    first.relay.strike(fault, b"DELETE FROM raygate_parts")
    assert ended(second.sdk, id).request_counts.completed == LINES
    assert first.relay.has_struck.is_set()
    first.relay.heal()
    check_batch(id, first, second)
    assert len(mock.received["cloud"]) <= LINES + UNDER_WAY


@pytest.mark.parametrize("fault", ["commit", "answer", "reset"])
def test_a_response_whose_last_write_is_cut_off_is_billed_once(pair, fault):
    first, second = pair
    first.relay.strike(fault, b"INSERT INTO raygate_responses")
    id = background.start(first.sdk, pace_s=0.002).id
    background.ended(second.sdk, id)
    assert first.relay.has_struck.is_set()
    first.relay.heal()
    check_response(id, first, second)


@pytest.mark.parametrize("end", ["cancel", "delete"])
def test_an_ingress_that_is_cut_off_stops_generating_and_does_not_bill_what_its_successor_does(pair, end):
    first, second = pair
    stream = background.start(first.sdk, " a", stream=True, repeat=1500, pace_s=0.05)
    id = background.until_text(stream)[0]["response"]["id"]
    first.relay.go_silent()
    eventually(lambda: engine_of(second)["running"])
    eventually(lambda: not engine_of(first)["running"])
    getattr(second.sdk.responses, end)(id)
    by_successor = settled_usage(second)
    first.relay.heal()
    assert settled_usage(first, second) == by_successor
    assert by_successor["requests"] == 1


def writes_of(first, second):
    """Return, by name, each write that a client would repeat: its statement, its call, and a count of its effects."""
    conversation = first.sdk.conversations.create().id
    line = lines_of([chat("a")])[0].encode()
    file = first.sdk.files.create(file=line, purpose="batch").id
    request = {"custom_id": "a", "params": chat("a")}

    def items():
        return len(second.sdk.conversations.items.list(conversation).data)

    return {
        "items": (
            b"INSERT INTO raygate_parts",
            lambda: first.sdk.conversations.items.create(conversation, items=user("Hi")),
            items,
        ),
        "turn": (
            b"INSERT INTO raygate_parts",
            lambda: first.sdk.responses.create(model="scripted", input="Hi", conversation=conversation),
            lambda: items() / 2,
        ),
        "file": (
            b"UPDATE raygate_objects SET kind",
            lambda: first.sdk.files.create(file=b"a", purpose="user_data"),
            lambda: len(second.sdk.files.list(purpose="user_data").data),
        ),
        "batch": (
            b"INSERT INTO raygate_objects",
            lambda: first.sdk.batches.create(
                input_file_id=file, endpoint="/v1/chat/completions", completion_window="24h"
            ),
            lambda: len(second.sdk.batches.list().data),
        ),
        "message batch": (
            b"UPDATE raygate_objects SET kind",
            lambda: claude_for(first.server).messages.batches.create(requests=[request]),
            lambda: len(claude_for(second.server).messages.batches.list().data),
        ),
    }


def test_a_write_whose_commit_loses_its_connection_succeeds_once(pair):
    first, second = pair
    for name, (statement, write, count) in writes_of(first, second).items():
        before = count()
        first.relay.strike("reset", statement)
        write()
        assert first.relay.has_struck.is_set(), name
        assert count() == before + 1, name
        eventually(lambda: not len(first.server.service.workers))


@pytest.mark.parametrize("name", ["items", "turn", "file", "batch", "message batch"])
def test_a_write_that_has_committed_is_taken_back_if_its_client_was_told_of_a_failure(pair, name):
    first, second = pair
    statement, write, count = writes_of(first, second)[name]
    first.relay.strike("answer", statement)
    with pytest.raises((openai.InternalServerError, anthropic.InternalServerError), match="store is down"):
        write()
    assert count() == 1
    first.relay.heal()
    eventually(lambda: count() == 0)
    eventually(lambda: first.server.service.store.get().problem is None)
    write()
    assert count() == 1


def test_a_background_response_that_got_a_503_never_runs(pair):
    first, second = pair
    first.relay.strike("answer", b"INSERT INTO raygate_parts")
    with pytest.raises(openai.InternalServerError, match="store is down"):
        background.start(first.sdk)
    time.sleep(LEASE_S)

    def open_work():
        count = partial(objects.count_open, kinds=[background_state.KIND], key=Key.read(KEYS[0], "key"))
        return second.server.run(second.server.service.store.get().read(count))

    assert open_work() == 1
    first.relay.heal()
    eventually(lambda: open_work() == 0)
    assert engine_of(first)["served"] == 0
    assert engine_of(second)["served"] == 0


def hand_over(ingress):
    async def call():
        ingress.server.service.workers.hand_over()

    ingress.server.run(call())


def test_a_client_follows_a_response_through_a_hand_over(pair):
    first, second = pair
    seen = []
    for event in background.start(first.sdk, stream=True, pace_s=0.02):
        seen.append(event.to_dict())
        if event.sequence_number == 8:
            hand_over(first)
    assert background.text_in(seen) == background.COUNT
    assert seen[-1]["type"] == "response.completed"
    assert engine_of(second)["served"] == 1
    check_response(seen[0]["response"]["id"], first, second)


def test_work_waits_in_the_store_after_the_only_ingress_has_handed_over(new_ingress, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_POLL_S", 0.05)
    with new_ingress(tmp_path) as server:
        first = SimpleNamespace(server=server, sdk=sdk_for(server))
        begun = begin_response(first, pace_s=0.02)
        hand_over(first)
        server.configure()
        later = background.start(first.sdk).id
        batch = submit(first.sdk, lines_of([chat("a")] * 3))
        message_batch = claude_for(server).messages.batches.create(requests=[{"custom_id": "a", "params": chat("a")}])
        eventually(lambda: not len(server.service.workers))
        time.sleep(0.5)
        assert engine_of(first)["served"] == 1

        with new_ingress(tmp_path) as successor:
            for id in (begun, later):
                assert background.ended(first.sdk, id).output_text == background.COUNT
            assert ended(first.sdk, batch).request_counts.completed == 3
            eventually(lambda: claude_for(server).messages.batches.retrieve(message_batch.id).request_counts.succeeded)
            assert settled_usage(first, SimpleNamespace(server=successor))["requests"] == 6
        assert engine_of(first)["served"] == 1
