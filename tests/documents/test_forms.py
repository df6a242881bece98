"""A filled form's values stand beside their labels."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.documents.lines import Field, Row, Word, lines_of
from gateway.documents.order import Box
from tests.support.pdfs import copy_of, from_chromium, from_libreoffice, handmade, look_of, text_of


def form(html):
    saved = from_libreoffice(f"<form>{html}</form>", ':{"ExportFormFields":{"type":"boolean","value":"true"}}')
    assert b"/Widget" in saved
    return saved


@pytest.mark.parametrize(
    ("html", "lines"),
    [
        ("<p>Name</p><p><input name=a value=Marzipan></p><p>End</p>", ["Name", "Marzipan", "End"]),
        (
            "<p>Income <input name=a><p>Debt <input name=b value=100><p>Savings <input name=c value=900>",
            ["Income", "Debt 100", "Savings 900"],
        ),
        (
            "<table><tr><td>Name<td><input name=a value=Ada><tr><td>Zip<td><input name=b value=90210></table>",
            ["Name Ada", "Zip 90210"],
        ),
    ],
)
def test_a_value_stands_beside_its_label_also_once_the_form_is_flattened(html, lines):
    filled = form(html)
    for pdf in (filled, copy_of(filled)):
        assert text_of(pdf).replace("\t", " ").splitlines() == lines


def test_a_value_that_overflows_stays_out_of_the_next_field():
    rows = "one\ntwo\nthree\nfour\nfive\nsix"
    filled = form(f"<p>Notes <textarea name=a rows=2>{rows}</textarea><p>City <input name=b value=Oslo>")
    assert text_of(filled) == f"Notes {rows}\nCity Oslo"


@pytest.mark.parametrize(
    "box", ["type=radio name=a value={}", "type=checkbox name={0} value={0}", "type=checkbox name={}"]
)
def test_a_tick_is_read_and_stays_in_the_copy(box):
    yes, no = (f"<input {box.format(name)}" for name in ("yes", "no"))
    filled = form(f"<p>{yes}> Agree {no} checked> Refuse")
    assert text_of(filled).split() == ["[", "]", "Agree", "[x]", "Refuse"]
    assert look_of(copy_of(filled)) != look_of(copy_of(form(f"<p>{yes}> Agree {no}> Refuse")))


def test_letters_in_cells_of_their_own_are_one_value():
    digits = [Word(digit, Box(20 * place, 0, 20 * place + 6, 10), "\t", piece=1) for place, digit in enumerate("90210")]
    (line,) = lines_of([Row(digits, is_upright=True)], [Field(Box(0, 0, 100, 10), is_comb=True)])
    assert line.text == "90210"


def test_each_of_many_boxes_keeps_its_letter_and_its_tick():
    places = [Box(0, -20 * number, 10, 10 - 20 * number) for number in range(600)]
    rows = [Row([Word("A", box, "")], is_upright=True) for box in places]
    lines = lines_of(rows, [Field(box, is_ticked=True) for box in places])
    assert [line.text for line in lines] == ["[x] A"] * 600


def test_translucent_text_is_no_value():
    table = '<table><tr><td width=80>Q1<td width=80>Q2<td>Q3<tr style="opacity: .6"><td>1<td>2<td>5</table>'
    assert text_of(from_chromium(table)) == "Q1\tQ2\tQ3\n1\t2\t5"
    assert text_of(from_chromium('Mail ada@<span style="opacity: .6">example.com</span>')) == "Mail ada@example.com"
    left = "<div style='width: 300px'>One<br>two<br>three</div>"
    right = "<div><div style='opacity: .8'>Heading</div>four<br>five</div>"
    columns = from_chromium(f"<div style='display: flex'>{left}{right}</div>")
    assert text_of(columns).split() == ["One", "two", "three", "Heading", "four", "five"]


def test_a_typed_comment_takes_none_of_the_text_under_it():
    callout = "/Annots[<</Subtype/FreeText/F 4/Rect[60 650 300 720]/DA(/Helv 9 Tf 0 g)/Contents(check)>>]"
    assert text_of(handmade(page=callout)) == "The fee is 500 euros.\n[Comment: check]"


boxes = st.builds(
    lambda left, bottom, width, height: Box(left, bottom, left + width, bottom + height),
    *[st.integers(0, 60)] * 2,
    *[st.integers(1, 40)] * 2,
)


pieces = st.sampled_from([None, 1, 2])
words = st.builds(Word, st.just(""), boxes, st.sampled_from(" \t"), pieces)
fields = st.builds(Field, boxes, st.none(), st.just(False), pieces) | st.builds(Field, boxes, st.just(True))


@given(drawn=st.lists(st.lists(words, min_size=1)), fields=st.lists(fields, max_size=4, unique=True))
def test_no_word_is_lost_or_doubled_wherever_the_fields_lie(drawn, fields):
    rows = []
    for number, row in enumerate(drawn):
        rows.append(Row([word._replace(text=f"<{number}.{place}>") for place, word in enumerate(row)], is_upright=True))
    read = re.findall(r"<.+?>|\[x]", " ".join(line.text for line in lines_of(rows, fields)))
    ticks = ["[x]" for field in fields if field.is_ticked]
    assert sorted(read) == sorted([word.text for row in rows for word in row.words] + ticks)
