"""Draws each server's CPU a token. It runs in the peers' environment: `plot.py RESULTS_FOLDER`."""

import json
import statistics
import sys
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

_CPU = "with all of Ray, µs a token"
_TITLES = {"generation": "In front of vLLM", "relay": "Relaying an upstream"}


def _draw(axes, title, rounds):
    values = [[each[_CPU] for each in side] for side in rounds.values()]
    medians = list(map(statistics.median, values))
    ranges = [[abs(median - end(each)) for median, each in zip(medians, values, strict=True)] for end in (min, max)]
    colours = ["#0b6fb8" if name == "raygate" else "#a9b2ba" for name in rounds]
    axes.bar_label(axes.barh(list(rounds), medians, xerr=ranges, color=colours, capsize=3), fmt="{:,.0f}", padding=4)
    axes.set_title(title, loc="left")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)


def main(folder):
    """A panel for each group of servers that took turns."""
    panels = [
        ("" if index else title, rounds)
        for name, title in _TITLES.items()
        if (file := folder / f"{name}.json").exists()
        for index, rounds in enumerate(json.loads(file.read_text()))
    ]
    if not panels:
        return
    rcParams["svg.fonttype"] = "none"
    figure = Figure((7.5, 5), layout="constrained")
    grid = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=[len(each) for _, each in panels])
    for (axes,), (title, rounds) in zip(grid, panels, strict=True):
        _draw(axes, title, rounds)
    figure.supxlabel("CPU of all but the engine, µs a token: median and range; less is better", fontsize="medium")
    figure.savefig(folder / "cpu.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
