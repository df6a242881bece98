"""A chart on a page of text is shown to a model that can see, and named as left out for any other."""

import base64
import io
import random

import pytest
from PIL import Image

from deployments.documents.worker import read
from gateway.documents.charts import Shape
from gateway.documents.figures import Figures
from gateway.documents.pages import most_figures_in, shown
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
    "two bars": '<rect x="20" y="110" width="90" height="90"/><rect x="150" y="20" width="90" height="180"/>',
    "strokes": "".join(
        f'<path stroke="red" d="M{30 * n},{90 + n % 2 * 20}L{30 * n + 30},{110 - n % 2 * 20}"/>' for n in range(10)
    ),
    "heat map": "".join(
        f'<rect x="{n % 8 * 40}" y="{n // 8 * 40}" width="40" height="40" fill="rgb({5 * n},0,0)"/>' for n in range(40)
    ),
    "dots": "".join(f'<circle cx="{10 + 30 * n}" cy="{h}" r="4"/>' for n, h in enumerate(HEIGHTS)),
}
CELLS = "<tr><td>Port</td><td>Boats in May</td><td>In June and July</td></tr>"
DECORATIONS = {
    "table": f'<table border="1" bgcolor="silver">{CELLS * 20}</table>',
    "list": f"<ul>{'<li>boat<ul><li>oar</li></ul></li>' * 12}</ul>",
    "frame": f'<div style="border: 1px solid; border-radius: 12px; padding: 30px">{TEXT}</div>',
    "dotted borders": '<div style="border: 2px dotted gray; margin: 8px; padding: 28px">Note</div>' * 4,
    "highlights": "".join(f'<p><span style="background: yellow">{TEXT[: h // 2]}</span></p>' for h in HEIGHTS),
}


def pages_with(parts, save, window=1 << 17):
    pages = read(save(BREAK.join(f"{TEXT}</p>{part}" for part in parts.values())), 100, 20, most_figures_in(window))
    return dict(zip(parts, pages, strict=True))


def test_a_chart_is_seen_or_named():
    drawn = {name: f'<svg width="320" height="200">{shapes}</svg>' for name, shapes in CHARTS.items()}
    pages = pages_with(drawn, from_chromium)
    assert [name for name, page in pages.items() if not page.has_figure] == []
    assert [bool(page.picture) for page in pages.values()] == [True] * 8 + [False] * 3

    in_small_window = shown(list(pages_with(drawn, from_chromium, 8192).values()), "")
    assert sum(isinstance(piece, bytes) for piece in in_small_window.pieces) == 2
    assert "".join(piece for piece in in_small_window.pieces if isinstance(piece, str)).count("Left out") == 9

    unseen = read(from_chromium(f"{TEXT}</p>{drawn['line']}"), 100, 0, 0)
    assert shown(unseen, "").left_out == {"pictures"}


def photo(seed):
    saved = io.BytesIO()
    Image.frombytes("L", (200, 100), random.Random(seed).randbytes(20_000)).save(saved, "PNG")
    return f'<img src="data:image/png;base64,{base64.b64encode(saved.getvalue()).decode()}">'


@pytest.mark.parametrize(
    "logo", [photo(0), '<svg width="120" height="60"><path d="M0,60 L60,0 120,60 Z"/></svg>'], ids=["image", "drawn"]
)
def test_a_logo_on_every_page_leaves_room_for_the_figures(logo):
    parts = dict.fromkeys(range(12), logo)
    parts[9] += f'<svg width="320" height="200">{CHARTS["columns"]}</svg>'
    parts[10] += photo(1)
    parts[11] += photo(2)
    pages = pages_with(parts, from_chromium)
    assert {place for place, page in pages.items() if page.picture} - {0, 1} == {9, 10, 11}


def test_charts_that_share_their_axes_are_each_seen():
    graphs = [f'<polyline fill="none" stroke="red" points="9,100 150,{height} 300,100"/>' for height in (90, 95, 110)]
    parts = {graph: f'<svg width="320" height="200">{CHARTS["axes"]}{graph}</svg>' for graph in graphs}
    assert all(page.picture for page in pages_with(parts, from_chromium).values())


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
    assert not Figures().has_new_chart([Shape(cell) for cell in cells], [])
