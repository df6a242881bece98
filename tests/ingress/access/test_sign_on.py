import subprocess
import sys
import time

import anthropic
import jwt
import openai
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from google import genai

from deployments.ingress.catalog import issuer
from gateway.access.tokens import SigningKeys, claimed_identity
from gateway.config.sign_on import JwtConfig
from tests.ingress.access.conftest import OPS, message_of
from tests.support.oidc import Provider
from tests.support.server import eventually

TEAMS = [{"name": "search", "models": "cloud"}, {"name": "ads", "groups": ["/marketing"]}]
OTHER_KEY = rsa.generate_private_key(65537, 2048)


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture
def with_jwt(start, provider):
    return lambda **config: start(**{"jwt": {"issuer": provider.url, "audience": "raygate"}, "teams": TEAMS} | config)


def claims_of(token):
    return jwt.decode(token, options={"verify_signature": False})


def test_a_token_is_taken_wherever_a_key_is_and_its_claim_picks_the_team(with_jwt, provider):
    gateway = with_jwt()
    token = provider.token("ada", groups=["staff", "/marketing", "search"])
    messages = [{"role": "user", "content": "write 5"}]

    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=token) as sdk:
        sdk.chat.completions.create(model="cloud", messages=messages)
    with anthropic.Anthropic(base_url=gateway.url, api_key=token) as claude:
        claude.messages.create(model="cloud", messages=messages, max_tokens=9)
    with genai.Client(api_key=token, http_options={"base_url": gateway.url}) as gemini:
        gemini.models.generate_content(model="cloud", contents="write 5")
    assert gateway.chat(token, model="other").status_code == 404
    assert gateway.chat(provider.token("bob", groups="/marketing"), model="other").status_code == 200
    assert gateway.send(token, "GET", "/admin/keys").status_code == 403

    eventually(lambda: not gateway.service.accounting.running)
    rows = [(row["key"], row["team"], row["requests"]) for row in gateway.usage(by="key,team")["rows"]]
    assert rows == [("jwt:ada", "search", 4), ("jwt:bob", "ads", 1)]


def test_jwt_closes_a_gateway_to_every_other_token(with_jwt, provider):
    gateway = with_jwt(keys=...)
    good = provider.token("ada", groups=["search"])
    claims = claims_of(good)
    header, _, signature = good.split(".")
    edited = jwt.encode(claims | {"sub": "bob"}, None, "none").split(".")[1]
    with Provider() as stranger:
        foreign = stranger.token("ada", groups=["search"])

    assert gateway.status_for(good) == 200
    for token, problem in [
        (None, "needs an API key"),
        (provider.token("ada", "another-application", groups=["search"]), "another audience"),
        (provider.token("ada", groups=["ads", "Search"]), "no team"),
        (provider.token("ada"), "no team"),
        (foreign, "another issuer"),
        (jwt.encode(claims, None, "none"), "not signed"),
        (jwt.encode(claims, "a" * 32, "HS256"), "not signed"),
        (jwt.encode(claims, OTHER_KEY, "RS256", jwt.get_unverified_header(good)), "not signed"),
        (f"{header}.{edited}.{signature}", "not signed"),
        (good.removesuffix(signature), "not signed"),
        (jwt.encode({name: claims[name] for name in claims if name != "exp"}, OTHER_KEY, "RS256"), "lacks"),
        ("a.b.c", "cannot be read"),
    ]:
        response = gateway.chat(token)
        assert response.status_code == 401
        assert problem in message_of(response)


def test_a_token_that_was_admitted_stops_when_it_expires_also_on_an_open_websocket(with_jwt, provider):
    provider.rotate_keys(token_life_s=4)
    gateway = with_jwt()
    token = provider.token("ada", groups=["search"])
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=token) as sdk, sdk.responses.connect() as socket:
        eventually(lambda: gateway.status_for(token) == 401)

        socket.send({"type": "response.create", "model": "cloud", "input": "write 5"})
        assert "has expired" in socket.recv().error.message
    assert time.time() >= claims_of(token)["exp"]


def test_what_is_stored_follows_the_issuer_and_the_subject(with_jwt, provider):
    gateway = with_jwt()
    first = provider.token("ada", groups=["search"])
    path = "/v1/conversations/" + gateway.send(first, "POST", "/v1/conversations", {}).json()["id"]
    gateway.chat(first)

    assert gateway.send(provider.token("ada", groups=["/marketing"]), "GET", path).status_code == 200
    assert gateway.send(provider.token("bob", groups=["search"]), "GET", path).status_code == 404
    assert gateway.send(gateway.create("ada"), "GET", path).status_code == 404
    with Provider() as successor:
        gateway.configure(jwt={"issuer": successor.url, "audience": "raygate"})
        namesake = successor.token("ada", groups=["search"])
        assert gateway.send(namesake, "GET", path).status_code == 404
        assert gateway.usage(namesake, "/v1/usage")["rows"] == []
    assert gateway.status_for(first) == 401


