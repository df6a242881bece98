"""PDFs of real programs are read in the order in which a person reads them."""

import base64
import io
import re
import textwrap
from itertools import islice, zip_longest

import pypdfium2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployments.documents.worker import read
from gateway.documents.columns import with_columns_apart
from gateway.documents.order import Box, Line, in_reading_order
from tests.support.pdfs import (
    BREAK,
    REPORT,
    from_chromium,
    from_libreoffice,
    handmade,
    joined,
    needs_chinese_font,
    scanned,
    text_of,
    with_comment,
    with_password,
)
from tests.support.pictures import picture

each_program = pytest.mark.parametrize("save", [from_chromium, from_libreoffice])
WORDS = [f"w{number}" for number in range(900)]
TABLE = (
    '<table border="1" cellpadding="12"><tr><td>Port</td><td>Boats in May</td></tr>'
    "<tr><td>New Haven</td><td>1 200</td></tr></table><p>港口在春天开放，可以停十二条船。一人用车。</p>"
)


@each_program
def test_each_page_has_its_own_text(save):
    pdf = read(save(REPORT), 100, 8, 8)
    pages = pdf.pages
    assert pages[2].text == "The harbour master's cat is called Marzipan."
    assert len(pages) == 4
    assert not any(page.is_scan for page in pages)
    assert not pdf.pictures


@each_program
def test_a_table_keeps_its_rows_and_cells_and_chinese_its_characters(save):
    needs_chinese_font()
    lines = text_of(save(TABLE)).splitlines()
    assert lines == ["Port\tBoats in May", "New Haven\t1 200", "港口在春天开放，可以停十二条船。一人用车。"]


@each_program
def test_two_columns_are_read_one_after_the_other(save):
    text = text_of(save(f'<div id="a" style="column-count: 2"><p>{" ".join(WORDS)}</p></div>'))
    assert text.split() == WORDS
    assert max(map(len, text.splitlines())) < 65, "the lines are as short as a column"


def rows_of(*columns):
    rows = ["".join(f"<td>{cell}</td>" for cell in row) for row in zip_longest(*columns, fillvalue="")]
    return f'<table style="width: 100%; table-layout: fixed; white-space: nowrap"><tr>{"<tr>".join(rows)}</table>'


@pytest.mark.parametrize(("lengths", "width"), [((15, 12), 42), ((13, 13, 13), 26)])
def test_columns_that_are_drawn_line_by_line_are_read_one_after_the_other(lengths, width):
    prose = " ".join(f"Boat {number} left the harbour before the tide had turned." for number in range(21))
    lines = iter(textwrap.wrap(prose, width))
    columns = [list(islice(lines, length)) for length in lengths]
    assert text_of(from_chromium(rows_of(*columns))).splitlines() == [line for column in columns for line in column]


def test_a_table_of_phrases_stays_a_table():
    english = [f"the boat leaves at {hour}" for hour in range(6)]
    french = [f"le bateau part à {hour} heures" for hour in range(6)]
    rows = text_of(from_chromium(rows_of(english, french))).splitlines()
    assert rows == [f"{left}\t{right}" for left, right in zip(english, french, strict=True)]


@given(
    st.lists(
        st.tuples(st.lists(st.sampled_from(["it goes on. And so", "Total"]), min_size=1, max_size=3), st.booleans())
    )
)
def test_taking_columns_apart_loses_no_text(rows):
    lines = [Line("\t".join(cells), Box(0, 0, 40 * len(cells), 9) if has_box else None) for cells, has_box in rows]
    assert sorted(" ".join(with_columns_apart(lines)).split()) == sorted(" ".join(line.text for line in lines).split())


def test_what_is_drawn_last_is_read_where_it_stands():
    html = '<h1 style="position: relative">One</h1><p>first fine</p><h1 style="position: relative">Two</h1><p>second'
    assert text_of(from_chromium(html)).splitlines() == ["One", "first fine", "Two", "second"]


