"""PDFs and stored files reach local models, upstreams and guards, in every protocol."""

import base64
import http.server as web
import re
import threading
from functools import partial

import pytest

from deployments.documents.worker import read
from deployments.util.sandbox import Sandbox
from gateway.documents.pages import Page, Pdf
from gateway.documents.parts import file_parts, with_parts
from gateway.protocols import operation_named, read_conversation
from gateway.protocols.common.old_images import images_in
from tests.ingress.guards.conftest import ADDRESS
from tests.support.keys import bearer, key
from tests.support.pdfs import (
    REPORT,
    asking_about,
    file_part,
    from_chromium,
    joined,
    scanned,
    with_attachment,
    with_comment,
    with_password,
)
from tests.support.pictures import picture
from tests.support.protocols import NAMES, send

each_protocol = pytest.mark.parametrize("protocol", NAMES)
PAGE_3 = "[Page 3 of 4]\nThe harbour master's cat is called Marzipan."
MISSING = "file-" + "0" * 32


@pytest.fixture
def report():
    return from_chromium(REPORT)


def pdf_in(body):
    return base64.b64decode(re.search(rb"JVBER[\w+/=]+", body)[0])


def upload(http, name, data):
    return http.post("/v1/files", files={"file": (name, data)}, data={"purpose": "user_data"}).json()["id"]


def ask(http, protocol, part, model="scripted", is_old=False):
    return send(http, protocol, model, asking_about(protocol, part, is_old))


@pytest.fixture
def report_url(report, tmp_path):
    (tmp_path / "a.pdf").write_bytes(report)
    with web.HTTPServer(("127.0.0.1", 0), partial(web.SimpleHTTPRequestHandler, directory=tmp_path)) as files:
        threading.Thread(target=files.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{files.server_port}/a.pdf"
        files.shutdown()


@each_protocol
def test_a_pdf_comes_inline_by_id_and_by_url(server, http, protocol, report, report_url, prompts):
    by_url = file_part(protocol, url=report_url)
    assert "images.hosts" in ask(http, protocol, by_url).text
    server.configure(images={"hosts": "127.0.0.1"})
    for part in (file_part(protocol, report), file_part(protocol, id=upload(http, "a.pdf", report)), by_url):
        reply = ask(http, protocol, part)
        assert reply.status_code == 200, reply.text
        assert "x-raygate-dropped" not in reply.headers
        assert PAGE_3 in prompts.pop()


@each_protocol
def test_what_cannot_be_read_is_refused_when_new_and_noted_when_old(http, protocol, report, prompts):
    causes = {
        "is a scan": file_part(protocol, scanned(report)),
        "password": file_part(protocol, with_password(REPORT)),
        "damaged": file_part(protocol, report[:2000]),
        "not found": file_part(protocol, id=MISSING),
        "only PDFs, text files and images": file_part(protocol, id=upload(http, "a.zip", b"PK\3\4\0\0")),
    }
    for cause, part in causes.items():
        refused = ask(http, protocol, part)
        assert refused.status_code == 400
        assert cause in refused.text
        noted = ask(http, protocol, part, is_old=True)
        assert noted.headers["x-raygate-dropped"].endswith(("[0].content[0]", "[0].parts[0]"))
        assert "[Left out" in prompts.pop()


def test_a_tools_pdf_is_read_and_its_scan_is_noted(http, report, prompts):
    def exchanges(pdf):
        result = {"type": "tool_result", "tool_use_id": "c", "content": [file_part("anthropic", pdf)]}
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "read", "input": {}}]}
        yield "anthropic", {"max_tokens": 9, "messages": [call, {"role": "user", "content": [result]}]}
        response = {"name": "read", "response": {}, "parts": [file_part("gemini", pdf)]}
        call = {"role": "model", "parts": [{"functionCall": {"name": "read"}}]}
        yield "gemini", {"contents": [call, {"role": "user", "parts": [{"functionResponse": response}]}]}
        output = {"type": "function_call_output", "call_id": "c", "output": [file_part("responses", pdf)]}
        yield "responses", {"input": [{"type": "function_call", "call_id": "c", "name": "r", "arguments": ""}, output]}

    for pdf, expected in [(report, PAGE_3), (scanned(report), "[Left out")]:
        for protocol, request in exchanges(pdf):
            assert send(http, protocol, "scripted", request).status_code == 200
            assert expected in prompts.pop()


