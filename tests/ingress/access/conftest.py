"""Stored keys, teams and single sign-on, on ingresses in this process."""

import contextlib

import httpx
import pytest

from tests.support.in_process import InProcessGateway
from tests.support.keys import key, secret
from tests.support.metered_upstream import MeteredUpstream
from tests.support.upstream_replies import MODEL

OPS = secret("ops")


class Gateway(InProcessGateway):
    def __enter__(self):
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        return super().__enter__()

    def __exit__(self, *_):
        self.http.close()
        super().__exit__()

    def send(self, secret, method, path, body=None, **query):
        headers = {"authorization": f"Bearer {secret}"} if secret else {}
        return self.http.request(method, path, json=body, params=query, headers=headers)

    def create(self, name, **settings):
        return self.send(OPS, "POST", "/admin/keys", {"name": name, **settings}).raise_for_status().json()["key"]

    def status_for(self, secret):
        return self.send(secret, "GET", "/v1/models").status_code

    def chat(self, secret, text="write 10", model="cloud", **fields):
        body = {"model": model, "messages": [{"role": "user", "content": text}], **fields}
        return self.send(secret, "POST", "/v1/chat/completions", body)

    def usage(self, secret=OPS, path="/admin/usage", **query):
        return self.send(secret, "GET", path, **query).raise_for_status().json()


@pytest.fixture
def metered(mock):
    upstream = MeteredUpstream()
    mock.answer_with("cloud", upstream)
    return upstream


@pytest.fixture
def start(tmp_path_factory, tmp_path, mock, metered):
    """Each call starts another ingress on the same store. A setting that is `...` is left out."""
    cloud = {"protocol": "openai-chat", "base_url": mock.url("cloud"), "model": MODEL, "rest_s": 0}
    usual = {
        "upstreams": {"cloud": cloud, "other": cloud},
        "keys": [key("ops", admin=True)],
        "store": {"url": f"sqlite:///{tmp_path}/store.db"},
    }
    with contextlib.ExitStack() as gateways:

        def start(models=(), **settings):
            config = {name: value for name, value in (usual | settings).items() if value is not ...}
            return gateways.enter_context(Gateway(list(models), config, tmp_path_factory.mktemp("ingress")))

        yield start


def message_of(response):
    return response.json()["error"]["message"]
