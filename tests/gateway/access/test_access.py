import random

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from gateway import GatewayError
from gateway.access.exposure import exposure
from gateway.access.keys import Key
from gateway.access.rate_limits import SILENCE_S, Allowance, RateLimiter, TokenDemand
from gateway.access.token_estimate import estimate_tokens
from gateway.config.reading import read_live_config
from gateway.errors import ConfigError
from gateway.protocols.common import json_limits as shape
from gateway.relay.usage import UsageCounter
from tests.support.keys import key
from tests.support.protocols import NAMES
from tests.support.replies import user
from tests.support.upstream_replies import reply, usage_in


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (None, "write `[]` to admit nobody"),
        ([{"name": "a", "sha256": "rg-pasted"}], "key 'a': sha256: it should be 64 hex digits"),
        ([key("a"), key("a") | {"name": "b"}], "key 'b': sha256: two keys have the same value"),
        ([key("a", models=["fast"])], "'fast' is an alias: name its model, 'up'"),
        ([key("a", rpm=5)], "key 'a': rpm: there is no such setting"),
    ],
)
def test_a_bad_key_is_named(keys, message):
    upstreams = {"up": {"protocol": "anthropic", "base_url": "http://127.0.0.1"}}
    with pytest.raises(ConfigError) as raised:
        read_live_config({"keys": keys, "upstreams": upstreams, "aliases": {"fast": "up"}}, [])
    assert (message in str(raised.value), "rg-pasted" in str(raised.value)) == (True, False)


def test_a_key_whose_last_model_was_deleted_has_none():
    assert not read_live_config({"keys": [key("a", models=None)]}, []).keys[0].may_use("chat")


def test_only_a_public_address_without_keys_is_warned_of():
    cases = [("0.0.0.0", False), ("gateway.lan", False), ("0.0.0.0", True), ("127.0.0.1", False), ("::1", False)]
    assert [bool(exposure(*case)) for case in cases] == [True, True, False, False, False]


@pytest.mark.parametrize("lasts_s", [0.5, 20, 90])
def test_tokens_hold_within_a_tenth_however_long_requests_last(lasts_s):
    limiter, chance, allowance = RateLimiter(), random.Random(0), Allowance("a", None, 100_000, None)
    ending, spent = {}, 0
    for tick in range(12_000):
        now = tick / 10
        if tokens := ending.pop(begun := tick - round(10 * lasts_s), 0):
            limiter.settle("one", begun, tokens, now)
        if not limiter.admit("one", tick, allowance, 300, now):
            ending[tick] = chance.randint(200, 1800)
            spent += ending[tick] * (now >= 600)
    assert spent / 10 == pytest.approx(100_000, rel=0.1)


@given(st.lists(st.floats(0, 30), max_size=60), st.integers(1, 5))
def test_no_minute_has_more_requests_and_the_delay_is_true(pauses, limit):
    limiter, allowance, now, admitted = RateLimiter(), Allowance("a", limit, None, None), 0, []
    for ticket, pause in enumerate(pauses):
        now += pause
        if refusal := limiter.admit("one", ticket, allowance, 0, now):
            now += refusal.wait_s + 1e-6
            assert limiter.admit("two", ticket, allowance, 0, now) is None
        admitted.append(now)
    assert all(late - early > 59.999 for early, late in zip(admitted, admitted[limit:], strict=False))


def test_a_burst_that_was_guessed_too_small_is_paid_off():
    limiter, allowance = RateLimiter(), Allowance("a", None, 1000, None)
    assert [bool(limiter.admit("one", ticket, allowance, 10, 0)) for ticket in range(10)] == [False] * 10
    for ticket in range(10):
        limiter.settle("one", ticket, 500, 1)
    assert limiter.admit("one", 10, allowance, 10, 100).wait_s == 126


def test_a_request_that_waited_a_minute_and_never_ran_does_not_raise_the_limit():
    limiter, allowance = RateLimiter(), Allowance("a", None, 1000, None)
    limiter.admit("one", 0, allowance, 1000, 0)
    limiter.settle("one", 0, 0, 61)
    assert sum(limiter.admit("one", ticket, allowance, 100, 62) is None for ticket in range(1, 30)) == 10


