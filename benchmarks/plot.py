"""Draws each server's CPU. It runs in the peers' environment: `plot.py RESULTS_FOLDER`."""

import json
import statistics
import sys
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

_OF_TOKEN = "with all of Ray, µs a token"
# Each part has the title of its panels, and the row that they show.
_PARTS = {
    "agents": ("Coding agents, ms a turn", "CPU with all of Ray, ms a turn"),
    "generation": ("Plain chat, µs a token", _OF_TOKEN),
    "relay": ("Relaying, µs a token", _OF_TOKEN),
}


def _draw(axes, title, row, rounds):
    values = [[figures[row] for figures in side] for side in rounds.values()]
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
        (title, row, rounds)
        for name, (title, row) in _PARTS.items()
        if (file := folder / f"{name}.json").exists()
        for rounds in json.loads(file.read_text())
    ]
    if not panels:
        return
    rcParams["svg.fonttype"] = "none"
    figure = Figure((7.5, 1 + 1.3 * len(panels)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=[len(rounds) for *_, rounds in panels])
    for (axes,), panel in zip(grid, panels, strict=True):
        _draw(axes, *panel)
    figure.supxlabel("CPU of all but the engine: median and range; less is better", fontsize="medium")
    figure.savefig(folder / "cpu.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
