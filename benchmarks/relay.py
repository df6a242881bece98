"""raygate beside other gateways, each relaying one paced upstream. An event holds one token.

The added time is that of a request of about 10,000 tokens, until the end of its short reply: the median through the
gateway, less the median straight to the upstream."""

import asyncio
import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import orjson

from benchmarks.alone import alone
from benchmarks.front_end import costs
from benchmarks.load import checked, client_session, stream
from benchmarks.long_requests import long_requests
from benchmarks.peers.relays import LiteLlm, LiteLlmRust, Smg
from benchmarks.report import compare
from benchmarks.wire import PROTOCOLS
from tests.support.mock_upstream import MockUpstream
from tests.support.server import Server, serve_config
from tests.support.upstream_replies import DONE, MODEL, chunk, sse

_SHORT_REPLY = 8  # tokens
_LONG_REQUESTS = 60  # in each round
_REST_S = 0.01  # so that a request does not wait for what a gateway does after the last reply


def _chat_events(texts):
    """Return what opens a stream, an event for each text, and what ends it."""
    usage = {"prompt_tokens": 9, "completion_tokens": len(texts), "total_tokens": 9 + len(texts)}
    ending = sse(chunk(reason="length"), chunk() | {"choices": [], "usage": usage}) + DONE
    return b"", [sse(chunk({"content": text})) for text in texts], ending


def _anthropic_events(texts):
    message = {"id": "msg_up", "type": "message", "role": "assistant", "model": MODEL, "content": []}
    opening = [
        {"type": "message_start", "message": message | {"usage": {"input_tokens": 9, "output_tokens": 0}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    ]
    deltas = [{"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": t}} for t in texts]
    stop = {"stop_reason": "max_tokens", "stop_sequence": None}
    ending = [
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": len(texts)}},
        {"type": "message_stop"},
    ]
    return sse(*opening, named=True), [sse(delta, named=True) for delta in deltas], sse(*ending, named=True)


@dataclass(frozen=True)
class _Relay:
    """The client and the upstream speak one protocol."""

    name: str  # in PROTOCOLS
    upstream_protocol: str  # in raygate's config
    events: Callable
    peers: dict


_RELAYS = [
    _Relay("Chat", "openai-chat", _chat_events, {"LiteLLM": LiteLlm, "SMG": Smg}),
    _Relay("Anthropic", "anthropic", _anthropic_events, {"LiteLLM's Rust mode": LiteLlmRust}),
]


def _answer(mock, relay, tokens, pace_s=0):
    # LiteLLM fails a stream that repeats one chunk.
    opening, (first, *others), ending = relay.events([f" t{index}" for index in range(tokens)])
    steps = [step for event in [opening + first, *others] for step in (event, pace_s)]
    mock.forget()
    mock.answer("up", *steps, ending, headers={"content-type": "text/event-stream"})


def _raygate(relay, upstream_url, folder):
    upstream = {"protocol": relay.upstream_protocol, "base_url": upstream_url, "model": MODEL}
    ingress = {"name": "ingress", "user_config": {"upstreams": {"tiny": upstream}}}
    return Server(serve_config(args={}, deployments=[ingress]), folder)


def _session(server=None):
    """A peer with a `check_response` sees the headers of every reply."""

    async def check(response):
        response.raise_for_status()
        if hasattr(server, "check_response"):
            await server.check_response(response)

    return client_session(raise_for_status=check)


def _load(server, protocol, streams, tokens):
    """Return the replies, and the seconds until the last one ended."""
    requests = [protocol.request(f"Tell me story number {number}.", tokens) for number in range(streams)]
    for request in requests:
        del request["ignore_eos"]  # only an engine knows it

    async def all_at_once():
        async with _session(server) as session:
            return await asyncio.gather(*(stream(session, server.url, protocol, orjson.dumps(r)) for r in requests))

    started = time.perf_counter()
    results = asyncio.run(all_at_once())
    elapsed = time.perf_counter() - started
    return [checked(protocol, *result, tokens) for result in results], elapsed


async def _median_ms(url, protocol, requests, server=None):
    times = []
    async with _session(server) as session:
        for request in requests:
            await asyncio.sleep(_REST_S)
            started = time.perf_counter()
            result = await stream(session, url, protocol, request)
            times.append(time.perf_counter() - started)
            checked(protocol, *result, _SHORT_REPLY)
    return 1000 * statistics.median(times)


def _added_time(server, mock, relay, requests):
    protocol = PROTOCOLS[relay.name]
    _answer(mock, relay, _SHORT_REPLY)
    through = asyncio.run(_median_ms(server.url, protocol, requests, server))
    for request, received in zip(requests, mock.received["up"], strict=True):
        sent, relayed = orjson.loads(request), received.json
        if any(len(sent[field]) != len(relayed[field]) for field in ("messages", "tools")):
            raise RuntimeError("the upstream did not get every message and tool")
    straight = asyncio.run(_median_ms(mock.url("up"), protocol, requests))
    return {"added to 10,000 tokens, ms": through - straight, "  straight to the upstream, ms": straight}


def _rounds(relay, options, folder):
    starts = {"raygate": partial(_raygate, relay)} | options.chosen(relay.peers)
    protocol = PROTOCOLS[relay.name]
    requests = long_requests(relay.name, _LONG_REQUESTS, _SHORT_REPLY)
    with MockUpstream() as mock, contextlib.ExitStack() as running:
        mock.models = ["tiny"]
        servers = {name: running.enter_context(start(mock.url("up"), folder)) for name, start in starts.items()}
        _answer(mock, relay, _SHORT_REPLY)
        for server in servers.values():
            _load(server.wait_until_ready(), protocol, options.streams, _SHORT_REPLY)
            asyncio.run(_median_ms(server.url, protocol, requests[:5], server))
        rounds = {name: [] for name in servers}
        for name, server in [*servers.items()] * options.rounds:
            with alone(server, servers.values()):
                added = _added_time(server, mock, relay, requests)
                _answer(mock, relay, options.tokens, options.pace_ms / 1000)
                spent = costs(server, partial(_load, server, protocol, options.streams, options.tokens))
            rounds[name].append(spent | added)
    return rounds


def run(options, folder):
    results = []
    for relay in _RELAYS:
        if options.chosen(relay.peers):
            print(f"\n{relay.name}, from the client to the upstream", flush=True)
            results.append(compare(_rounds(relay, options, tempfile.mkdtemp(dir=folder))))
    return results