def test_a_report_releases_a_ticket_whose_end_was_lost():
    limiter = RateLimiter()
    for ticket in (0, 1, 1):
        limiter.admit("one", ticket, Allowance("a", None, None, 9), 0, 0)
    limiter.report("one", {1: None}, 1)
    assert limiter.open_requests() == 1


def test_an_image_is_not_guessed_to_be_text():
    body = b'{"text": "%b", "%%b": "%b"}' % (b"Tea " * 10_000, b"QUJD" * 50_000)
    assert [estimate_tokens(body % name) for name in (b"data", b"text")] == pytest.approx([11_000, 60_000], rel=0.1)


def test_no_salt_leads_into_a_private_cache():
    private, other = Key(**key("a", private_cache=True)), Key(**key("b"))
    assert private.salted(None) not in map(other.salted, [None, f"key:{private.name}:", private.salted(None)])


def test_a_huge_request_is_paid_off_and_a_dead_ingress_holds_nothing():
    limiter, allowance = RateLimiter(), Allowance("a", None, 100, 1)
    limiter.admit("one", 0, allowance, 1, 0)
    limiter.settle("one", 0, 500, 1)
    assert limiter.admit("one", 1, allowance, 1, 100).wait_s == 126
    assert limiter.admit("one", 2, allowance, 1, 300) is None
    limiter.report("two", {}, 301 + SILENCE_S)
    assert limiter.open_requests() == 0


@pytest.mark.parametrize("protocol", NAMES)
def test_an_upstreams_usage_is_read_alike_in_every_protocol(protocol):
    events, body = reply(protocol)
    for values in (events, [body]):
        meter = UsageCounter()
        for value in values:
            meter.read(value)
        assert astuple(meter.usage)[:3] == usage_in("chat", reply("chat")[1])


_texts = st.text('"\\[]{},a')
_values = st.recursive(_texts, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_texts, inner, max_size=3))


@given(_values, st.integers(1, 9))
def test_depth_is_exact_whatever_strings_hold_and_wherever_slices_end(value, size):
    def depth(each):
        inner = each.values() if isinstance(each, dict) else each
        return 0 if isinstance(each, str) else 1 + max(map(depth, inner), default=0)

    room = shape.MAX_DEPTH - depth(value)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shape, "_SLICE_BYTES", size)
        shape.check_shape(b"[" * room + orjson.dumps(value) + b"]" * room)
        with pytest.raises(GatewayError, match="nested"):
            shape.check_shape(b"[" * (room + 1) + orjson.dumps(value))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"extra": [0] * 700_000}, "values"),
        ({"extra": [[]] * 300_000}, "objects and arrays"),
        ({"messages": user("a") * 20_000}, "up to 16384 messages"),
        ({"messages": [1] * 6000}, r"messages\[0\]"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}] * 6000}]}, r"content\[0\]"),
        ({"logit_bias": dict.fromkeys(map(str, range(6000)), "x")}, "more than 5000 errors"),
        ({"tools": [{"function": {"name": "a"}}] * 3000}, "up to 2048 tools"),
        ({"structured_outputs": {"json": "[" * 200}}, "The schema is nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_past_a_limit_the_refusal_names_it(preprocessor, fields, message):
    with pytest.raises(GatewayError, match=message):
        preprocessor.prepare({"model": "m", "messages": user("a")} | fields)


def test_a_probe_that_its_limit_cut_does_not_lower_what_agents_reserve():
    def admitted(probes):
        limiter, allowance = RateLimiter(), Allowance("a", None, 10_000, None)
        for ticket in range(-probes, 0):
            limiter.admit("i", ticket, allowance, 1, 0)
            limiter.reserve("i", ticket, TokenDemand(1, 1, 0, 1), 0)
            limiter.settle("i", ticket, 2, 0, output_tokens=1)
        asks = (
            limiter.admit("i", n, allowance, 1, 0) or limiter.reserve("i", n, TokenDemand(1, 1, 0, None), 0)
            for n in range(99)
        )
        return sum(each is None for each in asks)

    assert admitted(1) == admitted(0) == 19
