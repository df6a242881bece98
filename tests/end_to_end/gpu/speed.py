"""This module measures raygate beside `vllm serve`, as `make bench` does at greater length."""

import statistics
from functools import partial

from benchmarks.alone import alone
from benchmarks.front_end import CPU, RATE, costs
from benchmarks.load import run_load
from benchmarks.report import spread

_ROUNDS = 3
_STREAMS = 32
_TOKENS = 200
_LONE_REQUESTS = 30
_FIRST_TOKEN = "first token, ms"
_TITLES = {CPU: "CPU a token without the engine, µs", _FIRST_TOKEN: "First token, ms", RATE: "Tokens a second"}


def _round(server, other):
    with alone(server, [other]):
        lone_replies, _ = run_load(server.url, streams=1, tokens=4, repeats=_LONE_REQUESTS)
        rows = costs(server, partial(run_load, server.url, _STREAMS, _TOKENS))
    rows[_FIRST_TOKEN] = 1e3 * statistics.median(reply.first_text_s for reply in lone_replies)
    return rows


def speed_figures(ours, peer):
    """Return the report's rows. The servers take turns, and a reply of the wrong length raises."""
    for server in (ours, peer):
        run_load(server.url, _STREAMS, tokens=16)
    rounds = [(_round(ours, peer), _round(peer, ours)) for _ in range(_ROUNDS)]

    figures = {}
    for row, title in _TITLES.items():
        ratios = [our_rows[row] / peer_rows[row] for our_rows, peer_rows in rounds]
        our_median = statistics.median(our_rows[row] for our_rows, _ in rounds)
        peer_median = statistics.median(peer_rows[row] for _, peer_rows in rounds)
        figures[f"{title}: raygate ÷ `vllm serve`"] = f"{our_median:.1f} ÷ {peer_median:.1f}, ratio {spread(ratios)}"
    return figures
