"""What an operator relies on: revoked keys, secrets in files, the status, the log's cause, and draining."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from deployments.cli.commands.status import as_text
from tests.support.keys import bearer, key
from tests.support.protocols import NAMES, ask, failure_after
from tests.support.scripted import script
from tests.support.server import eventually
from tests.support.upstream_replies import reply


def statuses(http, path, *names):
    return [http.get(path, headers=bearer(name)).status_code for name in names]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ({"keys": [key("ann"), key("cy")], "aliases": {"a": "nobody"}}, [200, 401, 401]),
        ({"keys": [key("ann", modles=[])]}, [200, 401, 401]),
        ({"keys": [key("cy") | {"name": "ann"}, 7]}, [401, 401, 401]),
        ({"keys": None}, [401, 401, 401]),
        ({"kyes": [key("ann")]}, [200, 200, 401]),
    ],
)
def test_a_refused_edit_still_revokes_and_grants_nothing(server, http, edit, expected):
    server.configure(keys=[key("ann"), key("bob")])
    server.run(server.service.configure(server.user_config | edit))
    assert server.service.catalog.config_error
    assert statuses(http, "/v1/models", "ann", "bob", "cy") == expected


def test_an_upstreams_key_follows_its_file(server, http, mock, tmp_path):
    cloud = server.user_config["upstreams"]["cloud"] | {"api_key_file": str(path := tmp_path / "key")}
    server.run(server.service.configure({"upstreams": {"cloud": cloud}}))
    assert f"api_key_file: {path} cannot be read" in server.service.catalog.config_error
    path.write_bytes(b"\xef\xbb\xbffirst\r\n")
    server.configure(upstreams={"cloud": cloud})
    mock.answer("cloud", reply("chat")[1])

    def sent():
        assert ask(http, "chat", "cloud").status_code == 200
        return mock.received["cloud"][-1].headers["authorization"]

    assert sent() == "Bearer first"
    path.write_text("second")
    eventually(lambda: sent() == "Bearer second", period=0.3)


def test_the_status_needs_an_admin_key_or_a_loopback_address(server, http, monkeypatch):
    assert http.get("/admin/status").status_code == 200
    monkeypatch.setattr(server.replicas, "http_host", "0.0.0.0")
    assert http.get("/admin/status").status_code == 403
    server.configure(keys=[key("ann", admin=True), key("bob")])
    assert statuses(http, "/admin/status", "ann", "bob", "cy") == [200, 403, 401]


def test_the_status_and_the_log_give_a_failures_cause_but_no_prompt(server, http, sdk, mock):
    mock.answer("cloud", {"error": {"message": "I choked on zebra"}}, status=500)
    failures = [ask(http, "chat", "cloud", "zebra"), ask(http, "chat", "scripted", script("zebra", then="raise"))]
    causes = [server.logged(each.headers["request-id"])["cause"] for each in failures]
    assert causes == [
        "The upstream failed with status 500.",
        "The gateway failed on this request: a replica raised RuntimeError. Its log has more.",
    ]
    with sdk.completions.create(model="scripted", prompt=script("a", then="hang"), stream=True):
        status = http.get("/admin/status").json()
    (model,), (upstream,) = status["models"], status["upstreams"]
    assert (model["state"], model["replicas"], model["requests"], upstream["state"]) == ("ready", 1, 1, "resting")
    assert [each["last_failure"]["cause"] for each in (upstream, model)] == causes
    assert f"cloud last failed 5 min ago: {causes[0]}" in as_text(status, time.time() + 300)
    pool = server.service.catalog.upstreams.named["cloud"].pool
    pool.succeeded(*pool.backends, time.time())


def test_the_log_is_kept_in_its_folder_until_it_expires(server, http, tmp_path):
    old, recent, foreign = (tmp_path / name for name in ("requests_a.jsonl.1", "requests_b.jsonl", "notes.jsonl"))
    for file, age_s in [(old, 200), (recent, 50), (foreign, 200)]:
        file.touch()
        os.utime(file, (time.time() - age_s,) * 2)
    server.configure(request_log={"folder": str(tmp_path), "ttl_s": 100})
    entry = server.logged(http.post("/v1/chat/completions", json={"model": 5}).headers["request-id"])
    assert entry["id"] in (tmp_path / "requests_only.jsonl").read_text()
    assert (entry["cause"], [each.exists() for each in (old, recent, foreign)]) == (
        "The request's 'model' was refused.",
        [False, True, True],
    )


def test_draining_refuses_new_requests_and_then_fails_each_stream_in_its_protocol(server, http, monkeypatch):
    async def drain(**options):
        return await server.service.drain(**options)

    monkeypatch.setattr(server.service.pipeline, "_is_draining", False)
    with ThreadPoolExecutor(len(NAMES)) as pool:
        streams = [pool.submit(ask, http, name, "scripted", script("so far", then="hang"), True) for name in NAMES]
        eventually(lambda: server.run(server.handles["scripted"].target.probe())["running"] == len(NAMES))
        assert server.run(drain()) == len(NAMES)
        refused = ask(http, "anthropic", "scripted")
        assert (refused.status_code, refused.json()["type"], http.get("/health").status_code) == (503, "error", 503)
        assert not any(each.done() for each in streams)
        server.run(drain(fail_streams=True))
    for name, stream in zip(NAMES, streams, strict=True):
        assert failure_after("far", name, stream.result().text) == "The gateway is shutting down."
