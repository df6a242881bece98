"""The copy for a guarded upstream looks like its file, and has no words that a guard has not read."""

import base64
import io
import time

import pypdf
import pytest
from PIL import Image

from tests.support.pdfs import REPORT, copy_of, from_chromium, handmade, look_of, text_of, with_comment

SECRET = "Lovelace"
LAYERED = handmade(
    catalog="/OCProperties<</OCGs[5 0 R]/D<</OFF[5 0 R]>>>>",
    resources="/Properties<</L 5 0 R>>",
    content="/OC/L BDC 60 690 300 30 re f EMC",
    objects=[f"<</Type/OCG/Name({SECRET})>>"],
)
METADATA = f"<</Type/Metadata/Subtype/XML/Length {len(SECRET)}>>stream\n{SECRET}\nendstream"


def has_secret(pdf):
    reader = pypdf.PdfReader(io.BytesIO(pdf))
    parts = [reader.get_object(number) for number in reader.xref[0] if number]
    streams = [part.get_data() for part in parts if isinstance(part, pypdf.generic.StreamObject)]
    return SECRET in repr(parts) or any(SECRET.encode() in data for data in streams)


@pytest.mark.parametrize(
    "pdf",
    [
        LAYERED,
        handmade(page="/Metadata 5 0 R", objects=[METADATA]),
        handmade(page=f"/PieceInfo<</Illustrator<</Private({SECRET})>>>>"),
        handmade(content=f"/Figure<</Alt({SECRET})>> BDC 0 0 9 9 re f EMC"),
        handmade(
            page="/Contents[4 0 R 5 0 R]",
            content=f"/P<</Alt({SECRET})>> BDC EMC BT /F 12 Tf 72 600 Td (Split)",
            objects=["<</Length 5>>stream\nTj ET\nendstream"],
        ),
    ],
    ids=["a hidden layer", "metadata", "an editor's data", "alternative text", "a split operation"],
)
def test_what_describes_a_page_stays_behind(pdf):
    assert SECRET.encode() in pdf
    assert not has_secret(copy_of(pdf))
    assert look_of(copy_of(pdf)) == look_of(pdf)


@pytest.mark.parametrize(
    "pdf",
    [
        handmade(catalog="/OCProperties null"),
        handmade(catalog="/OCProperties<</D 9 0 R>>"),
        handmade(
            resources="/XObject<</AF 5 0 R>>",
            content="/AF Do",
            objects=["<</Subtype/Form/BBox[0 0 9 9]/Length 12>>stream\n0 0 9 9 re f\nendstream"],
        ),
    ],
    ids=["no layers", "lost layers", "a drawing named like a description"],
)
def test_an_odd_file_is_copied(pdf):
    assert look_of(copy_of(pdf)) == look_of(pdf)


def test_a_photo_loses_its_metadata():
    exif = Image.Exif()
    exif[315] = SECRET  # the artist
    Image.effect_noise((300, 200), 40).convert("RGB").save(photo := io.BytesIO(), "JPEG", exif=exif)
    pdf = from_chromium(f'<img src="data:image/jpeg;base64,{base64.b64encode(photo.getvalue()).decode()}">')
    assert has_secret(pdf)
    assert not has_secret(copy_of(pdf))
    assert look_of(copy_of(pdf)) == look_of(pdf)


def test_ink_that_its_program_has_not_drawn_stays():
    inked = handmade(page="/Annots[<</Subtype/Ink/F 4/Rect[70 600 200 712]/InkList[[70 600 200 712]]/C[1 0 0]>>]")
    assert look_of(copy_of(inked)) == look_of(inked) != look_of(handmade())


def test_a_comment_stays_with_its_author():
    commented = with_comment("Ask Zoë (or 山田).")
    assert text_of(copy_of(commented)) == text_of(commented)


def test_a_copy_is_always_the_same():
    first = copy_of(from_chromium(REPORT))
    time.sleep(1.1)  # a file's date has whole seconds
    assert copy_of(from_chromium(REPORT)) == first
