"""Stored keys, single sign-on, Python callers and a Serve application as a guard, on real Ray."""

import asyncio
import getpass
import json

import httpx
import pytest
from ray import serve

from deployments.client import AsyncClient, Client
from gateway import GatewayError
from tests.support.oidc import Provider
from tests.support.replies import user
from tests.support.server import eventually

TEAMS = [{"name": "data", "models": ["cloud"], "requests_per_minute": 3, "budget": {"tokens": 10**6, "per": "month"}}]


def statuses_for(server, secret):
    """Ask on new connections, so that both ingresses answer."""
    headers = {"authorization": f"Bearer {secret}"}
    return {httpx.get(f"{server.url}/v1/models", headers=headers, trust_env=False).status_code for _ in range(12)}


def json_of(server, *words):
    done = server.command(*words, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_command_manages_a_key_that_a_python_job_is_billed_to(server, set_user_config):
    set_user_config(teams=TEAMS)
    old = json_of(server, "keys", "create", "job", "--team", "data", "--budget", "{tokens: 9000, per: day}")["key"]
    eventually(lambda: statuses_for(server, old) == {200})

    client = Client(api_key=old)
    assert client.chat(model="cloud", messages=user("Hi"))["choices"]
    assert list(client.chat_stream(model="cloud", messages=user("Hi")))
    assert [model["id"] for model in client.models()["data"]] == ["cloud", "far"]
    with pytest.raises(GatewayError, match="does not exist"):
        asyncio.run(AsyncClient(api_key=old).chat(model="first", messages=user("Hi")))
    with pytest.raises(GatewayError, match="team 'data' has reached"):
        client.chat(model="cloud", messages=user("Hi"))
    eventually(lambda: [use["left_tokens"] for use in client.usage()["budgets"]] == [9000 - 240, 10**6 - 240])
    assert "999,760 tokens" in server.command("usage", "--by", "team", "--team", "data").stdout

    new = json_of(server, "keys", "rotate", "job", "--grace", "1h")["key"]
    set_user_config(teams=TEAMS, aliases={})
    eventually(lambda: statuses_for(server, new) == statuses_for(server, old) == {200})
    assert "job" in server.command("keys", "list").stdout
    assert "config file" in server.command("keys", "revoke", "ann").stderr

    assert "is revoked" in server.command("keys", "revoke", "job").stdout
    eventually(lambda: statuses_for(server, new) == {401})
    with pytest.raises(GatewayError, match="not valid"):
        list(client.chat_stream(model="cloud", messages=user("Hi")))
    changes = json_of(server, "keys", "history", "job")
    assert [change["action"] for change in changes] == ["revoke", "rotate", "create"]
    assert changes[0]["by"].startswith(f"{getpass.getuser()} on ")
    assert old not in server.all_logs()
    assert new not in server.all_logs()


def test_a_token_gets_in_at_every_ingress_and_from_python(server, set_user_config):
    with Provider() as provider:
        set_user_config(teams=[{"name": "search"}], jwt={"issuer": provider.url, "audience": "raygate"})
        token = provider.token("ada", groups=["search"])

        eventually(lambda: statuses_for(server, token) == {200})
        assert Client(api_key=token).chat(model="cloud", messages=user("Hi"))["choices"]
        assert token not in server.all_logs()


def test_the_example_guard_redacts_while_its_application_runs(server, set_user_config, as_, mock):
    def ask(text="I am ada@example.com."):
        return as_("ann").post("/v1/chat/completions", json={"model": "cloud", "messages": user(text)})

    set_user_config(guards=[{"name": "emails", "app": "redact-emails", "timeout_s": 3}])
    eventually(lambda: {ask().status_code for _ in range(8)} == {503})

    server.run_example("guard.py")
    try:
        eventually(lambda: {ask().status_code for _ in range(8)} == {200})
        assert mock.received["cloud"][-1].json["messages"] == user("I am [EMAIL].")
        assert ask("word " * 1_000_000 + "ada@example.com").status_code == 200
        assert mock.received["cloud"][-1].json["messages"][0]["content"].endswith("word [EMAIL]")
    finally:
        serve.delete("redact-emails")
    assert ask().status_code == 503
    assert "ada@example.com" not in server.all_logs()
