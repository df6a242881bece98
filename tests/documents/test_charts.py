"""A chart on a page of text is shown to a model that can see, and named as left out for any other."""

import base64
import io
import math
import random

import pytest
from PIL import Image, ImageDraw

from deployments.documents.worker import read
from gateway.documents.charts import Shape, marks_in
from gateway.documents.pages import shown
from gateway.documents.room import most_figures_in
from tests.support.pdfs import BREAK, from_chromium, from_libreoffice

TEXT = (
    "The harbour has room for twelve boats, and more of them came in each month of the summer than in the one before."
)
HEIGHTS = [40, 95, 70, 150, 120, 180, 60, 135, 85, 165]
INKS = ["red", "green", "blue"]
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
STRIPE = '<tr bgcolor="silver"><td>Port</td><td width="300">&nbsp;</td></tr>'
DECORATIONS = {
    "table": f'<table border="1" bgcolor="silver">{CELLS * 20}</table>',
    "empty cells": f'<table width="600">{STRIPE * 20}</table>',
    "list": f"<ul>{'<li>boat<ul><li>oar</li></ul></li>' * 12}</ul>",
    "frame": f'<div style="border: 1px solid; border-radius: 12px; padding: 30px">{TEXT}</div>',
    "dotted borders": '<div style="border: 2px dotted gray; margin: 8px; padding: 28px">Note</div>' * 4,
    "highlights": "".join(f'<p><span style="background: yellow">{TEXT[: h // 2]}</span></p>' for h in HEIGHTS),
}


def pdf_with(parts, save=from_chromium, most_figures=8):
    return read(save(BREAK.join(f"{TEXT}</p>{part}" for part in parts.values())), 100, 20, most_figures)


def pages_with(parts, save):
    return dict(zip(parts, pdf_with(parts, save).pages, strict=True))


def seen_of(parts, most_figures=8):
    places = pdf_with(parts, most_figures=most_figures).figures
    return [name for place, name in enumerate(parts) if place in places]


def test_a_chart_is_seen_or_named():
    drawn = {name: f'<svg width="320" height="200">{shapes}</svg>' for name, shapes in CHARTS.items()}
    assert [name for name, page in pages_with(drawn, from_chromium).items() if not page.has_figure] == []
    assert len(seen_of(drawn)) == 8

    in_small_window = shown(pdf_with(drawn, most_figures=most_figures_in(8192)), "")
    assert sum(isinstance(piece, bytes) for piece in in_small_window.pieces) == 2
    assert "".join(piece for piece in in_small_window.pieces if isinstance(piece, str)).count("Left out") == 9

    unseen = read(from_chromium(f"{TEXT}</p>{drawn['line']}"), 100, 0, 0)
    assert shown(unseen, "").left_out == {"pictures"}


def as_tag(image, width=None):
    saved = io.BytesIO()
    image.save(saved, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(saved.getvalue()).decode()}"
    return f'<img src="{url}" width="{width or image.width}">'


def photo(seed, width=None):
    return as_tag(Image.frombytes("L", (200, 100), random.Random(seed).randbytes(20_000)), width)


def sketch(seed):
    """Black on a clear ground, so that only its mask tells it from another."""
    image = Image.new("RGBA", (400, 300))
    chance = random.Random(seed)
    ImageDraw.Draw(image).line([(40 * n, chance.randrange(300)) for n in range(10)], fill="black", width=3)
    return as_tag(image)


def columns(*heights):
    bars = "".join(f'<rect x="{30 * n}" y="{200 - h}" width="20" height="{h}"/>' for n, h in enumerate(heights))
    return f'<svg width="320" height="200">{bars}</svg>'


def test_a_chart_is_new_if_one_bar_has_changed():
    heights = [(40, 95, 70, 150), (40, 95, 70, 160), (40, 95, 70, 150, 30), (40, 95, 70), (40, 95, 70, 160)]
    pages = pages_with(dict(enumerate(columns(*each) for each in heights)), from_chromium)
    assert [page.has_figure for page in pages.values()] == [True, True, True, True, False]


