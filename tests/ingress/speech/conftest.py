"""A gateway in this process, with a scripted Whisper and an upstream."""

import pytest

from tests.support.in_process import InProcessGateway
from tests.support.server import eventually
from tests.support.speech import WHISPER


@pytest.fixture(scope="package")
def server(tmp_path_factory, running_mock):
    models = [{"name": "whisper", "source": WHISPER, "device": "cpu", "engine": {"max_model_len": 448}}]
    cloud = {"protocol": "openai-chat", "base_url": running_mock.url("cloud"), "model": "their-model", "rest_s": 0}
    with InProcessGateway(models, {"upstreams": {"cloud": cloud}}, tmp_path_factory.mktemp("speech")) as server:
        yield server


@pytest.fixture(autouse=True)
def leaves_nothing_open(server, mock):
    server.configure()
    yield
    eventually(lambda: not any(server.run(server.service.open_entries()).values()), timeout=10)


@pytest.fixture
def post(http):
    def send(file, model="whisper", headers=None, **fields):
        files = {"file": ("a.wav", file)}
        return http.post("/v1/audio/transcriptions", files=files, data={"model": model, **fields}, headers=headers)

    return send


@pytest.fixture
def jobs(server, monkeypatch):
    """The decoder's prompt of each call that the engine has got."""
    llm = server.handles["whisper"].target._engine._llm
    generate = llm.generate
    seen = []

    def note(prompt, *arguments, **options):
        seen.append(llm._tokenizer.backend_tokenizer.decode(prompt["decoder_prompt"]["prompt_token_ids"], False))
        return generate(prompt, *arguments, **options)

    monkeypatch.setattr(llm, "generate", note)
    return seen
