"""No web page can use a gateway that has no keys, and programs need no setting."""

import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import sync_playwright
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from gateway.config.reading import read_live_config
from gateway.errors import ConfigError
from tests.support.keys import bearer, key
from tests.support.replies import user
from tests.support.server import eventually
from tests.support.upstream_replies import reply

BODY = {"model": "up", "messages": user("Hi")}
EVIL = "https://evil.example"
FIREFOX = {"user-agent": "Mozilla/5.0 (X11; Linux x86_64) Gecko/20100101 Firefox/140.0", "accept-language": "en"}
NODE = {"user-agent": "node", "accept-language": "*", "sec-fetch-mode": "cors"}
ELECTRON = FIREFOX | {"sec-fetch-site": "cross-site", "sec-fetch-mode": "cors"}


@pytest.fixture
def configure(mock, only):
    mock.answer("up", reply("chat")[1])

    def with_settings(**config):
        only(config, provider="vllm", base_url=mock.url("up"))

    with_settings()
    return with_settings


def chat(http, headers):
    return http.post("/v1/chat/completions", json=BODY, headers=headers)


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "localhost:9999"},
        {"host": "LOCALHOST."},
        {"host": "[::1]:8000"},
        {"host": "0.0.0.0:8000"},
        {"host": "jump-host:8000"},
        {"host": "host.docker.internal:8000"},
        {"referer": "https://an-agent.example"},
        NODE,
        ELECTRON,
        FIREFOX | {"host": "localhost:9999", "origin": "http://localhost:9999"},
        FIREFOX | {"origin": "null", "sec-fetch-site": "same-origin"},
    ],
)
def test_programs_tunnels_and_the_console_need_no_setting(http, configure, headers):
    assert chat(http, headers).status_code == 200


@pytest.mark.parametrize(
    ("headers", "setting"),
    [
        ({"host": "evil.example:8000"}, "allowed_hosts"),
        ({"host": "localhost.evil.example"}, "allowed_hosts"),
        ({"host": "127.0.0.1.evil.example"}, "allowed_hosts"),
        ({"host": "evil.example", "origin": "http://evil.example"}, "allowed_hosts"),
        (FIREFOX | {"host": "neighbour:8000"}, "allowed_hosts"),
        ({"origin": EVIL, "content-type": "text/plain"}, "cors.origins"),
        ({"origin": "null"}, "cors.origins"),
        ({"origin": ""}, "cors.origins"),
        ({"host": "localhost:8000", "origin": "http://localhost:3000"}, "cors.origins"),
        ({"origin": "vscode-webview://1a2b"}, "cors.origins"),
        ({"sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors"}, "cors.origins"),
        ({"sec-fetch-site": "same-site", "sec-fetch-mode": "navigate"}, "cors.origins"),
        (FIREFOX | {"referer": f"{EVIL}/page"}, "cors.origins"),
    ],
)
def test_a_page_is_refused_on_every_kind_of_route_and_told_the_setting(http, mock, configure, headers, setting):
    answers = [chat(http, headers), http.options("/v1/messages", headers=headers)]
    answers += [http.get(path, headers=headers) for path in ("/v1/files", "/admin/status", "/health", "/nothing")]
    for answer in answers:
        assert answer.status_code == 403
        assert setting in answer.text
    assert not mock.received


def test_a_websocket_is_refused_after_rebinding(server, configure):
    with socket.create_connection(("127.0.0.1", server.port)) as rebound, pytest.raises(InvalidStatus) as raised:
        connect("ws://evil.example/v1/responses", sock=rebound, origin="http://evil.example")
    assert raised.value.response.status_code == 403


def test_what_the_config_lists_is_served(http, configure):
    origins = ["https://app.example", "vscode-webview://*", "file://"]
    configure(allowed_hosts=["GPU-box.local:8000"], cors={"origins": origins})
    assert chat(http, {"host": "gpu-box.local:80", "origin": "http://gpu-box.local:80"}).status_code == 200
    for origin in ("https://app.example", "vscode-webview://1a2b", "file://"):
        answer = chat(http, {"origin": origin})
        assert answer.status_code == 200
        assert answer.headers["access-control-allow-origin"] == origin
    assert chat(http, {"origin": EVIL}).status_code == 403


