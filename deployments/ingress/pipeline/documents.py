"""This step comes before a request's guards. It gets the files that the request names, and reads its PDFs."""

import asyncio
import mimetypes
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from msgspec import structs

from deployments.documents.reader import PdfReader, Wanted, size_of
from deployments.ingress.catalog.local import LocalModel
from deployments.ingress.pipeline.fetch_images import Fetcher, most_images
from deployments.store import objects
from deployments.store.current import CurrentStore
from deployments.util.threads import compute
from gateway.access.caller import Caller
from gateway.conversation import PDF, Json
from gateway.documents.attached import Attached, Content, ForModel, ForUpstream, attached
from gateway.documents.pages import Pdf, is_mostly_scanned
from gateway.documents.parts import OWN_ID, FilePart, Path, file_parts
from gateway.documents.room import Room, most_figures_in
from gateway.errors import GatewayError, invalid
from gateway.protocols.common.images import decoded_slices, media_type_of
from gateway.protocols.common.notes import note, text_of_file
from gateway.relay.endpoint import Incoming

_MOST_FILES = 100  # of one request
_MOST_FIGURES = 8  # of one PDF, since each takes as many tokens as a page or two of text
_MOST_READ_BYTES = 128 << 20  # of the text and scans of one request's PDFs
_PDF_HEAD = 1024  # readers allow other bytes before a PDF's own first


class Audience(NamedTuple):
    """This says what the model that is about to get a request can take."""

    most_pictures: int = 0
    most_figures: int = 0  # of all of its PDFs
    takes_pdfs: bool = False
    is_guarded: bool = False
    is_upstream: bool = False
    has_ids_like_ours: bool = False


async def local_audience(model: LocalModel, caller: Caller) -> Audience:
    most_pictures = await most_images(model, caller.config.images)
    if not most_pictures:  # the window limits only pictures, and learning it may take a call
        return Audience()
    window = await model.window()
    if window is None:
        return Audience(most_pictures, most_pictures)
    return Audience(most_pictures, most_figures_in(window))


class _File(NamedTuple):
    data: bytes
    name: str


class Documents:
    def __init__(self, store: CurrentStore) -> None:
        self._store = store
        self._pdfs = PdfReader()

    async def find(self, incoming: Incoming, is_small: bool) -> list[FilePart]:
        if not incoming.operation.read:
            return []
        return await compute(is_small, partial(file_parts, incoming.fields, incoming.operation.input_param))

    async def attach(self, incoming: Incoming, files: list[FilePart], caller: Caller, audience: Audience) -> Attached:
        """A file that cannot be read is refused if the user has just sent it. Any other becomes a note."""
        attaching = _Attaching(self._store, self._pdfs, caller, audience)
        contents: dict[Path, Content] = {}
        for file in reversed(files):  # the newest get their room first
            try:
                content = await attaching.content_for(file)
            except GatewayError as error:
                if file.is_new or error.status != 400:
                    raise
                attaching.dropped.add(file.param)
                content = file.as_text(note("a file", file.name))
            if content:
                contents[file.path] = content

        changed = replace(incoming, is_large=True, dropped=incoming.dropped | attaching.dropped)
        in_order = [(file, contents[file.path]) for file in files if file.path in contents]
        return await asyncio.to_thread(attached, changed, in_order, attaching.room)


