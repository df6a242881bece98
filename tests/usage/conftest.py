"""Usage, budgets and the console, on ingresses in this process."""

import contextlib

import httpx
import pytest

from tests.support.in_process import InProcessGateway
from tests.support.keys import bearer, key
from tests.support.server import eventually
from tests.support.tiny_model import SMOL
from tests.support.upstream_replies import MODEL

PRICES = {"scripted": {"input": 1000, "output": 2000}, "cloud": {"input": 10, "cached_input": 1, "output": 100}}
KEYS = [key("ops", admin=True), key("ada"), key("bob")]


@pytest.fixture(scope="package")
def new_ingress(tmp_path_factory, running_mock):
    cloud = {"protocol": "openai-chat", "base_url": running_mock.url("cloud"), "model": MODEL, "rest_s": 0}

    def new(models=(), **settings):
        config = {"upstreams": {"cloud": cloud}, "keys": KEYS} | settings
        return InProcessGateway(list(models), config, tmp_path_factory.mktemp("ingress"))

    return new


@pytest.fixture(scope="package")
def shared_server(new_ingress):
    model = {"source": SMOL, "device": "cpu", "engine": {"max_model_len": 2048}}
    models = [model | {"name": "scripted"}, model | {"name": "embed", "task": "embed"}]
    with new_ingress(models, prices=PRICES, aliases={"mini": "scripted"}) as server:
        yield server


@pytest.fixture
def server(shared_server, tmp_path):
    """With an empty store."""
    shared_server.user_config["store"] = {"url": f"sqlite:///{tmp_path}/store.db"}
    shared_server.configure()
    yield shared_server
    eventually(
        lambda: not shared_server.service.accounting.running and not len(shared_server.service.accounting.recorder)
    )


@pytest.fixture
def as_(server):
    with contextlib.ExitStack() as clients:

        def client(name, at=server):
            options = {"base_url": at.url, "headers": bearer(name), "timeout": 60, "trust_env": False}
            return clients.enter_context(httpx.Client(**options))

        yield client


def rows_of(http, by="key", path="/admin/usage", **query):
    return http.get(path, params={"by": by, **query}).raise_for_status().json()["rows"]
