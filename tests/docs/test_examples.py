"""The manual's Python and curl examples run as they are written, apart from the port."""

import subprocess
from dataclasses import replace

import pytest

from tests.support import scripted
from tests.support.docs import examples_in
from tests.support.pdfs import REPORT, from_chromium
from tests.support.pictures import picture
from tests.support.scripted_speech import counting

REPLY = '{"city": "Paris"}'  # it also fits the example that sends a schema
PYTHON_EXAMPLES = [example for example in examples_in("python") if not example.needs_ray]
CURL_EXAMPLES = [example for example in examples_in("sh") if "curl " in example.text]
STRICT_CURL = """set -e; curl() { command curl --fail-with-body --silent --show-error --noproxy '*' "$@"; }\n"""


@pytest.fixture(autouse=True)
def every_model_replies(monkeypatch, mock):
    monkeypatch.setattr(scripted, "_UNSCRIPTED", scripted.script(REPLY))
    choice = {"index": 0, "message": {"role": "assistant", "content": REPLY}, "finish_reason": "stop"}
    mock.answer("docs", {"choices": [choice]})


def aimed_at(server, example):
    return replace(example, text=example.text.replace("http://127.0.0.1:8000", server.url))


@pytest.mark.parametrize("example", PYTHON_EXAMPLES, ids=str)
def test_a_python_example_prints_its_reply(example, server, capsys):
    aimed_at(server, example).run_as_python()

    output = capsys.readouterr().out
    assert "Paris" in output or "response.completed" in output


@pytest.mark.parametrize("example", CURL_EXAMPLES, ids=str)
def test_a_curl_example_succeeds(example, server, tmp_path):
    (tmp_path / "picture.png").write_bytes(picture("red"))
    if "report.pdf" in example.text:
        (tmp_path / "report.pdf").write_bytes(from_chromium(REPORT))
    (tmp_path / "meeting.wav").write_bytes(counting(2))
    script = STRICT_CURL + aimed_at(server, example).text

    result = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120)

    assert result.returncode == 0, result.stdout + result.stderr
    assert any(sign in result.stdout for sign in ("Paris", "relevance_score", "user_data", "-->"))