def test_a_scanned_page_among_typed_ones_is_named(http, report, prompts):
    reply = ask(http, "chat", file_part("chat", joined(report, scanned(from_chromium("<p>Signed")))))
    assert reply.headers["x-raygate-dropped"] == "messages[0].content[0].pages[4]"
    assert "[Page 5 of 5]\n[Left out" in prompts.pop()


@each_protocol
def test_pictures_of_pages_stand_between_their_marks(protocol, report):
    operation = operation_named(protocol)
    fields = asking_about(protocol, file_part(protocol, report)) | {"model": "m"}
    (found,) = file_parts(fields, operation.input_param)
    parts = found.as_pieces(["[Page 1]", picture("red", format="JPEG"), "[End]"])
    conversation = read_conversation(operation, with_parts(fields, {found.path: lambda _: parts}))
    (image,) = images_in(conversation.input)
    assert conversation.input.messages[0].mixed[:2] == ("[Page 1]", image)
    assert not conversation.dropped


def test_a_resent_pdf_is_parsed_once_and_keeps_its_prefix(http, report, prompts, monkeypatch):
    calls = []
    run = Sandbox.run
    monkeypatch.setattr(Sandbox, "run", lambda *arguments, files: calls.append(1) or run(*arguments))
    part = file_part("chat", report + b"\n")
    ask(http, "chat", part)
    ask(http, "chat", part, is_old=True)
    assert len(calls) == 1
    assert prompts[1].startswith(prompts[0])


def test_a_pdf_past_its_time_is_refused_and_harms_no_other(server, http, report):
    server.configure(limits={"pdf_s": 0.05})
    assert "pdf_s" in ask(http, "chat", file_part("chat", joined(*[from_chromium("word " * 900)] * 200))).text
    server.configure()
    assert ask(http, "chat", file_part("chat", report)).status_code == 200


def test_stored_responses_and_counts_have_the_pdf(http, sdk, claude, report, prompts):
    uploaded = claude.beta.files.upload(file=("a.pdf", report, "application/pdf"))
    assert uploaded.size_bytes == len(report)
    first = ask(http, "responses", file_part("responses", id=uploaded.id)).json()
    sdk.responses.create(model="scripted", input="And?", previous_response_id=first["id"])
    assert PAGE_3 in prompts.pop()
    messages = asking_about("anthropic", file_part("anthropic", id=uploaded.id))["messages"]
    count = claude.messages.count_tokens(model="scripted", messages=messages).input_tokens
    assert count == first["usage"]["input_tokens"]
    assert http.post("/tokenize", json={"model": "scripted", "messages": messages}).json()["count"] == count


@each_protocol
def test_a_text_file_is_read_as_windows_saves_it(http, protocol, prompts):
    ask(http, protocol, file_part(protocol, id=upload(http, "notes.txt", "Grüße".encode("utf-16"))))
    assert "notes.txt\nGrüße" in prompts.pop()


@each_protocol
@pytest.mark.parametrize("upstream", NAMES)
def test_an_upstream_gets_the_content_and_never_the_id(http, mock, protocol, upstream, report):
    for name, data in [("a.pdf", report), ("a.png", picture("red"))]:
        id = upload(http, name, data)
        assert ask(http, protocol, file_part(protocol, id=id), upstream).status_code == 200
        sent = mock.received[upstream].pop().body
        assert base64.b64encode(data) in sent
        assert id.encode() not in sent
    assert ask(http, protocol, file_part(protocol, id=MISSING), upstream).status_code == 400
    assert not mock.received[upstream]


def test_an_upstreams_own_id_stays(http, mock):
    ask(http, "responses", file_part("responses", id="file-AbC"), "responses")
    assert b"file-AbC" in mock.received["responses"].pop().body


@each_protocol
def test_an_upstream_that_takes_no_pdfs_gets_the_text(http, mock, protocol, report):
    assert ask(http, protocol, file_part(protocol, report), "plain").status_code == 200
    assert b"Marzipan" in mock.received["chat"].pop().body


