import openai
import pytest

from tests.support.keys import bearer, key
from tests.support.replicas import alive
from tests.support.replies import user
from tests.support.server import ROOT

MODELS = ["chat", "org/tiny"]

KEYS = [key("ann"), key("bob"), key("cat", models=["org/tiny"])]


def completion(http, name, **fields):
    return http.post(
        "/v1/completions", json={"model": "tiny", "prompt": "a", "max_tokens": 1} | fields, headers=bearer(name)
    )


def test_models_lists_models_and_exact_aliases(sdk):
    assert {model.id for model in sdk.models.list()} == {*MODELS, "tiny", "gpt-4o-mini"}
    for name in ("org/tiny", "gpt-4o-mini", "claude-9"):
        assert sdk.models.retrieve(name).id == name


def test_unknown_model_is_a_404_everywhere(sdk, http):
    with pytest.raises(openai.NotFoundError) as raised:
        sdk.chat.completions.create(model="nope", messages=user("Hi"), stream=True)
    others = [http.get("/v1/models/nope"), http.get("/props?model=nope")]
    others.append(http.post("/tokenize", json={"model": "nope", "prompt": "a"}))
    assert {(each.status_code, each.json()["error"]["code"]) for each in others} == {(404, raised.value.code)}
    assert raised.value.code == "model_not_found"


def test_tokenize_and_detokenize(http, sdk, smol):
    text = "<|im_start|>한글 🦙"
    for request in ({"model": "tiny", "prompt": text}, {"content": text}):
        reply = http.post("/tokenize", json=request).json()
        assert reply["count"] == 9
        assert reply["tokens"] == smol.encode(text)
    assert http.post("/detokenize", json={"tokens": smol.encode(text)}).json() == {"prompt": text, "content": text}
    as_chat = http.post("/tokenize", json={"model": "tiny", "messages": user(text)}).json()
    reply = sdk.chat.completions.create(model="tiny", messages=user(text), max_tokens=1)
    assert as_chat["count"] == reply.usage.prompt_tokens
    assert as_chat["tokens"].count(1) == 3
    assert http.post("/detokenize", json={"tokens": [10**9]}).json()["error"]["param"] == "tokens"


def test_props(http, smol):
    assert http.get("/props").json() == {
        "default_generation_settings": {"n_ctx": 8192, "model": "chat"},
        "total_slots": 256,
        "model_alias": "chat",
        "chat_template": (ROOT / "gateway/templates/smollm2-tools.jinja").read_text(),
        "modalities": {"vision": False, "audio": False},
    }
    tiny = http.get("/props?model=tiny").json()
    assert tiny["default_generation_settings"] == {"n_ctx": 4096, "model": "tiny"}
    assert tiny["total_slots"] == 32
    assert tiny["chat_template"] == smol.chat_template


def test_health_and_the_fast_path(http, server):
    assert http.get("/health").json() == {
        "status": "ok",
        "problems": [],
        "ready_replicas": dict.fromkeys(MODELS, 1),
        "fast_path": True,
        "config_error": None,
        "store": "ok",
        "upstreams": {},
    }
    assert [each for each in alive(server.tree()) if "proxy" in each.name().lower()] == []


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "code"),
    [
        ("POST", "/v1/chat/completions", b"{", 400, "invalid_json"),
        ("POST", "/v1/completions", b" " * (33 << 20), 413, "request_too_large"),
        ("GET", "/v1/chat/completions", None, 405, "unknown_url"),
        ("POST", "/v2/nothing", b"{}", 404, "unknown_url"),
    ],
    ids=["json", "size", "method", "path"],
)
def test_errors_are_in_openais_envelope(http, method, path, body, status, code):
    response = http.request(method, path, content=body)
    error = response.json()["error"]
    assert response.status_code == status
    assert error["code"] == code
    assert set(error) == {"message", "type", "param", "code"}


def test_tools_for_a_model_that_cannot_use_them_name_the_settings(sdk):
    request = {"model": "tiny", "messages": user("Hi"), "tools": [{"type": "function", "function": {"name": "f"}}]}
    with pytest.raises(openai.BadRequestError) as raised:
        sdk.chat.completions.create(**request)
    assert raised.value.param == "tools"
    assert "`chat_template`" in raised.value.message
    assert "`tool_parser`" in raised.value.message
    assert sdk.chat.completions.create(**request, tool_choice="none", max_tokens=1).usage.completion_tokens == 1


def test_a_running_ingress_keeps_its_last_good_config(http, set_user_config):
    set_user_config(aliases={"new": "nowhere"})
    health = http.get("/health")
    assert health.status_code == 200
    assert "'nowhere'" in health.json()["config_error"]
    assert http.get("/v1/models/gpt-4o-mini").status_code == 200
    set_user_config(aliases={})
    assert http.get("/health").json()["config_error"] is None


def test_private_caches_and_a_keys_own_models(http, set_user_config):
    set_user_config(keys=KEYS, adapters={"poet": {"model": "org/tiny", "source": "unused"}})
    replies = [completion(http, name, prompt="kept apart " * 150) for name in ("cat", "ann", "bob", "ann")]
    assert [each.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for each in replies] == [0, 0, 0, 1]
    assert completion(http, "cat", model="poet").status_code == 404
    assert http.get("/props", headers=bearer("cat")).json()["model_alias"] == "org/tiny"
    assert http.post("/tokenize", json={"model": "chat", "prompt": "a"}, headers=bearer("cat")).status_code == 404


def test_a_team_shares_its_prefix_cache_except_with_a_private_key(http, set_user_config):
    keys = [
        key("first", team="search"),
        key("private", team="search", private_cache=True),
        key("outsider", team="ads"),
        key("second", team="search"),
    ]
    set_user_config(keys=keys, teams=[{"name": "search"}, {"name": "ads"}])

    replies = [completion(http, caller["name"], prompt="shared by a team " * 100) for caller in keys]

    hits = [reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for reply in replies]
    assert hits == [False, False, False, True]
