"""A gateway in this process, with a text model, an upstream of each protocol, and one that takes no PDFs."""

import pytest

from tests.ingress.guards.conftest import answering, redact
from tests.support.in_process import InProcessGateway
from tests.support.protocols import NAMES
from tests.support.relaying import UPSTREAM_PROTOCOLS
from tests.support.tiny_model import SMOL
from tests.support.upstream_replies import MODEL


@pytest.fixture(scope="package")
def server(tmp_path_factory, running_mock):
    models = [{"name": "scripted", "source": SMOL, "device": "cpu", "engine": {"max_model_len": 8192}}]
    upstreams = {
        name: {"protocol": UPSTREAM_PROTOCOLS[name], "base_url": running_mock.url(name), "model": MODEL}
        for name in NAMES
    }
    upstreams["plain"] = upstreams["chat"] | {"provider": "vllm"}
    upstreams["azure"] = upstreams["chat"] | {"provider": "azure"}
    with InProcessGateway(models, {"upstreams": upstreams}, tmp_path_factory.mktemp("documents")) as server:
        yield server


@pytest.fixture(autouse=True)
def upstreams(server, mock):
    for name in NAMES:
        mock.answer_with(name, answering(name))
    mock.answer_with("guard", redact)
    server.configure()


@pytest.fixture
def prompts(server, monkeypatch):
    """The text of each prompt that the engine has got."""
    llm = server.handles["scripted"].target._engine._llm
    generate = llm.generate
    seen = []

    def note(prompt, *arguments, **options):
        seen.append(llm._tokenizer.decode(prompt["prompt_token_ids"]))
        return generate(prompt, *arguments, **options)

    monkeypatch.setattr(llm, "generate", note)
    return seen
