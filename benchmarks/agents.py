"""Coding agents on raygate and on `vllm serve`: 8 agents, 20 tools, 12,000 tokens of history and replies of 100."""

import statistics
import tempfile
import time
from contextlib import ExitStack
from functools import partial

import orjson
from transformers import AutoTokenizer

from benchmarks import front_end
from benchmarks.agent_load import Steps, run_agents
from benchmarks.alone import alone
from benchmarks.load import run_load
from benchmarks.report import compare, spread
from tests.support.server import Server, short_config
from tests.support.tiny_model import write_tiny_model
from tests.support.vllm_serve import VllmServe

_GRANITE = "ibm-granite/granite-4.0-350m"  # for its tokenizer, and its template with tools
_AGENTS = 8
_TURNS = 10
_HISTORY_TOKENS = 12_000
_GROWTH_TOKENS = 2_500  # in about `_TURNS` turns
_REPLY_TOKENS = 100
_WINDOW = 1 << 17
_IDLE_S = 5


def _raygate(model, folder, **settings):
    return Server(short_config(model, **settings), tempfile.mkdtemp(dir=folder))


_PEERS = {
    "vllm serve": partial(VllmServe, flags={"enable_auto_tool_choice": True, "tool_call_parser": "granite4"}),
    "raygate with two ingresses": partial(_raygate, ingress={"num_replicas": 2}),
}


def _load_of(steps, tokens, reply_tokens, agents=_AGENTS, shared=()):
    """Return the agents' first turns, which fill the caches, and their later ones."""
    histories = [steps.history(tokens - _GROWTH_TOKENS // 2, shared) for _ in range(agents)]
    first = [steps.bodies(history, 1, 1) for history in histories]
    return first, [steps.bodies(history, _TURNS, reply_tokens) for history in histories]


def _cpu_of_turns(server, load, reply_tokens, asks_for_json=False):
    """Return the seconds of CPU for a turn by role, the replies, and the seconds for all of them."""
    first, later = load
    run_agents(server.url, first[:1], 1)  # alone, so that the others find what they share with it cached
    run_agents(server.url, first[1:], 1)
    before = front_end.seconds_with_control(server)
    replies, elapsed_s = run_agents(server.url, later, reply_tokens, asks_for_json)
    spent = front_end.seconds_with_control(server) - before
    return front_end.scaled(spent, 1 / len(replies)), replies, elapsed_s


def _first_token_ms(replies):
    return 1e3 * statistics.median(reply.first_text_s for reply in replies if reply.first_text_s)


def _idle_share(server):
    """Return the share of a core that it takes with no requests."""
    time.sleep(1)
    before = front_end.seconds_with_control(server).total()
    time.sleep(_IDLE_S)
    return (front_end.seconds_with_control(server).total() - before) / _IDLE_S


def _round(server, busy, lone):
    run_load(server.url, streams=1, tokens=4)
    _, json_s = run_agents(server.url, [], 0, asks_for_json=True)
    cpu, replies, elapsed_s = _cpu_of_turns(server, busy, _REPLY_TOKENS, asks_for_json=True)
    _, lone_replies, _ = _cpu_of_turns(server, lone, 1)
    return {
        **front_end.rows("CPU with all of Ray, ms a turn", cpu, 1e3),
        "  spent idle in the same time, ms": 1e3 * _idle_share(server) * elapsed_s / len(replies),
        "first token of a cached turn, ms": _first_token_ms(lone_replies),
        "the same among 8 agents, ms": _first_token_ms(replies),
        "the first JSON request, ms": 1e3 * json_s,
        **front_end.memory_rows(server),
    }


def _parsing_ms(load):
    bodies = [body for turns in load[1] for body in turns]
    before = time.process_time()
    for body in bodies:
        orjson.loads(body)
    return 1e3 * (time.process_time() - before) / len(bodies)


def _cost_of_history(servers, steps, rounds):
    """Compare turns at ten times the history. Their replies have one token, so that only the prompt's cost counts."""
    # The engine would take minutes to read a long history for each agent.
    shared = steps.history(10 * _HISTORY_TOKENS - _GROWTH_TOKENS)
    results = {name: [{} for _ in range(rounds)] for name in servers}
    for number in range(rounds):
        for tokens, start in ((_HISTORY_TOKENS, ()), (10 * _HISTORY_TOKENS, shared)):
            load = _load_of(steps, tokens, 1, agents=4, shared=start)
            print(f"Parsing the JSON of {tokens} tokens takes {spread([_parsing_ms(load)])} ms.")
            for name, server in servers.items():
                with alone(server, servers.values()):
                    cpu, _, _ = _cpu_of_turns(server, load, 1)
                results[name][number] |= {f"CPU at {tokens} tokens, ms a turn": 1e3 * cpu.total()}
    return results


def run(options, folder):
    tokenizer = AutoTokenizer.from_pretrained(_GRANITE, model_max_length=_WINDOW)
    source = write_tiny_model(f"{folder}/tiny", tokenizer, window=_WINDOW)
    # On a GPU three engines share the card.
    model = {"name": "tiny", "source": source, "engine": {"max_model_len": _WINDOW, "gpu_memory_utilization": 0.25}}
    starts = {"raygate": _raygate} | options.chosen(_PEERS)
    steps = Steps(tokenizer)

    rounds = {name: [] for name in starts}
    for _ in range(options.rounds):
        busy = _load_of(steps, _HISTORY_TOKENS, _REPLY_TOKENS)
        lone = _load_of(steps, _HISTORY_TOKENS, 1, agents=1)
        # Each round starts its server anew, for the first JSON request. No two run at once, so none shares memory.
        for name, start in starts.items():
            with start(model, folder) as server:
                rounds[name].append(_round(server.wait_until_ready(), busy, lone))
    compare(rounds)

    with ExitStack() as running:
        servers = {name: running.enter_context(starts[name](model, folder)) for name in list(starts)[:2]}
        for server in servers.values():
            server.wait_until_ready()
        compare(_cost_of_history(servers, steps, options.rounds))
    return [rounds]
