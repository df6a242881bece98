"""raygate's other protocols beside its Chat, on the tiny model."""

from benchmarks.generation import measure, raygate, tiny_model, warmed
from benchmarks.report import compare
from benchmarks.wire import PROTOCOLS


def run(options, folder):
    rounds = {name: [] for name in PROTOCOLS}
    with raygate(tiny_model(options, folder), folder) as server:
        warmed(server, options)
        for name in [*PROTOCOLS] * options.rounds:
            rounds[name].append(measure(server, options, name))
    for name in list(PROTOCOLS)[1:]:
        compare({name: rounds[name], "Chat": rounds["Chat"]})
    return rounds
