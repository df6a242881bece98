"""A gateway in this process, with local models, an upstream of each protocol, and a guard at a URL."""

import uuid

import pytest

from examples.guard import EMAIL
from tests.support.in_process import InProcessGateway
from tests.support.keys import key
from tests.support.protocols import NAMES
from tests.support.relaying import UPSTREAM_PROTOCOLS
from tests.support.server import eventually
from tests.support.tiny_model import SMOL
from tests.support.upstream_replies import MODEL, reply, stream

ADDRESS = "ada@example.com"


def redact(received):
    texts = received.json["texts"]
    if any("forbidden" in text for text in texts):
        return [{"action": "BLOCKED", "blocked_reason": "That word is forbidden."}], 200
    return [{"action": "GUARDRAIL_INTERVENED", "texts": [EMAIL.sub("[EMAIL]", text) for text in texts]}], 200


def answering(protocol):
    def answer(received):
        if "count" in received.path or "input_tokens" in received.path:
            return [{"input_tokens": 5, "totalTokens": 5}], 200
        if "embeddings" in received.path:
            return [{"data": [{"index": 0, "embedding": [0.5]}]}], 200
        if "rerank" in received.path:
            return [{"results": [{"index": 0, "relevance_score": 0.5}]}], 200
        if "images" in received.path:
            return [{"created": 1, "data": [{"b64_json": "AA=="}]}], 200
        if "alt=sse" in received.path or received.json.get("stream"):
            return [stream(protocol, calls=[]).replace(b"resp_up", f"resp_{uuid.uuid4().hex}".encode())], 200
        return [reply(protocol, calls=[])[1] | {"id": f"resp_{uuid.uuid4().hex}"}], 200

    return answer


@pytest.fixture(scope="package")
def server(tmp_path_factory, running_mock):
    model = {"source": SMOL, "device": "cpu", "engine": {"max_model_len": 2048}}
    models = [model | {"name": "scripted"}, model | {"name": "embed", "task": "embed"}]
    upstreams = {
        name: {"protocol": UPSTREAM_PROTOCOLS[name], "base_url": running_mock.url(name), "model": MODEL, "rest_s": 0}
        for name in NAMES
    }
    with InProcessGateway(models, {"upstreams": upstreams}, tmp_path_factory.mktemp("guards")) as server:
        yield server


@pytest.fixture(autouse=True)
def guard(server, mock):
    """Call it to change the one guard's settings, or with `config` the gateway's."""

    def configure(config=None, **settings):
        target = {} if "app" in settings else {"url": f"{mock.url('guard')}/check"}
        server.configure(**{"guards": [{"name": "pii", **target, **settings}]} | (config or {}))

    for name in NAMES:
        mock.answer_with(name, answering(name))
    mock.answer_with("guard", redact)
    configure()
    yield configure
    eventually(lambda: not any(server.run(server.service.open_entries()).values()), timeout=10)


KEYS = [key("ada"), key("bob")]