def test_scans_and_figures_are_drawn_for_a_model_that_sees():
    image = base64.b64encode(picture("red", (500, 400))).decode()
    figure = from_chromium(f'<p>{" ".join(WORDS[:50])}</p><img src="data:image/png;base64,{image}">')
    pdf = joined(from_chromium(TABLE), scanned(from_chromium(TABLE)), figure)
    assert [page.is_scan for page in read(pdf, 100, 0, 0).pages] == [False, True, False]
    assert {place: jpeg[:2] for place, jpeg in read(pdf, 100, 5, 5).pictures.items()} == dict.fromkeys(
        [1, 2], b"\xff\xd8"
    )
    assert list(read(pdf, 100, 1, 1).pictures) == [1]


def test_each_refusal_names_its_cause():
    report = from_chromium(REPORT)
    assert "password" in read(with_password(REPORT), 100, 0, 0)
    assert "damaged" in read(report[: len(report) // 2], 100, 0, 0)
    assert re.search("4 pages.*pdf_pages", read(report, 3, 0, 0))
    assert "4 scanned pages" in read(scanned(report), 100, 3, 3)


@given(st.permutations(range(12)))
def test_the_lines_of_one_column_are_sorted_however_they_were_drawn(rows):
    lines = [Line(str(row), Box(0, -12 * row, 50 + row, 10 - 12 * row)) for row in rows]
    assert [int(line.text) for line in in_reading_order(lines)] == list(range(12))


def test_a_slanting_watermark_is_read_as_a_word():
    marked = from_libreoffice("<p>The fee is 500.</p>", ':{"Watermark":{"type":"string","value":"ada@example.com"}}')
    assert text_of(marked) == "The fee is 500.\nada@example.com"


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_page_that_someone_has_turned_reads_the_same(degrees):
    upright = from_chromium(TABLE + REPORT)
    document = pypdfium2.PdfDocument(upright)
    for page in document:
        page.set_rotation(degrees)
    document.save(saved := io.BytesIO())
    assert text_of(saved.getvalue()) == text_of(upright)


def test_a_landscape_page_keeps_its_cells():
    turned = from_chromium(
        f'<div style="rotate: -90deg; width: 500px; height: 500px">{TABLE.partition("<p>")[0]}</div>'
    )
    assert text_of(turned) == "Port\tBoats in May\nNew Haven\t1 200"


def test_a_row_in_slanted_letters_keeps_its_cells():
    slanted = handmade(content="BT /F 12 Tf 1 0 .25 1 72 600 Tm (Sum) Tj 1 0 0 1 200 600 Tm (1 200) Tj ET")
    assert text_of(slanted).endswith("\nSum\t1 200")


def test_a_comment_names_what_is_struck_out():
    struck = "/Annots[<</Subtype/StrikeOut/Rect[70 695 150 712]/QuadPoints[128 712 148 712 128 695 148 695]>>]"
    assert text_of(handmade(page=struck)) == 'The fee is 500 euros.\n[Comment: strikes out "500"]'


def test_a_comment_is_read_with_its_author():
    text = text_of(with_comment("It must be 900."))
    assert re.fullmatch(r"The fee is 500.\n\[Comment by Bob.*: It must be 900.]", text)  # LibreOffice adds a date


def test_slides_on_one_background_are_no_scan():
    image = base64.b64encode(picture("gray", (640, 360))).decode()
    style = "position: fixed; top: 0; z-index: -1; width: 100%; height: 100%"
    ground = f'<img style="{style}" src="data:image/png;base64,{image}">'
    slides = read(from_chromium(ground + BREAK.join(f"Quarter {n}</p>" for n in range(4))), 100, 9, 9)
    assert [(page.text, page.is_scan) for page in slides.pages] == [(f"Quarter {n}", False) for n in range(4)]
    assert list(slides.pictures) == [0]
    assert read(from_chromium(f"{ground}<p>Received 3 May"), 100, 0, 0).pages[0].is_scan
