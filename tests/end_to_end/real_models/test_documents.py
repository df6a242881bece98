"""Granite answers a question about page 3 of a PDF through each maker's SDK, and SmolVLM reads a scan."""

import base64

import pytest
from google.genai import types

from tests.support.pdfs import BREAK, REPORT, file_part, from_chromium, from_libreoffice, scanned
from tests.support.pictures import picture
from tests.support.server import Server, connected, example_models, short_config

QUESTION = "What is the name of the cat on page 3?"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (vision,) = example_models("vision")
    config = short_config(*example_models("tools"), vision | {"name": "vision"})
    with connected(Server(config, tmp_path_factory.mktemp("documents"))) as server:
        yield server


def chat(sdk, model, part, question):
    messages = [{"role": "user", "content": [part, {"type": "text", "text": question}]}]
    reply = sdk.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=30)
    return reply.choices[0].message.content


def test_openai_chat(sdk):
    assert "Marzipan" in chat(sdk, "chat", file_part("chat", from_libreoffice(REPORT)), QUESTION)


def test_openai_responses_and_the_next_turns_cache(sdk):
    file = sdk.files.create(file=("report.pdf", from_chromium(REPORT)), purpose="user_data")
    content = [{"type": "input_file", "file_id": file.id}, {"type": "input_text", "text": QUESTION}]
    request = {"model": "chat", "temperature": 0, "max_output_tokens": 30}
    first = sdk.responses.create(input=[{"role": "user", "content": content}], **request)
    assert "Marzipan" in first.output_text
    second = sdk.responses.create(input="When does the ferry leave?", previous_response_id=first.id, **request)
    assert "noon" in second.output_text
    assert second.usage.input_tokens_details.cached_tokens > 0


def test_anthropic(claude):
    content = [file_part("anthropic", from_chromium(REPORT)), {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": content}]
    reply = claude.messages.create(model="chat", messages=messages, max_tokens=30, extra_body={"temperature": 0})
    assert "Marzipan" in reply.content[0].text


def test_gemini(gemini):
    pdf = types.Part.from_bytes(data=from_libreoffice(REPORT), mime_type="application/pdf")
    config = {"temperature": 0, "max_output_tokens": 30}
    assert "Marzipan" in gemini.models.generate_content(model="chat", contents=[pdf, QUESTION], config=config).text


def test_a_vision_model_reads_a_scan(sdk):
    scan = scanned(from_chromium('<p style="font: 110px sans-serif">HARBOUR CLOSED</p>'))
    assert "harbour" in chat(sdk, "vision", file_part("chat", scan), "Which word comes before CLOSED?").lower()


def test_a_request_and_its_count_have_only_the_figures_that_fit_the_window(http):
    images = [picture(colour, (400, 300)) for colour in ("red", "green", "blue", "yellow")]
    pages = [f'A flag.</p><img src="data:image/png;base64,{base64.b64encode(image).decode()}">' for image in images]
    files = [file_part("chat", from_chromium(BREAK.join(half))) for half in (pages[:2], pages[2:])]
    messages = [{"role": "user", "content": files}]
    request = {"model": "vision", "messages": messages}
    reply = http.post("/v1/chat/completions", json=request | {"max_tokens": 1})
    assert reply.headers["x-raygate-dropped"] == "messages[0].content[0].pictures, messages[0].content[1].pictures"
    assert http.post("/tokenize", json=request).json()["count"] == reply.json()["usage"]["prompt_tokens"]
