"""A chart on a page of text is shown to a model that can see, and named as left out for any other."""

import random

import pytest

from deployments.documents.worker import read
from gateway.documents.charts import has_chart
from gateway.documents.pages import shown
from tests.support.pdfs import BREAK, from_chromium, from_libreoffice

TEXT = (
    "The harbour has room for twelve boats, and more of them came in each month of the summer than in the one before."
)
HEIGHTS = [40, 95, 70, 150, 120, 180, 60, 135, 85, 165]
CHARTS = {
    "line": '<polyline fill="none" stroke="red" points="0,160 100,105 200,130 300,50"/>',
    "curve": '<path fill="none" stroke="red" d="M0,190 C100,190 200,20 300,10"/>',
    "pie": '<path fill="red" d="M100,100 L100,10 A90,90 0 1 1 10,100 Z"/>',
    "columns": "".join(f'<rect x="{30 * n}" y="{200 - h}" width="20" height="{h}"/>' for n, h in enumerate(HEIGHTS)),
    "bars in one path": f'<path d="{"".join(f"M0,{20 * n}h{h}v12h-{h}z" for n, h in enumerate(HEIGHTS))}"/>',
    "small pie": "".join(f'<path d="M50,50 L{ends} Z"/>' for ends in ("80,70 30,80", "30,80 35,18", "35,18 80,70")),
    "axes": f'<path stroke="red" d="{"".join(f"M9,{n}h5M{n},190v5" for n in (40, 80, 120))}"/>',
    "dots": "".join(f'<circle cx="{10 + 30 * n}" cy="{h}" r="4"/>' for n, h in enumerate(HEIGHTS)),
}
CELLS = "<tr><td>Port</td><td>Boats in May</td><td>In June and July</td></tr>"
DECORATIONS = {
    "table": f'<table border="1" bgcolor="silver">{CELLS * 20}</table>',
    "list": f"<ul>{'<li>boat<ul><li>oar</li></ul></li>' * 12}</ul>",
    "frame": f'<div style="border: 1px solid; border-radius: 12px; padding: 30px">{TEXT}</div>',
    "highlights": "".join(f'<p><span style="background: yellow">{TEXT[: h // 2]}</span></p>' for h in HEIGHTS),
}


def pages_with(parts, save):
    pages = read(save(BREAK.join(f"{TEXT}</p>{part}" for part in parts.values())), 100, 8)
    return dict(zip(parts, pages, strict=True))


def test_a_chart_is_seen_or_named():
    drawn = {name: f'<svg width="320" height="200">{shapes}</svg>' for name, shapes in CHARTS.items()}
    pages = pages_with(drawn, from_chromium)
    assert [name for name, page in pages.items() if not page.picture] == []

    unseen = read(from_chromium(f"{TEXT}</p>{drawn['line']}"), 100, 0)
    assert shown(unseen, "").left_out == {"pictures"}


@pytest.mark.parametrize("save", [from_chromium, from_libreoffice])
def test_decorations_are_no_chart(save):
    assert [name for name, page in pages_with(DECORATIONS, save).items() if page.has_figure] == []


@pytest.mark.parametrize("seed", range(20))
def test_no_grid_of_cells_is_a_chart(seed):
    chance = random.Random(seed)
    xs = sorted(chance.sample(range(0, 600, 15), 8))
    ys = sorted(chance.sample(range(0, 800, 15), 20))
    cells = [
        [(xs[column], ys[row]), (xs[column + 1], ys[row]), (xs[column + 1], ys[row + 1]), (xs[column], ys[row + 1])]
        for column in range(len(xs) - 1)
        for row in range(len(ys) - 1)
    ]
    assert not has_chart(cells, [])
