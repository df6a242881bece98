"""raygate's other protocols beside its Chat, on the tiny model."""

from benchmarks.generation import in_turns, raygate, tiny_model, warmed
from benchmarks.report import compare
from benchmarks.wire import PROTOCOLS


def run(options, folder):
    with raygate(tiny_model(options, folder), folder) as server:
        warmed(server, options)
        rounds = in_turns({name: (server, name) for name in PROTOCOLS}, options)
    for name in list(PROTOCOLS)[1:]:
        compare({name: rounds[name], "Chat": rounds["Chat"]})
    return rounds