def test_another_ingress_runs_a_subjects_batch_and_background_response_as_its_teams(with_jwt, provider):
    leaving = with_jwt()
    successor = with_jwt()
    token = provider.token("ada", groups=["search"])
    leaving.run(_hand_over(leaving))
    params = {"model": "cloud", "max_tokens": 9, "messages": [{"role": "user", "content": "write 5"}]}
    lines = [{"custom_id": "a", "params": params}, {"custom_id": "b", "params": params | {"model": "other"}}]

    batch = leaving.send(token, "POST", "/v1/messages/batches", {"requests": lines}).json()["id"]
    body = {"model": "cloud", "input": "write 5", "background": True}
    response = leaving.send(provider.token("bob", groups=["search"]), "POST", "/v1/responses", body).json()["id"]

    eventually(lambda: successor.send(token, "GET", f"/v1/messages/batches/{batch}").json()["ended_at"])
    counts = successor.send(token, "GET", f"/v1/messages/batches/{batch}").json()["request_counts"]
    assert [counts["succeeded"], counts["errored"]] == [1, 1]
    bob = provider.token("bob", groups=["search"])
    eventually(lambda: successor.send(bob, "GET", f"/v1/responses/{response}").json()["status"] == "completed")
    eventually(
        lambda: [row["key"] for row in successor.usage(by="key", team="search")["rows"]] == ["jwt:ada", "jwt:bob"]
    )


async def _hand_over(gateway):
    gateway.service.workers.hand_over()


def test_a_new_signing_key_works_at_once_and_the_withdrawn_one_stops(with_jwt, provider):
    gateway = with_jwt()
    old = provider.token("ada", groups=["search"])
    assert gateway.status_for(old) == 200

    provider.rotate_keys()

    assert gateway.status_for(provider.token("ada", groups=["search"])) == 200
    assert gateway.status_for(old) == 401


def test_a_withdrawn_key_stops_though_no_token_has_the_new_one(with_jwt, provider, monkeypatch):
    monkeypatch.setattr(issuer, "_PERIOD_S", 0.1)
    gateway = with_jwt()
    old = provider.token("ada", groups=["search"])
    assert gateway.status_for(old) == 200

    provider.rotate_keys()

    eventually(lambda: gateway.status_for(old) == 401)


def test_a_flood_of_unknown_signing_keys_causes_one_fetch(with_jwt, provider, monkeypatch):
    monkeypatch.setattr(issuer, "_ASKED_PAUSE_S", 3600)
    gateway = with_jwt()
    good = provider.token("ada", groups=["search"])
    assert gateway.status_for(good) == 200
    provider.paths.clear()

    for number in range(100):
        assert gateway.status_for(jwt.encode(claims_of(good), OTHER_KEY, "RS256", {"kid": str(number)})) == 401

    assert provider.paths.count("/jwks") == 1


def test_an_outage_of_the_issuer_stops_only_an_ingress_that_has_never_had_its_keys(with_jwt, provider, monkeypatch):
    monkeypatch.setattr(issuer, "_PERIOD_S", 0.1)
    monkeypatch.setattr(issuer, "_RETRY_S", 0.1)
    running = with_jwt()
    seen = provider.token("ada", groups=["search"])
    unseen = provider.token("bob", groups=["search"])
    assert running.status_for(seen) == 200

    provider.is_down = True
    new = with_jwt()
    eventually(lambda: "status 503" in running.send(OPS, "GET", "/admin/status").text)
    assert running.status_for(unseen) == 200
    assert new.status_for(seen) == 503

    provider.is_down = False
    eventually(lambda: new.status_for(seen) == 200)


@pytest.mark.parametrize(
    ("name", "claims"),
    [
        ("realm_access.roles", {"realm_access": {"roles": ["search", {}]}}),
        ("https://example.com/team", {"https://example.com/team": "search"}),
    ],
)
def test_other_issuers_shapes_are_read(name, claims):
    private = ec.generate_private_key(ec.SECP256R1())
    public = jwt.algorithms.ECAlgorithm.to_jwk(private.public_key(), as_dict=True)
    for_encryption = jwt.algorithms.RSAAlgorithm.to_jwk(OTHER_KEY.public_key(), as_dict=True) | {"use": "enc"}
    keys = SigningKeys({"keys": [{"kty": "novel"}, for_encryption, public]})
    claims |= {"iss": "https://a.example/", "aud": ["x", "raygate"], "sub": "a|1", "exp": time.time() + 9}
    token = jwt.encode(claims, private, "ES256")

    assert keys.have_signed(token)
    assert not keys.have_signed(jwt.encode(claims, OTHER_KEY, "RS256"))
    config = JwtConfig(issuer="https://a.example", audience="raygate", team_claim=name)
    assert claimed_identity(token, config).groups == {"search"}


def test_a_gateway_without_jwt_does_not_import_its_library():
    check = "import sys, deployments.ingress.service; sys.exit('jwt' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