@pytest.mark.parametrize("save", [from_chromium, from_libreoffice])
def test_drawings_on_a_clear_ground_are_told_apart(save):
    pages = pages_with(dict(enumerate(map(sketch, [1, 1, 1, 2, 3]))), save)
    assert [page.has_figure for page in pages.values()][2:] == [False, True, True]


def test_a_picture_is_new_in_another_size():
    assert seen_of({"thumbnail": photo(1), "full": photo(1, width=600)}) == ["thumbnail", "full"]


def test_copies_of_a_picture_do_not_push_out_a_chart():
    banners = {place: TEXT * 2 * place + f"<br>{photo(1, width=420)}" for place in range(9)}
    assert seen_of(banners | {"chart": columns(40, 95, 70, 150)}, most_figures=1) == ["chart"]


def test_each_page_of_a_long_picture_is_seen():
    long = as_tag(Image.frombytes("L", (65, 270), random.Random(0).randbytes(65 * 270)), width=650)
    pdf = read(
        from_chromium('<style>@page {@bottom-center {content: "Page " counter(page)}}</style>' + long), 100, 9, 9
    )
    assert len(pdf.scans) == 3


def test_a_low_picture_is_no_icon():
    formula = as_tag(Image.frombytes("L", (300, 30), random.Random(0).randbytes(9000)))
    rule = as_tag(Image.new("L", (600, 2)))
    assert seen_of({"formula": formula, "rule": rule, "icon": photo(0, width=60)}) == ["formula"]
    assert pdf_with({"formula": formula, "photo": photo(1)}).small_figures == {0}


def test_a_diagram_is_new_if_a_line_has_another_colour():
    diagrams = {ink: f'<svg width="320" height="200">{CHARTS["line"].replace("red", ink)}</svg>' for ink in INKS}
    assert seen_of(diagrams) == INKS


def test_maps_are_told_apart_behind_a_long_coast():
    angles = [math.tau * step / 4000 for step in range(4000)]
    coast = " ".join(f"{150 + 140 * math.cos(angle):.3f},{150 + 140 * math.sin(angle):.3f}" for angle in angles)
    land = f'<svg width="300" height="300"><polygon fill="tan" points="{coast}"/>'
    assert seen_of({x: f'{land}<circle cx="{x}" cy="150" r="20"/></svg>' for x in (90, 150, 210)}) == [90, 150, 210]


def test_the_largest_figure_gets_the_only_place():
    band = '<div style="background: navy; height: 40px"></div>'
    parts = {"logo": photo(0), "band": band, "list": band + DECORATIONS["list"], "photo": band + photo(1, width=500)}
    assert seen_of(parts, most_figures=1) == ["photo"]
    assert not pages_with(parts, from_chromium)["list"].has_figure


def test_many_copies_of_an_icon_are_no_picture():
    (page,) = pages_with({"icons": photo(0, width=40) * 30}, from_chromium).values()
    assert not page.has_figure


@pytest.mark.parametrize(
    "logo", [photo(0), '<svg width="120" height="60"><path d="M0,60 L60,0 120,60 Z"/></svg>'], ids=["image", "drawn"]
)
def test_a_logo_on_every_page_leaves_room_for_the_figures(logo):
    parts = dict.fromkeys(range(12), logo)
    parts[9] += f'<svg width="320" height="200">{CHARTS["columns"]}</svg>'
    parts[10] += photo(1)
    parts[11] += photo(2)
    assert set(seen_of(parts)) - {0, 1} == {9, 10, 11}


def test_charts_that_share_their_axes_are_each_seen():
    graphs = [f'<polyline fill="none" stroke="red" points="9,100 150,{height} 300,100"/>' for height in (90, 95, 110)]
    parts = {graph: f'<svg width="320" height="200">{CHARTS["axes"]}{graph}</svg>' for graph in graphs}
    assert seen_of(parts) == graphs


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
    assert not marks_in([Shape(cell) for cell in cells], [])
