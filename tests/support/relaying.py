"""Feeding bytes to the relay."""

from itertools import cycle

from gateway import Relay
from gateway.config.upstreams import UpstreamConfig
from gateway.conversation import ReplyPlan
from gateway.protocols import operation_named
from gateway.relay.endpoint import Endpoint, Incoming
from gateway.relay.reply import RelayedReply
from gateway.relay.signers import signers_of
from tests.support.upstream_replies import MODEL

KEY = "sk-the-upstreams-own-key"
UPSTREAM_PROTOCOLS = {
    "chat": "openai-chat",
    "responses": "openai-responses",
    "anthropic": "anthropic",
    "gemini": "gemini",
}


def pushed(relay, wire, sizes=(1 << 30,)):
    output, start = b"", 0
    for size in cycle(sizes):
        if start >= len(wire):
            return output + relay.finish()
        output += relay.push(wire[start : start + size])
        start += size
    raise AssertionError


def new_relay(protocol, **options):
    return Relay(protocol, "fast", id="a" * 32, created=7, **options)


def repaired(protocol, wire, sizes=(1 << 30,), **options):
    return pushed(new_relay(protocol, **options), wire, sizes)


def prepared(client, upstream, request, has_fallbacks=False, headers=None, **config):
    """What goes upstream, and the plan of its reply."""
    config = {"protocol": UPSTREAM_PROTOCOLS[upstream], "base_url": "http://upstream.invalid", "model": MODEL} | config
    incoming = Incoming(operation_named(client), {"model": "fast"} | request, headers or {})
    plan = ReplyPlan(client, "a" * 32, 7, "fast", [0], completed=7)
    upstream = UpstreamConfig(**config)
    return Endpoint("cloud", upstream, KEY, signers_of({"": upstream})[""]).prepare(incoming, plan, has_fallbacks)


def across(client, upstream, request, wire, sizes=(1 << 30,), **config):
    """The client's bytes, and the error if there is one."""
    reply = RelayedReply(prepared(client, upstream, request, **config)[1])
    return pushed(reply, wire, sizes) + reply.failure, reply.error
