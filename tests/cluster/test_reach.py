"""What a process makes of silent hosts. tests/end_to_end/hosts shows it on a network that really drops packets."""

import asyncio
import socket
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployments.cluster import host_watch
from deployments.cluster.destination import Destination
from deployments.cluster.host_watch import Contact, Endpoint, HostWatch
from deployments.cluster.reach import Reach
from deployments.engine.remote_prefill import Transfer, watching_source
from gateway.errors import GatewayError, Retry
from tests.support.server import eventually, free_port


class KnownHosts:
    def __init__(self, **contacts):
        self.contacts = contacts

    def start(self):
        pass

    def contact(self, address):
        return self.contacts.get(address, Contact())


def after_misses(count):
    return Contact(misses=count, has_answered=True)


def reach_of(**contacts):
    """Return a reach that has one replica on each host, under the host's name."""
    reach = Reach()
    reach._hosts = KnownHosts(**contacts)
    reach.know("model", {name: Endpoint(name, 1) for name in contacts})
    return reach


@given(st.lists(st.tuples(st.booleans(), st.floats(0.1, 100)), max_size=30))
def test_a_host_is_silent_after_three_misses_and_settles_as_late_as_tcp_may_retry(events):
    contact = Contact()
    now = 0
    missed_at = []
    quiet_until = 0
    has_answered = False
    for is_heard, wait_s in events:
        now += wait_s
        if is_heard:
            contact.hear(now)
            has_answered = True
            if missed_at:
                quiet_until = max(quiet_until, now + min(now - missed_at[0], 120) + 10)
            missed_at = []
        else:
            contact.miss(now)
            missed_at.append(now)

        assert contact.is_silent == (has_answered and len(missed_at) >= 3)
        assert contact.is_settled(now) == (not missed_at and now >= quiet_until)
        assert contact.is_settled(now + 131) == (not missed_at)


def test_a_host_that_refuses_or_never_speaks_is_there(monkeypatch):
    monkeypatch.setattr(host_watch, "_PERIOD_S", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        wanted = {"127.0.0.1": mute.getsockname()[1], "127.0.0.2": free_port()}
        watch = HostWatch(wanted.copy)
        watch.start()
        eventually(lambda: all(watch.contact(address).has_answered for address in wanted))
        wanted.clear()
        eventually(lambda: not watch.contact("127.0.0.1").has_answered)


def test_a_silent_replica_gets_no_call_and_a_doubtful_one_only_as_a_last_resort():
    reach = reach_of(sound=after_misses(0), doubtful=after_misses(1), silent=after_misses(3))
    assert reach.best_of(["sound", "doubtful", "silent"]) == ["sound"]
    assert reach.best_of(["doubtful", "silent"]) == ["doubtful"]
    assert reach.best_of(["silent"]) == []
    assert reach.silent_replicas() == {"silent"}


def test_a_replica_that_failed_is_a_last_resort_and_one_that_leaves_is_none():
    reach = reach_of(sound=Contact(), failed=Contact(), leaving=Contact())
    reach.avoid("failed")
    reach.avoid("leaving", is_leaving=True)
    reach.avoid("leaving")
    assert reach.best_of(["sound", "failed", "leaving"]) == ["sound"]
    assert reach.best_of(["failed", "leaving"]) == ["failed"]


def test_a_call_fails_when_its_host_goes_silent_though_its_replica_has_left_the_rotation():
    reach = reach_of(stopping=after_misses(0), other=after_misses(0))

    async def call(replica):
        async with reach.watching(Destination("", replica)):
            await asyncio.Future()

    async def run():
        cut_off = asyncio.create_task(call("stopping"))
        spared = asyncio.create_task(call("other"))
        await asyncio.sleep(0)
        reach.know("model", {"other": Endpoint("other", 1)})
        assert reach._sweep().keys() == {"stopping", "other"}

        reach._hosts.contacts["stopping"] = after_misses(3)
        reach._sweep()
        with pytest.raises(GatewayError) as raised:
            await cut_off
        assert raised.value.retry is Retry.ON_ANOTHER_REPLICA
        assert not spared.done()
        assert reach._sweep().keys() == {"other"}

    asyncio.run(run())


def test_a_decoder_gives_up_on_a_silent_prefiller_only_until_it_has_the_cache(monkeypatch):
    reach = reach_of(prefiller=after_misses(3))
    monkeypatch.setattr("deployments.cluster.reach.this_process", lambda: reach)

    async def decode(has_cache):
        with ExitStack() as fetching:
            async with watching_source(Transfer({}, None, None, "prefiller"), fetching):
                if has_cache:
                    fetching.close()
                reach._sweep()
                await asyncio.sleep(0.05)
        return "decoded"

    assert asyncio.run(decode(has_cache=True)) == "decoded"
    with pytest.raises(GatewayError, match="does not answer"):
        asyncio.run(decode(has_cache=False))


@pytest.mark.parametrize(("is_cut_off", "expected"), [(True, GatewayError), (False, asyncio.CancelledError)])
def test_a_call_whose_connection_is_replaced_fails_over(is_cut_off, expected):
    reach = reach_of(back=after_misses(0))

    async def call():
        async with reach.watching(Destination("", "back")):
            if is_cut_off:
                reach.cut_off({"back"})
            raise asyncio.CancelledError  # as gRPC does when its channel is closed

    with pytest.raises(expected):
        asyncio.run(call())