class _Attaching:
    """This does the work for one request, and counts what its files take."""

    def __init__(self, store: CurrentStore, pdfs: PdfReader, caller: Caller, audience: Audience) -> None:
        self._store = store
        self._pdfs = pdfs
        self._caller = caller
        self._audience = audience
        self._fetcher = Fetcher(caller.config.images, "file")
        self._files_left = _MOST_FILES
        self._stored_room = caller.config.limits.body_bytes
        self._read_room = _MOST_READ_BYTES
        self.room = Room(audience.most_figures, audience.most_pictures)
        self.dropped: set[str] = set()

    async def content_for(self, part: FilePart) -> Content | None:
        """Return what takes the part's place, or None if it stays as it is."""
        audience = self._audience
        is_upstreams_id = part.id and audience.is_upstream and not OWN_ID.fullmatch(part.id)
        needs_no_look = not part.id and audience.takes_pdfs and not audience.is_guarded
        if is_upstreams_id or needs_no_look:
            return None
        self._files_left -= 1
        if self._files_left < 0:
            raise invalid(part.param, f"a request may have up to {_MOST_FILES} files")

        file = await self._file_of(part)
        if file is None:
            return None
        image_type = media_type_of(file.data)
        if image_type:
            return await asyncio.to_thread(part.as_file, file.data, image_type)
        if part.encoded or _is_pdf(file):
            return await self._pdf_content(part, file)
        return await asyncio.to_thread(self._other_part, part, file)

    def _other_part(self, part: FilePart, file: _File) -> Json:
        text = text_of_file(file.data)
        if text is not None:
            if part.asks_for_citations:
                self.dropped.add(f"{part.param}.citations")
            return part.as_text("\n".join(filter(None, [file.name, text])))
        if not self._audience.takes_pdfs:
            raise invalid(part.param, "the model can read only PDFs, text files and images")
        media_type = mimetypes.guess_type(file.name[-200:])[0] or "application/octet-stream"
        return part.as_file(file.data, media_type, file.name)

    async def _pdf_content(self, part: FilePart, file: _File) -> Content:
        audience = self._audience
        if audience.takes_pdfs:
            if audience.is_guarded:
                return ForUpstream(await self._read(part, file), file.name)
            return await asyncio.to_thread(part.as_file, file.data, PDF, file.name)

        pdf = await self._read(part, file)
        if not audience.most_pictures and is_mostly_scanned(pdf.pages):
            problem = "the PDF is a scan, and the model cannot read images. Run OCR on it, or ask a vision model"
            raise invalid(part.param, problem)
        return ForModel(pdf, file.name)

    async def _read(self, part: FilePart, file: _File) -> Pdf:
        """Return the PDF without its figures, which wait in the room until the request's other PDFs are known."""
        caller = self._caller
        audience = self._audience
        wanted = Wanted(audience.most_pictures, min(audience.most_figures, _MOST_FIGURES), audience.takes_pdfs)
        whole = await self._pdfs.read(file.data, caller.key.id, caller.config.limits, wanted)
        if isinstance(whole, str):
            raise invalid(part.param, whole)
        pdf = structs.replace(whole, figures={})
        self._read_room -= size_of(pdf)
        if self._read_room < 0:
            raise invalid(part.param, "the request's PDFs are too large in total")
        self.room.claim(part, whole)
        return pdf

    async def _file_of(self, part: FilePart) -> _File | None:
        if part.id:
            return await self._stored(part)
        if part.url:
            return _File(await self._fetcher.one(part.url, part.param), part.name)
        try:
            return _File(await asyncio.to_thread(lambda: b"".join(decoded_slices(part.encoded))), part.name)
        except ValueError:
            raise invalid(part.param, "the PDF's data is not base64") from None

    async def _stored(self, part: FilePart) -> _File | None:
        """Return the caller's own file. To a key, another key's file does not exist."""
        key = self._caller.key
        store = self._store.get()
        found = None
        if store and OWN_ID.fullmatch(part.id):
            found = await store.read(partial(objects.find, kind=objects.FILE, id=part.id, key=key))
        if store is None or found is None:
            if self._audience.has_ids_like_ours:
                return None
            raise _not_found(part)

        if found.size > self._stored_room:
            limit = self._caller.config.limits.body_bytes
            raise invalid(part.param, f"a request's files may have {limit} bytes, the gateway's `limits.body_bytes`")
        self._stored_room -= found.size
        slices: list[objects.ObjectPart] = []
        after = None
        while more := await store.read(partial(objects.read, id=found.id, series=objects.CONTENT, after=after)):
            slices += more
            after = more[-1].position
        data = await asyncio.to_thread(b"".join, [piece.data for piece in slices])
        if len(data) != found.size:  # it was deleted meanwhile
            raise _not_found(part)
        return _File(data, part.name or found.state["filename"][:200])


def _is_pdf(file: _File) -> bool:
    is_called_pdf = file.name.lower().endswith(".pdf")
    return is_called_pdf or file.data[:_PDF_HEAD].lstrip(b"\xef\xbb\xbf\r\n\t ").startswith(b"%PDF")


def _not_found(part: FilePart) -> GatewayError:
    message = f"The file at '{part.param}' was not found. Its file_id must come from this gateway's /v1/files."
    return GatewayError(message, 400, "file_not_found", part.param)
