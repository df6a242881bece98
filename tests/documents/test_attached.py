"""A vision model gets the figures that fit, and none that shows what a guard has changed."""

import random

import pytest
from msgspec.structs import replace

from gateway.documents.attached import ForModel, attached
from gateway.documents.pages import Page, Pdf, shown, with_texts
from gateway.documents.parts import file_parts
from gateway.documents.room import Room
from gateway.guards.texts import TextWalk
from gateway.protocols import operation_named, read_conversation
from gateway.protocols.common.old_images import images_in
from gateway.relay.endpoint import Incoming
from tests.support.pdfs import asking_about, file_part
from tests.support.pictures import picture
from tests.support.protocols import NAMES

COLOURS = ["red", "green", "blue", "yellow"]
PHOTO = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}


def illustrated(*texts):
    figures = {place: picture(COLOURS[place], format="JPEG") for place in range(len(texts))}
    return Pdf([Page(text, has_figure=True) for text in texts], figures=figures)


def prepared(protocol, fields, pdfs, room, guard=str):
    operation = operation_named(protocol)
    files = list(zip(file_parts(fields, operation.input_param), pdfs, strict=True))
    for file, pdf in files:
        room.claim(file, pdf)
    contents = [(file, ForModel(replace(pdf, figures={}), "")) for file, pdf in files]
    request = attached(Incoming(operation, fields | {"model": "m"}), contents, room)
    checked = TextWalk(guard).request(request.for_guards.fields, operation.input_param)
    incoming = request.for_model(Incoming(operation, checked))
    return read_conversation(operation, incoming.fields).input, incoming.dropped


def requests_with_a_pdf():
    for protocol in NAMES:
        yield protocol, asking_about(protocol, file_part(protocol, b"%PDF"))
    response = {"name": "read", "response": {}, "parts": [file_part("gemini", b"%PDF")]}
    call = {"role": "model", "parts": [{"functionCall": {"name": "read"}}]}
    yield "gemini", {"contents": [call, {"role": "user", "parts": [{"functionResponse": response}]}]}


@pytest.mark.parametrize(("protocol", "fields"), list(requests_with_a_pdf()))
def test_a_page_that_a_guard_changes_is_not_shown(protocol, fields):
    pdf = illustrated("Sales", "Write to Ada.", "Costs")
    dialogue, dropped = prepared(protocol, fields, [pdf], Room(8, 8), lambda text: text.replace("Ada", "[NAME]"))
    assert [image.data for image in images_in(dialogue)] == [pdf.figures[0], pdf.figures[2]]
    assert "Write to [NAME].\n[Left out: a picture on this page]" in dialogue.messages[-1].text
    assert [name.rpartition(".")[2] for name in dropped] == ["pictures"]


@pytest.mark.parametrize("seed", range(50))
def test_a_changed_page_reads_as_if_it_had_found_no_room(seed):
    chance = random.Random(seed)
    pages = [Page(chance.choice(["", "Ada", "Sales"]), has_figure=chance.random() < 0.6) for _ in range(6)]
    figures = {place: bytes([place]) for place, page in enumerate(pages) if page.has_figure and chance.random() < 0.8}
    pdf = Pdf(pages, figures=figures)
    texts = [piece.replace("Ada", "X") for piece in shown(pdf, "").pieces[::2]]

    redacted = [replace(page, text=page.text.replace("Ada", "X")) for page in pages]
    kept = {place: figure for place, figure in figures.items() if pages[place].text != "Ada"}
    assert with_texts(pdf, texts).pieces == shown(Pdf(redacted, figures=kept), "").pieces


@pytest.mark.parametrize(
    ("turns", "room", "shown_of_each"),
    [
        ([[4, 4]], (4, 9), [2, 2]),
        ([[1, 4]], (4, 9), [1, 3]),
        ([[4], [1]], (4, 9), [3, 1]),
        ([[2], [2]], (4, 9), [2, 2]),
        ([[PHOTO, 4]], (9, 4), [3]),
        ([[PHOTO], [4]], (9, 4), [4]),
    ],
)
def test_pdfs_share_the_room_for_figures(turns, room, shown_of_each):
    pdf_part = file_part("chat", b"%PDF")
    messages = [{"role": "user", "content": [PHOTO if each is PHOTO else pdf_part for each in turn]} for turn in turns]
    pdfs = [illustrated(*"a" * pages) for turn in turns for pages in turn if pages is not PHOTO]
    dialogue, _ = prepared("chat", {"messages": messages}, pdfs, Room(*room))
    documents = "".join(message.text for message in dialogue.messages).split("[Start of a PDF]")[1:]
    assert [text.count("[Page") - text.count("[Left out") for text in documents] == shown_of_each


def test_later_logos_push_out_no_chart():
    letter = replace(illustrated("Dear Ada"), small_figures={0})
    report = illustrated("Sales", "Costs")
    messages = [{"role": "user", "content": [file_part("chat", b"%PDF")] * count} for count in (1, 3)]
    dialogue, dropped = prepared("chat", {"messages": messages}, [report, *[letter] * 3], Room(3, 9))
    assert len(images_in(dialogue)) == 3
    assert not any(name.startswith("messages[0]") for name in dropped)
