"""PDFs as real programs save them, and each protocol's way to send a file."""

import base64
import io
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pypdfium2
import pytest

from deployments.documents.worker import read

BREAK = '<p style="page-break-before: always">'
_HEAD = '<!doctype html><html><head><meta charset="utf-8"></head><body>'
REPORT = (
    "<p>The harbour opened in spring. It has room for twelve boats.</p>"
    f"{BREAK}The lighthouse was painted white in autumn.</p>"
    f"{BREAK}The harbour master's cat is called Marzipan.</p>"
    f"{BREAK}The ferry leaves at noon.</p>"
)


def _needed(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed, so no PDF of its making was tested")
    return program


def _converted(html, command, head=_HEAD):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.html").write_text(head + html)
        subprocess.run(command(folder), cwd=folder, check=True, capture_output=True, timeout=180)
        return Path(folder, "a.pdf").read_bytes()


def needs_chinese_font():
    if not subprocess.run([_needed("fc-list"), ":lang=zh"], capture_output=True).stdout:
        pytest.skip("no Chinese font is installed, so no PDF in Chinese was tested")


@cache
def from_chromium(html):
    flags = ["--headless", "--no-sandbox", "--no-pdf-header-footer", "--print-to-pdf=a.pdf"]
    return _converted(html, lambda folder: [_needed("chromium"), *flags, f"--user-data-dir={folder}/p", "a.html"])


@cache
def from_libreoffice(html, options=""):
    flags = ["--headless", "--infilter=HTML (StarWriter)", "--convert-to", f"pdf:writer_pdf_Export{options}", "a.html"]
    return _converted(html, lambda folder: [_needed("soffice"), f"-env:UserInstallation=file://{folder}/p", *flags])


def with_password(html):
    options = '{"EncryptFile":{"type":"boolean","value":"true"},"DocumentOpenPassword":{"type":"string","value":"a"}}'
    return from_libreoffice(html, f":{options}")


@cache
def with_comment(text):
    spaces = {name: f"urn:oasis:names:tc:opendocument:xmlns:{name}:1.0" for name in ("office", "text")}
    spaces["dc"] = "http://purl.org/dc/elements/1.1/"
    names = " ".join(f'xmlns:{name}="{space}"' for name, space in spaces.items())
    comment = f"<office:annotation><dc:creator>Bob</dc:creator><text:p>{text}</text:p></office:annotation>"
    body = f"<office:body><office:text><text:p>The fee is 500.{comment}</text:p></office:text></office:body>"
    document = f'<office:document {names} office:mimetype="application/vnd.oasis.opendocument.text">{body}'
    saving = 'pdf:writer_pdf_Export:{"ExportNotes":{"type":"boolean","value":"true"}}'
    flags = ["--headless", "--infilter=OpenDocument Text Flat XML", "--convert-to", saving, "a.html"]
    return _converted(
        f"{document}</office:document>",
        lambda folder: [_needed("soffice"), f"-env:UserInstallation=file://{folder}/p", *flags],
        head='<?xml version="1.0"?>',
    )


def handmade(catalog="", page="", resources="", content="", objects=()):
    """Return a page of one sentence, with what neither program here writes. `objects` are numbered from 5."""
    content = f"BT /F 12 Tf 72 700 Td (The fee is 500 euros.) Tj ET {content}"
    font = "/Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>"
    bodies = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents 4 0 R{page}/Resources<<{resources}{font}>>>>",
        f"<</Length {len(content)}>>stream\n{content}\nendstream",
        *objects,
    ]
    numbered = "".join(f"{number} 0 obj\n{body}\nendobj\n" for number, body in enumerate(bodies, 1))
    return f"%PDF-1.6\n{numbered}trailer<</Root 1 0 R>>\n%%EOF".encode()


def text_of(pdf):
    return "\n".join(page.text for page in read(pdf, 100, 0, 0).pages)


def look_of(pdf):
    return pypdfium2.PdfDocument(pdf)[0].render().to_pil().tobytes()


def copy_of(pdf):
    return read(pdf, 100, 0, 0, makes_copy=True).bare_copy


def with_attachment(pdf):
    whole = pypdfium2.PdfDocument(pdf)
    whole.new_attachment("invoice.xml").set_data(b"<invoice/>")
    whole.save(saved := io.BytesIO())
    return saved.getvalue()


def scanned(pdf):
    """Each page becomes a grey JPEG that is a little askew, as a scanner saves it."""
    first, *others = [
        page.render(scale=2).to_pil().convert("L").rotate(0.5, fillcolor=255) for page in pypdfium2.PdfDocument(pdf)
    ]
    first.save(saved := io.BytesIO(), "PDF", resolution=144, save_all=True, append_images=others)
    return saved.getvalue()


def joined(*pdfs):
    whole = pypdfium2.PdfDocument.new()
    for pdf in pdfs:
        whole.import_pages(pypdfium2.PdfDocument(pdf))
    whole.save(saved := io.BytesIO())
    return saved.getvalue()


def file_part(protocol, data=None, *, id=None, url=None):
    encoded = base64.b64encode(data or b"").decode()
    inline = {"filename": "report.pdf", "file_data": f"data:application/pdf;base64,{encoded}"}
    if id:
        return {
            "chat": {"type": "file", "file": {"file_id": id}},
            "responses": {"type": "input_file", "file_id": id},
            "anthropic": {"type": "document", "source": {"type": "file", "file_id": id}},
            "gemini": {"fileData": {"fileUri": id}},
        }[protocol]
    if url:
        return {
            "chat": {"type": "file", "file": {"file_data": url}},
            "responses": {"type": "input_file", "file_url": url},
            "anthropic": {"type": "document", "source": {"type": "url", "url": url}},
            "gemini": {"fileData": {"fileUri": url, "mimeType": "application/pdf"}},
        }[protocol]
    return {
        "chat": {"type": "file", "file": inline},
        "responses": {"type": "input_file", **inline},
        "anthropic": {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": encoded},
        },
        "gemini": {"inlineData": {"mimeType": "application/pdf", "data": encoded}},
    }[protocol]


def asking_about(protocol, part, is_old=False):
    if protocol == "gemini":
        later = [{"role": "model", "parts": [{"text": "Ah."}]}, {"role": "user", "parts": [{"text": "And?"}]}]
        return {"contents": [{"parts": [part, {"text": "What is it?"}]}, *later * is_old]}
    question = {"type": "input_text" if protocol == "responses" else "text", "text": "What is it?"}
    later = [{"role": "assistant", "content": "Ah."}, {"role": "user", "content": "And?"}]
    turns = [{"role": "user", "content": [part, question]}, *later * is_old]
    if protocol == "responses":
        return {"input": turns}
    return {"messages": turns, "max_tokens": 50}
