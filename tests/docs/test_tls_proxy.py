"""The manual's config for nginx works in real nginx, in front of a gateway."""

import asyncio
import json
import re
import shutil
import socket
import ssl
import subprocess
from types import SimpleNamespace

import anthropic
import httpx
import pytest
from websockets.asyncio.client import connect

from gateway.config.live import Limits
from tests.support.docs import examples_in
from tests.support.scripted import script
from tests.support.server import Process, eventually, free_port

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
(SITE,) = examples_in("nginx")
MAIN_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
    include site.conf;
}
"""


def write_certificate(folder):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
        " -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


def write_config(folder, port, gateway_url):
    site = SITE.text
    changes = {
        "listen 443": f"listen 127.0.0.1:{port}",
        "/etc/ssl/raygate": str(folder),
        "http://127.0.0.1:8000": gateway_url,
    }
    for shown, actual in changes.items():
        assert shown in site
        site = site.replace(shown, actual)
    (folder / "site.conf").write_text(site)
    (folder / "nginx.conf").write_text(MAIN_CONFIG)


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def proxy(server, tmp_path_factory):
    if NGINX is None:
        pytest.skip("nginx is not installed, so the manual's config for it was not tested")
    folder = tmp_path_factory.mktemp("nginx")
    port = free_port()
    write_certificate(folder)
    write_config(folder, port, server.url)
    with Process([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"], folder / "nginx.log") as nginx:
        nginx.wait_for(lambda: is_listening(port), timeout=30)
        yield SimpleNamespace(address=f"127.0.0.1:{port}", trust=ssl.create_default_context(cafile=folder / "cert.pem"))


@pytest.fixture
def https(proxy):
    with httpx.Client(base_url=f"https://{proxy.address}", verify=proxy.trust, trust_env=False, timeout=60) as client:
        yield client


def test_a_token_arrives_while_its_stream_is_open(https):
    request = {"model": "chat", "prompt": script("Paris", then="hang"), "stream": True}
    with https.stream("POST", "/v1/completions", json=request) as reply:
        first_event = next(reply.iter_lines())

    assert json.loads(first_event.removeprefix("data: "))["choices"][0]["text"] == "Paris"


def test_a_websocket_carries_a_response(proxy):
    request = {"type": "response.create", "model": "chat", "input": script("Paris"), "store": False}

    async def last_event():
        # The blocking client reads and writes one TLS socket from two threads, and has hung in its handshake.
        url = f"wss://{proxy.address}/v1/responses"
        async with asyncio.timeout(60), connect(url, ssl=proxy.trust, proxy=None, open_timeout=None) as connection:
            await connection.send(json.dumps(request))
            event = {}
            while event.get("type") not in ("response.completed", "response.failed", "error"):
                event = json.loads(await connection.recv())
            return event

    event = asyncio.run(last_event())
    assert event["response"]["output"][0]["content"][0]["text"] == "Paris"


def test_a_large_file_is_uploaded(https):
    content = b"x" * (Limits().body_bytes + 1)

    reply = https.post("/v1/files", files={"file": content}, data={"purpose": "batch"})

    assert reply.status_code == 200, reply.text
    assert reply.json()["bytes"] == len(content)


def test_the_proxy_admits_the_largest_file_that_the_gateway_does():
    mebibytes = int(re.search(r"client_max_body_size (\d+)m;", SITE.text)[1])
    assert mebibytes << 20 > Limits().file_bytes


def test_anthropics_sdk_fetches_a_batchs_results_through_the_proxy(proxy):
    url = f"https://{proxy.address}"
    transport = anthropic.DefaultHttpxClient(verify=proxy.trust, trust_env=False)
    params = {"model": "chat", "max_tokens": 20, "messages": [{"role": "user", "content": script("Paris")}]}
    with anthropic.Anthropic(base_url=url, api_key="unused", http_client=transport) as claude:
        batches = claude.messages.batches
        batch = batches.create(requests=[{"custom_id": "only", "params": params}])
        results_url = eventually(lambda: batches.retrieve(batch.id).results_url, timeout=60)
        (line,) = batches.results(batch.id)

    assert results_url == f"{url}/v1/messages/batches/{batch.id}/results"
    assert line.result.message.content[0].text == "Paris"