@pytest.mark.parametrize("bad", [{"allowed_hosts": ["*"]}, {"cors": {"origins": ["https://*"]}}])
def test_a_pattern_that_would_match_every_site_is_a_config_error(bad):
    with pytest.raises(ConfigError, match="each should be"):
        read_live_config(bad, [])


def test_on_a_network_any_name_serves_programs_and_no_page(http, server, configure, monkeypatch):
    monkeypatch.setattr(server.replicas, "http_host", "0.0.0.0")
    named = {"host": "raygate.team.svc:8000"}
    for program in ({}, NODE, {"user-agent": "Mozilla/5.0 (Windows NT 10.0) PowerShell/7.5.0"}):
        assert http.get("/v1/files", headers=named | program).status_code == 200
    for page in (FIREFOX, {"user-agent": "node", "accept-language": "*"}, {"origin": "http://raygate.team.svc:8000"}):
        assert http.get("/v1/files", headers=named | page).status_code == 403


def test_with_keys_the_key_decides(http, configure):
    configure(keys=[key("ada")])
    assert chat(http, {"host": "gateway.example", "origin": EVIL} | bearer("ada")).status_code == 200


class _Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()

    def log_message(self, *_):
        pass


_TRIES = """async ([url, body]) => {
    const chat = url + "/v1/chat/completions";
    const settled = (target) => new Promise((done) => { target.onload = target.onerror = target.onopen = done; });
    const added = (tag, values) => document.body.appendChild(Object.assign(document.createElement(tag), values));
    await fetch(chat, {method: "POST", body, mode: "no-cors"}).catch(() => {});
    await fetch(chat, {method: "POST", body, mode: "no-cors", referrerPolicy: "no-referrer"}).catch(() => {});
    await fetch(chat, {method: "POST", body, headers: {"content-type": "application/json"}}).catch(() => {});
    await settled(added("img", {src: url + "/v1/models", referrerPolicy: "no-referrer"}));
    await settled(added("script", {src: url + "/v1/files"}));
    const frame = added("iframe", {name: "frame"});
    added("form", {method: "POST", action: chat, enctype: "text/plain", target: "frame"}).submit();
    await settled(frame);
    await settled(new WebSocket(url.replace("http", "ws") + "/v1/responses"));
}"""


@pytest.fixture
def page():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("Chromium is not installed, so no real page was tried")
    with sync_playwright() as playwright:
        # Every name leads to this machine, as a rebinding DNS server makes its own do.
        browser = playwright.chromium.launch(executable_path=path, args=["--host-resolver-rules=MAP * 127.0.0.1"])
        yield browser.new_page()


def test_a_real_page_reaches_nothing(page, server, mock, configure, monkeypatch):
    ended = []
    monkeypatch.setattr(server.service.accounting.traffic, "record", ended.append)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Page) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        try:
            page.goto(f"http://localhost:{site.server_port}/")
            page.evaluate(_TRIES, [server.url, '{"model": "up", "messages": [{"role": "user", "content": "Hi"}]}'])
            eventually(lambda: len(ended) >= 7)
            assert {request.status for request in ended} == {403}
            assert not mock.received
            with page.expect_navigation() as followed:
                page.evaluate("url => { location = url; }", f"{server.url}/ui")
            assert followed.value.status == 200
        finally:
            site.shutdown()
    own = "body => fetch('/v1/chat/completions', {method: 'POST', body: JSON.stringify(body)}).then(r => r.status)"
    assert page.evaluate(own, BODY) == 200
    for listening_on in ("127.0.0.1", "0.0.0.0"):
        monkeypatch.setattr(server.replicas, "http_host", listening_on)
        page.goto(f"http://rebound.test:{server.port}/v1/files")
        disguised = "fetch('/v1/files', {headers: {'user-agent': 'curl', 'accept-language': ''}}).then(r => r.status)"
        assert page.evaluate(disguised) == 403
