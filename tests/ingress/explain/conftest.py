"""A gateway in this process, with two scripted models that share a tokenizer, and an upstream of each protocol."""

import json
import uuid

import pytest

from tests.ingress.guards.conftest import redact
from tests.support.in_process import InProcessGateway
from tests.support.keys import bearer, key
from tests.support.protocols import NAMES
from tests.support.relaying import UPSTREAM_PROTOCOLS
from tests.support.scripted_models import scripted_models, write_scripted_models
from tests.support.upstream_replies import MODEL, reply, stream

AGENT = "scripted-agent"
KEYS = [key("root", admin=True), key("ada", capture=True), key("bob")]


def answering(protocol):
    def answer(received):
        if "alt=sse" in received.path or received.json.get("stream"):
            return [stream(protocol)], 200
        return [reply(protocol)[1] | {"id": f"resp_{uuid.uuid4().hex}"}], 200

    return answer


@pytest.fixture(scope="package")
def server(tmp_path_factory, running_mock):
    folder = tmp_path_factory.mktemp("explain")
    write_scripted_models(folder)
    agent, plain = scripted_models(folder)
    short = agent | {"name": "scripted-short", "engine": {"max_model_len": 200}}
    upstreams = {
        name: {"protocol": UPSTREAM_PROTOCOLS[name], "base_url": running_mock.url(name), "model": MODEL, "rest_s": 0}
        for name in NAMES
    }
    with InProcessGateway([agent, plain, short], {"upstreams": upstreams, "keys": KEYS}, folder) as server:
        yield server


@pytest.fixture(autouse=True)
def empty_store(server, mock, tmp_path):
    for name in NAMES:
        mock.answer_with(name, answering(name))
    mock.answer_with("guard", redact)
    accounting = server.service.accounting
    server.run(accounting.recorder.flush())
    server.run(accounting.captures.flush())
    server.user_config["store"] = {"url": f"sqlite:///{tmp_path}/store.db"}
    server.configure()


def chat(http, name, model, messages, id=None, **fields):
    """Send a chat as that key, and return the request's id."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    id = id or uuid.uuid4().hex
    body = {"model": model, "messages": messages, **fields}
    http.post("/v1/chat/completions", json=body, headers=bearer(name) | {"x-request-id": id})
    return id


def admin(http, path, **query):
    response = http.get(f"/admin/{path}", params=query, headers=bearer("root"))
    assert response.status_code == 200, response.text
    return response.json()


def captured(http, name="root", **query):
    response = http.get("/v1/captures", params=query, headers=bearer(name))
    assert response.status_code == 200, response.text
    return [json.loads(line) for line in response.content.splitlines()]