def test_a_key_cannot_use_anothers_file(server, http, mock, report):
    server.configure(keys=[key("ada"), key("bob")])
    http.headers.update(bearer("ada"))
    part = file_part("chat", id=upload(http, "a.pdf", report))
    assert ask(http, "chat", part).status_code == 200
    http.headers.update(bearer("bob"))
    assert ask(http, "chat", part).json()["error"]["code"] == "file_not_found"
    assert ask(http, "chat", part, "azure").json()["error"]["code"] == "unknown_upstream_id"
    assert not mock.received["chat"]


@each_protocol
def test_a_guard_reads_a_pdf_before_any_model(server, http, mock, protocol, report, prompts):
    server.configure(guards=[{"name": "pii", "url": f"{mock.url('guard')}/check"}])
    private = file_part(protocol, from_chromium(f"<p>Write to {ADDRESS} today."))
    ask(http, protocol, private)
    assert "Write to [EMAIL] today." in prompts.pop()

    ask(http, protocol, private, protocol)
    sent = mock.received[protocol].pop().body
    assert b"Write to [EMAIL] today." in sent
    assert b"JVBER" not in sent

    ask(http, protocol, file_part(protocol, report), protocol)
    sent = mock.received[protocol].pop().body
    assert "Marzipan" in read(pdf_in(sent), 9, 0, 0).pages[2].text
    assert b"Marzipan" not in sent

    assert ask(http, protocol, file_part(protocol, with_password(REPORT)), protocol).status_code == 400
    assert not mock.received[protocol]


def test_a_guard_reads_comments(server, http, mock, report):
    server.configure(guards=[{"name": "pii", "url": f"{mock.url('guard')}/check"}])
    ask(http, "chat", file_part("chat", with_comment("It is due.")), "chat")
    assert "It is due." in read(pdf_in(mock.received["chat"].pop().body), 9, 0, 0).pages[0].text

    private = with_comment(f"Ask {ADDRESS} today.")
    ask(http, "chat", file_part("chat", private), "chat")
    sent = mock.received["chat"].pop().body
    assert b"Ask [EMAIL] today." in sent
    assert b"JVBER" not in sent

    refused = ask(http, "chat", file_part("chat", joined(private, scanned(report))), "chat")
    assert "a guard has changed" in refused.json()["error"]["message"]


@pytest.mark.parametrize(
    "html",
    [
        f'<a href="mailto:{ADDRESS}">Write to us.</a>',
        f"<title>For {ADDRESS} only</title><p>Write to us.",
        f'<p>Write to us.<svg role="img" aria-label="{ADDRESS}" width="9" height="9"><circle r="9"/></svg>',
    ],
)
def test_what_no_guard_has_read_stays_behind(server, http, mock, html):
    server.configure(guards=[{"name": "pii", "url": f"{mock.url('guard')}/check"}])
    pdf = with_attachment(from_chromium(html))
    assert ADDRESS.encode() in pdf
    reply = ask(http, "chat", file_part("chat", pdf), "chat")
    assert reply.headers["x-raygate-dropped"] == "messages[0].content[0].attachments"
    sent = pdf_in(mock.received["chat"].pop().body)
    assert ADDRESS.encode() not in sent
    assert read(sent, 9, 0, 0) == Pdf([Page("Write to us.")])


def test_a_pdfs_attachments_are_named(http, report, prompts):
    reply = ask(http, "chat", file_part("chat", with_attachment(report)))
    assert reply.headers["x-raygate-dropped"] == "messages[0].content[0].attachments"
    assert "[Left out: the files" in prompts.pop()


def test_a_part_need_not_stand_in_a_list(server, http, mock, report, prompts):
    server.configure(guards=[{"name": "pii", "url": f"{mock.url('guard')}/check"}])
    request = {"contents": {"parts": file_part("gemini", report)}}
    assert send(http, "gemini", "gemini", request).status_code == 200
    assert send(http, "gemini", "scripted", request).status_code == 200
    assert PAGE_3 in prompts.pop()
