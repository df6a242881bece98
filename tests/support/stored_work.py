"""Work that outlives its connection, on ingresses in this process that share one store."""

import anthropic
import openai
import pytest

from deployments.store import leases, objects, workers
from tests.support.in_process import InProcessGateway
from tests.support.keys import key, secret
from tests.support.server import eventually
from tests.support.tiny_model import SMOL
from tests.support.upstream_replies import MODEL

LEASE_S = 2.5
KEYS = [key("ada"), key("bob"), key("narrow", concurrent_requests=2), key("poor", tokens_per_minute=60)]


def sdk_for(server, name="ada"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=secret(name), max_retries=0, timeout=60)


def claude_for(server, name="ada"):
    return anthropic.Anthropic(base_url=server.url, api_key=secret(name), max_retries=0, timeout=60)


@pytest.fixture(scope="package")
def new_ingress(tmp_path_factory, running_mock):
    engine = {"max_model_len": 2048, "max_num_seqs": 32}
    models = [
        {"name": "scripted", "source": SMOL, "device": "cpu", "engine": engine},
        {"name": "embed", "source": SMOL, "device": "cpu", "task": "embed", "engine": engine},
    ]
    upstreams = {
        name: {"protocol": protocol, "base_url": running_mock.url(name), "model": MODEL}
        for name, protocol in [("cloud", "openai-chat"), ("direct", "openai-responses")]
    }

    def new(folder):
        config = {"upstreams": upstreams, "keys": KEYS, "store": {"url": f"sqlite:///{folder}/store.db"}}
        return InProcessGateway(models, config, tmp_path_factory.mktemp("ingress"))

    return new


@pytest.fixture(scope="package")
def server(new_ingress, tmp_path_factory):
    with new_ingress(tmp_path_factory.mktemp("store")) as server:
        yield server


@pytest.fixture
def short_leases(monkeypatch):
    for module in (leases, objects, workers):
        monkeypatch.setattr(module, "LEASE_S", LEASE_S)


@pytest.fixture
def sdk(server):
    with sdk_for(server) as client:
        yield client


@pytest.fixture
def claude(server):
    with claude_for(server) as client:
        yield client


@pytest.fixture(autouse=True)
def nothing_is_left(server):
    yield
    eventually(lambda: not any(server.run(server.service.open_entries()).values()), timeout=10)
    server.configure()
