"""Streams whose replica's node is drained. tests/end_to_end/hosts drains real nodes."""

import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from ray.exceptions import ActorDiedError

from deployments.engine.evacuation import Call, Evacuation
from gateway.errors import REPLICA_LEAVING, GatewayError
from tests.ingress.pipeline.test_lost_adapter import WORDS, inputs, lose_adapter, seen_in
from tests.support.protocols import NAMES, ask, seen_by_client
from tests.support.scripted import script
from tests.support.server import eventually


def drain(server, deadline_s=3600):
    """Evacuate the replica, and let the same one stand for its successor."""
    replica = server.handles["scripted"].target

    async def begin():
        leaving = replica._evacuation
        replica._evacuation = Evacuation()
        leaving.begin(time.time() + deadline_s)

    server.run(begin())


def calls_so_far(server):
    return server.handles["scripted"].target._served


def until_tokens(server, streams, tokens):
    eventually(lambda: len(inputs(server)) == streams and min(inputs(server)) > tokens)


def test_streams_move_again_and_again_with_no_failover_to_spend(server, http, smol):
    server.configure(max_failovers=0)
    cases = [(name, streams) for name in NAMES for streams in (True, False)]
    calls_before = calls_so_far(server)
    with ThreadPoolExecutor(len(cases)) as pool:
        text = script(WORDS, pace_s=0.1)
        replies = [pool.submit(ask, http, name, "scripted", text, streams) for name, streams in cases]
        for tokens in (2, 4, 6):
            until_tokens(server, len(cases), tokens)
            drain(server)

    assert calls_so_far(server) - calls_before == 4 * len(cases)
    for case, reply in zip(cases, replies, strict=True):
        assert seen_in(case, reply.result()).text == WORDS
        logged = server.logged(reply.result().headers["request-id"])
        assert logged["output_tokens"] == len(smol.encode(WORDS)) + 1
        assert not logged.get("failovers")


def test_a_moved_stream_keeps_its_failover_even_through_the_loss_of_its_adapter(server, http):
    server.configure(max_failovers=1)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(ask, http, "chat", "scripted", script(WORDS, pace_s=0.1), True)
        until_tokens(server, 1, 2)
        drain(server)
        until_tokens(server, 1, 5)
        lose_adapter(server)
        until_tokens(server, 1, 8)
        server.handles["scripted"].failures.append(ActorDiedError())
        drain(server)
    assert seen_by_client("chat", reply.result().content).text == WORDS
    assert not server.handles["scripted"].failures


def test_a_move_and_one_death_make_no_suspect(server, http):
    server.configure(max_failovers=0)
    text = script("0123456789", pace_s=0.1)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(ask, http, "chat", "scripted", text)
        until_tokens(server, 1, 2)
        server.handles["scripted"].failures.append(ActorDiedError())
        drain(server)
    assert reply.result().json()["error"]["code"] == "replica_lost"
    assert ask(http, "chat", "scripted", text).status_code == 200


@pytest.mark.parametrize(("deadline_s", "calls"), [(3600, 1), (0, 2)])
def test_a_stream_that_will_end_in_time_stays(server, http, deadline_s, calls):
    calls_before = calls_so_far(server)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(ask, http, "chat", "scripted", script("0123456789", pace_s=0.08), True, 11)
        until_tokens(server, 1, 3)
        drain(server, deadline_s)
    assert seen_by_client("chat", reply.result().content).text == "0123456789"
    assert calls_so_far(server) - calls_before == calls


def test_a_call_that_overstays_is_moved_and_a_late_one_is_sent_on(monkeypatch):
    monkeypatch.setattr("deployments.engine.evacuation.STAY_S", 0.01)
    evacuation = Evacuation()

    async def call():
        async with evacuation.movable(Call(is_live=True)):
            evacuation.begin()
            await asyncio.Future()

    for _ in range(2):
        with pytest.raises(GatewayError) as raised:
            asyncio.run(call())
        assert raised.value.code == REPLICA_LEAVING


def test_a_replica_that_gives_way_lets_live_calls_finish_and_pauses_the_rest():
    async def outcomes():
        evacuation = Evacuation()

        async def outcome(call, seconds):
            try:
                async with evacuation.movable(call):
                    await asyncio.sleep(seconds)
            except GatewayError as error:
                return error.code
            return "finished"

        def endless():
            return math.inf

        calls = {
            "short": outcome(Call(True, endless), 0.05),
            "long": outcome(Call(True, endless), 60),
            "batch": outcome(Call(False, endless), 0.05),
            "unpausable": outcome(Call(False, endless, may_pause=lambda: False), 0.4),
        }
        tasks = {name: asyncio.create_task(call) for name, call in calls.items()}
        await asyncio.sleep(0)
        evacuation.give_way(finishing_s=0.2)
        return {name: await task for name, task in tasks.items()} | {"new": await outcome(Call(True), 0)}

    moved = dict.fromkeys(["long", "batch", "new"], REPLICA_LEAVING)
    assert asyncio.run(outcomes()) == moved | dict.fromkeys(["short", "unpausable"], "finished")
