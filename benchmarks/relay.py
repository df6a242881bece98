"""raygate beside other gateways, each relaying Chat from one paced upstream. An event holds one token."""

import contextlib
from functools import partial

from benchmarks.alone import alone
from benchmarks.front_end import costs
from benchmarks.load import run_load
from benchmarks.peers.relays import LiteLlm, Smg
from benchmarks.report import compare
from tests.support.mock_upstream import MockUpstream
from tests.support.server import Server, serve_config
from tests.support.upstream_replies import DONE, MODEL, chunk, sse


def _script(tokens, pace_s=0):
    usage = {"prompt_tokens": 9, "completion_tokens": tokens, "total_tokens": 9 + tokens}
    # LiteLLM fails a stream that repeats one chunk.
    steps = [step for index in range(tokens) for step in (sse(chunk({"content": f" t{index}"})), pace_s)]
    return [*steps, sse(chunk(reason="length"), chunk() | {"choices": [], "usage": usage}) + DONE]


def _raygate(upstream_url, folder):
    upstream = {"protocol": "openai-chat", "base_url": upstream_url, "model": MODEL}
    ingress = {"name": "ingress", "user_config": {"upstreams": {"tiny": upstream}}}
    return Server(serve_config(args={}, deployments=[ingress]), folder)


def run(options, folder):
    starts = {"raygate": _raygate} | options.chosen({"LiteLLM": LiteLlm, "SMG": Smg})
    with MockUpstream() as mock, contextlib.ExitStack() as running:
        mock.models = ["tiny"]
        servers = {name: running.enter_context(start(mock.url("up"), folder)) for name, start in starts.items()}
        mock.answer("up", *_script(8))
        for server in servers.values():
            run_load(server.wait_until_ready().url, options.streams, tokens=8)
        mock.answer("up", *_script(options.tokens, options.pace_ms / 1000))
        rounds = {name: [] for name in servers}
        for name, server in [*servers.items()] * options.rounds:
            with alone(server, servers.values()):
                rounds[name].append(costs(server, partial(run_load, server.url, options.streams, options.tokens)))
    return [compare(rounds)]
