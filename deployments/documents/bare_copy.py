"""This module saves the copy of a PDF that a guarded upstream gets. It runs in the sandbox.

A file has many places for words that no guard has read. So the copy has only what it takes to draw the pages.
"""

import io
from collections.abc import Iterable, Iterator
from typing import Any

from pypdf import PdfReader, PdfWriter
from pypdf.annotations import Text
from pypdf.generic import ContentStream, NameObject, StreamObject, TextStringObject
from pypdfium2 import raw

from deployments.documents.annotations import Comment

_PAGE_KEYS = {"/Type", "/Contents", "/Resources", "/MediaBox", "/CropBox", "/Rotate", "/UserUnit", "/Group"}
_LAYER_KEYS = {"/BaseState", "/ON", "/OFF", "/AS"}  # these say which layers are shown
_DESCRIPTIONS = ("/Metadata", "/PieceInfo", "/Alt", "/AF", "/OPI", "/CreatorInfo", "/PTEX.FileName", "/PTEX.InfoDict")
# The keys of these are names that a file chooses freely.
_MAPS_OF_NAMES = {"/XObject", "/Font", "/ExtGState", "/Pattern", "/Shading", "/ColorSpace", "/Properties", "/CharProcs"}
_JPEG_START = b"\xff\xd8"
_JPEG_SCAN = b"\xff\xda"
_JPEG_DESCRIPTIONS = (b"\xff\xe1", b"\xff\xeb", b"\xff\xed", b"\xff\xfe")  # Exif and XMP, C2PA, IPTC, a comment


def bare_copy_of(document: Any, comments_by_page: list[list[Comment]]) -> bytes:
    """Return the pages with these comments. The same file gives the same bytes, and so hits an upstream's cache."""
    saved = io.BytesIO()
    document.save(saved, flags=raw.FPDF_REMOVE_SECURITY)
    original = PdfReader(saved)
    pages = list(original.pages)
    for page in pages:
        _keep_only(page, _PAGE_KEYS)
        contents = page.get_contents()  # joined, since one stream may end inside an operation
        if contents is not None and b"/Alt" in contents.get_data():
            page[NameObject("/Contents")] = _without_alternative_texts(contents)
    layers = _layers_of(original)
    for part in _dictionaries_in([*pages, layers]):
        _remove_descriptions(part, original)

    copy = PdfWriter()
    for place, (page, comments) in enumerate(zip(pages, comments_by_page, strict=False)):
        copy.add_page(page)
        for comment in comments:
            copy.add_annotation(place, Text(rect=(0, 0, 0, 0), text=comment.text, title_bar=comment.author))
    if layers:
        copy.root_object[NameObject("/OCProperties")] = layers.clone(copy)
    written = io.BytesIO()
    copy.write(written)
    return written.getvalue()


def _keep_only(dictionary: Any, keys: set[str]) -> None:
    for key in dictionary.keys() - keys:
        del dictionary[key]


def _layers_of(original: PdfReader) -> Any:
    catalog: Any = original.root_object
    if "/OCProperties" not in catalog or not isinstance(catalog["/OCProperties"], dict):
        return None
    layers = catalog["/OCProperties"]
    _keep_only(layers, {"/OCGs", "/D"})
    if "/D" in layers and isinstance(layers["/D"], dict):
        _keep_only(layers["/D"], _LAYER_KEYS)
    return layers


def _dictionaries_in(roots: Iterable[Any]) -> Iterator[Any]:
    """Give each dictionary and stream once. What the caller removes from one is not visited."""
    waiting = [("", root) for root in roots if root is not None]
    seen = {}
    while waiting:
        key, reference = waiting.pop()
        part = reference.get_object()
        if not isinstance(part, dict | list) or id(part) in seen:
            continue
        seen[id(part)] = part
        if isinstance(part, list):
            waiting += [("", element) for element in part]
            continue
        if key not in _MAPS_OF_NAMES:
            yield part
        waiting += part.items()


def _remove_descriptions(part: Any, original: PdfReader) -> None:
    for key in _DESCRIPTIONS:
        part.pop(key, None)

    if part.get("/Type") == "/OCG":
        part[NameObject("/Name")] = TextStringObject("Layer")
    elif not isinstance(part, StreamObject):
        return
    elif part.get("/Subtype") == "/Form" and b"/Alt" in part.get_data():
        contents = _without_alternative_texts(ContentStream(part, original))
        # The base class reads and writes a stream's bytes as they are stored.
        StreamObject.set_data(part, contents.get_data())
        part.pop("/Filter", None)
        part.pop("/DecodeParms", None)
    elif part.get("/Filter") in ("/DCTDecode", ["/DCTDecode"]):
        StreamObject.set_data(part, _bare_jpeg(StreamObject.get_data(part)))


def _without_alternative_texts(contents: ContentStream) -> ContentStream:
    for operands, operator in contents.operations:
        if operator == b"BDC" and operands and isinstance(operands[-1], dict):
            operands[-1].pop("/Alt", None)
    return contents


def _bare_jpeg(jpeg: bytes) -> bytes:
    """Leave out the segments in which a camera or an editor names people and places."""
    place = len(_JPEG_START)
    kept = [jpeg[:place]]
    while jpeg.startswith(b"\xff", place) and not jpeg.startswith((_JPEG_SCAN, b"\xff\xff"), place):
        end = place + 2 + int.from_bytes(jpeg[place + 2 : place + 4])
        if not jpeg.startswith(_JPEG_DESCRIPTIONS, place):
            kept.append(jpeg[place:end])
        place = end
    return b"".join([*kept, jpeg[place:]])
