"""This module puts a request's files into its JSON: first for its guards, and then for its model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from msgspec import structs

from gateway.conversation import PDF, Json
from gateway.documents.pages import ATTACHMENTS, Pdf, is_mostly_scanned, shown, with_texts
from gateway.documents.parts import FilePart, Path, image_turns, texts_in, with_parts
from gateway.documents.room import Room
from gateway.errors import invalid
from gateway.relay.endpoint import Incoming

_FOR_GUARDS = "text_of_pdf"


class ForModel(NamedTuple):
    """The model gets this PDF as text, and as images of some pages."""

    pdf: Pdf
    name: str


class ForUpstream(NamedTuple):
    """An upstream gets this PDF's bare copy, if its guards leave its text as it is."""

    pdf: Pdf
    name: str


class _Settled(NamedTuple):
    parts: list[Json]
    left_out: set[str]


Content = Json | ForModel | ForUpstream
_Settle = Callable[[Json], _Settled]  # takes a PDF's part as the guards have left it


@dataclass(slots=True)
class Attached:
    for_guards: Incoming
    _pdfs: dict[Path, _Settle]

    def for_model(self, checked: Incoming) -> Incoming:
        """Return the request in which no file and no image has words that a guard has changed."""
        dropped = set(checked.dropped)

        def change(settle: _Settle, part: Json) -> list[Json]:
            parts, left_out = settle(part)
            dropped.update(left_out)
            return parts

        fields = with_parts(checked.fields, {path: partial(change, settle) for path, settle in self._pdfs.items()})
        return replace(checked, fields=fields, dropped=frozenset(dropped))


def attached(incoming: Incoming, contents: Sequence[tuple[FilePart, Content]], room: Room) -> Attached:
    """Replace each file by exactly one part, so that all are still in their places after the guards."""
    fields = _with_each(incoming.fields, {file.path: part for file, part in contents if isinstance(part, dict)})
    images = image_turns(fields, incoming.operation.input_param)

    parts = {}
    pdfs: dict[Path, _Settle] = {}
    for file, content in contents:
        if isinstance(content, ForUpstream):
            (text,), left_out = shown(content.pdf, content.name)
            parts[file.path] = file.as_file(content.pdf.bare_copy, PDF, content.name) | {_FOR_GUARDS: text}
            pdfs[file.path] = partial(_for_upstream, file, content.pdf, str(text), left_out)
        elif isinstance(content, ForModel):
            pdf = structs.replace(content.pdf, figures=room.figures_of(file, images))
            pieces, left_out = shown(pdf, content.name)
            parts[file.path] = file.as_document(pieces)
            pdfs[file.path] = partial(_for_model, file, pdf, left_out)
    return Attached(replace(incoming, fields=_with_each(fields, parts)), pdfs)


def _for_upstream(file: FilePart, pdf: Pdf, before: str, left_out: set[str], part: Json) -> _Settled:
    part = dict(part)
    text = part.pop(_FOR_GUARDS)
    if _without_name(text) == _without_name(before):
        return _Settled([part], {f"{file.param}.{name}" for name in left_out & {ATTACHMENTS}})
    if file.is_new and is_mostly_scanned(pdf.pages):
        raise invalid(file.param, "a guard has changed the PDF's words, and a scan cannot go as text. Run OCR on it")
    return _Settled([replace(file, part=part).as_text(text)], _places_of(file, left_out))


def _without_name(text: str) -> str:
    """A PDF's name is on the first line, and is not in the file."""
    return text.partition("\n")[2]


def _for_model(file: FilePart, pdf: Pdf, left_out: set[str], document: Json) -> _Settled:
    result = with_texts(pdf, texts_in(document))
    parts = file.with_headings_of(document).as_pieces(result.pieces)
    return _Settled(parts, _places_of(file, left_out | result.left_out))


def _places_of(file: FilePart, left_out: set[str]) -> set[str]:
    names = set(left_out)
    if file.asks_for_citations:
        names.add("citations")
    return {f"{file.param}.{name}" for name in names}


def _with_each(fields: Json, parts: dict[Path, Json]) -> Json:
    return with_parts(fields, {path: partial(_giving, part) for path, part in parts.items()})


def _giving(part: Json, _: Json) -> list[Json]:
    return [part]
