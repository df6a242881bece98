"""One key learns nothing of another, on any route. A new route fails here until it is put in a table."""

import json
import re

import httpx
import pytest
from starlette.routing import WebSocketRoute
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from deployments.ingress.http.routes import HEALTH_PATHS
from tests.support.in_process import InProcessGateway
from tests.support.keys import bearer, key
from tests.support.pdfs import asking_about, file_part
from tests.support.protocols import NAMES, send
from tests.support.replies import user
from tests.support.scripted import ScriptedLLM, script
from tests.support.scripted_speech import counting
from tests.support.server import eventually
from tests.support.speech import WHISPER
from tests.support.tiny_model import SMOL, write_tiny_model

SECRET = "quinceberry"  # in all that the first key sends
FIRST, SECOND = "first-owner", "second"
CHAT = {"model": "chat", "messages": user(SECRET), "max_tokens": 2}
CONTENT = {"contents": [{"parts": [{"text": SECRET}]}], "generationConfig": {"maxOutputTokens": 2}}
PAIR = {"model": "rerank", "query": SECRET, "documents": ["a"]}
EMBEDDED = {"content": {"parts": [{"text": SECRET}]}}

# Both keys send these bodies, and the engine must get another cache salt for each.
RUNS_A_MODEL = {
    "POST /v1/chat/completions": CHAT,
    "POST /v1/messages": CHAT,
    "POST /invocations": CHAT,
    "POST /v1/completions": {"model": "chat", "prompt": SECRET, "max_tokens": 2},
    "POST /infill": {"model": "chat", "input_prefix": SECRET, "input_suffix": "", "n_predict": 2},
    "POST /v1/responses": {"model": "chat", "input": SECRET, "max_output_tokens": 2},
    "POST /v1/responses/compact": {"model": "chat", "input": SECRET},
    "POST /v1/embeddings": {"model": "embed", "input": SECRET},
    "POST /classify": {"model": "rerank", "input": SECRET},
    **{f"POST {path}": PAIR for path in ("/rerank", "/v1/rerank", "/v2/rerank")},
    **{f"POST {path}": {"model": "rerank", "text_1": SECRET, "text_2": "a"} for path in ("/score", "/v1/score")},
    **{
        f"POST /{version}/models/{{model:path}}:{method}": body
        for version in ("v1", "v1beta")
        for method, body in [
            ("generateContent", CONTENT),
            ("streamGenerateContent", CONTENT),
            ("embedContent", EMBEDDED),
            ("batchEmbedContents", {"requests": [EMBEDDED]}),
        ]
    },
}

# These take no salt, since vLLM keeps no prefixes for a model with an encoder. Each call must reach the engine.
HEARS_A_RECORDING = {"POST /v1/audio/transcriptions", "POST /v1/audio/translations"}
# Each call of these must reach the upstream.
ASKS_AN_UPSTREAM = {
    "POST /v1/audio/speech": {"model": "cloud", "input": SECRET, "voice": "alloy"},
    "POST /v1/moderations": {"model": "cloud", "input": SECRET},
}

# The second key gets the same answer to these for the first key's ids as for ids that nobody has.
_NAMING_INPUTS = [
    {"model": "chat", "input": "Hi", "previous_response_id": "<response>"},
    {"model": "chat", "input": "Hi", "previous_response_id": "<background>"},
    {"model": "chat", "input": "Hi", "conversation": "<conversation>"},
    {"model": "chat", "input": [{"type": "item_reference", "id": "<output>"}]},
]
_ITEMS = {"items": [{"type": "item_reference", "id": "<output>"}]}
_RESPONSES = ["/v1/responses/<response>", "/v1/responses/<background>"]
_TALK, _BATCH = "/v1/conversations/<conversation>", "/v1/messages/batches/<message_batch>"
NAMES_AN_ID = {
    "POST /v1/responses": [("/v1/responses", body) for body in _NAMING_INPUTS],
    "POST /v1/responses/input_tokens": [("/v1/responses/input_tokens", body) for body in _NAMING_INPUTS],
    "POST /v1/responses/compact": [("/v1/responses/compact", body) for body in _NAMING_INPUTS],
    "GET /v1/responses/{id}": [path + query for path in _RESPONSES for query in ("", "?stream=true")],
    "DELETE /v1/responses/{id}": _RESPONSES,
    "POST /v1/responses/{id}/cancel": [f"{path}/cancel" for path in _RESPONSES],
    "GET /v1/responses/{id}/input_items": [f"{path}/input_items" for path in _RESPONSES],
    "POST /v1/conversations": [("/v1/conversations", _ITEMS)],
    "GET /v1/conversations/{id}": [_TALK],
    "POST /v1/conversations/{id}": [(_TALK, {"metadata": {}})],
    "DELETE /v1/conversations/{id}": [_TALK],
    "POST /v1/conversations/{id}/items": [(f"{_TALK}/items", {"items": user("Hi")}), (f"{_TALK}/items", _ITEMS)],
    "GET /v1/conversations/{id}/items": [f"{_TALK}/items"],
    "GET /v1/conversations/{id}/items/{item}": [f"{_TALK}/items/<item>"],
    "DELETE /v1/conversations/{id}/items/{item}": [f"{_TALK}/items/<item>"],
    "GET /v1/files": ["/v1/files?after=<file>"],
    "GET /v1/files/{id}": ["/v1/files/<file>", "/v1/files/<results>"],
    "DELETE /v1/files/{id}": ["/v1/files/<file>", "/v1/files/<results>"],
    "GET /v1/files/{id}/content": ["/v1/files/<file>/content", "/v1/files/<results>/content"],
    "POST /v1/batches": [("/v1/batches", {"input_file_id": "<file>", "endpoint": "/v1/chat/completions"})],
    "GET /v1/batches": ["/v1/batches?after=<batch>"],
    "GET /v1/batches/{id}": ["/v1/batches/<batch>"],
    "POST /v1/batches/{id}/cancel": ["/v1/batches/<batch>/cancel"],
    "GET /v1/messages/batches": [f"/v1/messages/batches?{side}_id=<message_batch>" for side in ("after", "before")],
    "GET /v1/messages/batches/{id}": [_BATCH],
    "DELETE /v1/messages/batches/{id}": [_BATCH],
    "POST /v1/messages/batches/{id}/cancel": [f"{_BATCH}/cancel"],
    "GET /v1/messages/batches/{id}/results": [f"{_BATCH}/results"],
}

# The second key gets the same answer to these before and after all that the first does.
NEVER_CHANGES = {
    **dict.fromkeys(f"GET {path}" for path in (*HEALTH_PATHS, "/version", "/openapi.json", "/metrics", "/{path:path}")),
    **dict.fromkeys(f"GET /v1/{name}" for name in ("files", "batches", "messages/batches", "responses", "usage")),
    **dict.fromkeys(
        ["GET /v1/captures", "GET /admin/requests", "GET /admin/requests/{id:path}", "GET /admin/cache_misses"]
    ),
    **dict.fromkeys(f"GET /{version}/models{rest}" for version in ("v1", "v1beta") for rest in ("", "/{name:path}")),
    **dict.fromkeys(f"GET /admin/{name}" for name in ("status", "traffic", "usage", "keys", "key_changes")),
    **dict.fromkeys(["POST /admin/keys", "POST /admin/keys/{name}/rotate", "DELETE /admin/keys/{name}"]),
    **dict.fromkeys(["GET /props", "GET /tokenizer_info"]),
    **dict.fromkeys(["POST /tokenize", "POST /apply-template", "POST /v1/messages/count_tokens"], CHAT),
    **{f"POST /{version}/models/{{model:path}}:countTokens": CONTENT for version in ("v1", "v1beta")},
    "POST /detokenize": {"model": "chat", "tokens": [1, 2]},
}
# These take no id of the gateway's. The first key calls the former here, and `test_upstream_ids` has the latter.
ONLY_CREATES = {"POST /v1/files", "POST /v1/messages/batches"}
ONLY_RELAYED = {"POST /v1/images/generations", "POST /v1/images/edits"}
SOCKETS = {"WS /v1/responses", "WS /{path:path}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, running_mock):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens(["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], special_tokens=True)
    separator = [(tokenizer.eos_token, tokenizer.eos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A", f"$A {tokenizer.eos_token} $B", separator)
    folder = tmp_path_factory.mktemp("model")
    write_tiny_model(folder, tokenizer)
    common = {"source": str(folder), "device": "cpu", "engine": {"max_model_len": 2048}}
    models = [common | {"name": "chat"}, *(common | {"name": task, "task": task} for task in ("embed", "rerank"))]
    models.append({"name": "whisper", "source": WHISPER, "device": "cpu", "engine": {"max_model_len": 448}})
    cloud = {"protocol": "openai-chat", "base_url": running_mock.url("cloud")}
    config = {"keys": [key(FIRST, capture=True), key(SECOND)], "upstreams": {"cloud": cloud}}
    with InProcessGateway(models, config, tmp_path_factory.mktemp("keys")) as server:

        async def exports():
            return ['ray_vllm_num_requests_running{model_name="chat"} 0']

        object.__setattr__(server.service.runtime, "read_exporters", exports)
        yield server


@pytest.fixture
def salts(monkeypatch):
    """The cache salt of each prompt that reaches an engine."""
    seen = []
    for name in ("generate", "encode"):

        def noting(self, prompt, *arguments, real=getattr(ScriptedLLM, name), **options):  # noqa: B008
            seen.append(prompt.get("cache_salt"))
            return real(self, prompt, *arguments, **options)

        monkeypatch.setattr(ScriptedLLM, name, noting)
    return seen


@pytest.fixture
def clients(server):
    with (
        httpx.Client(base_url=server.url, headers=bearer(FIRST), timeout=60, trust_env=False) as first,
        httpx.Client(base_url=server.url, headers=bearer(SECOND), timeout=60, trust_env=False) as second,
    ):
        yield first, second


def routes_of(server):
    found = {f"GET {path}" for path in HEALTH_PATHS}
    for route in server.service.router.routes:
        methods = {"WS"} if isinstance(route, WebSocketRoute) else route.methods or {"GET"}
        found |= {f"{method} {route.path}" for method in methods - {"HEAD"}}
    return found


def call(client, route, body):
    method, path = route.split()
    model = "embed" if path.lower().endswith(("embedcontent", "embedcontents")) else "chat"
    return client.request(method, re.sub(r"\{.*?\}", model, path), json=body)


def unchanging_answers(client):
    answers = {route: call(client, route, body) for route, body in NEVER_CHANGES.items()}
    for route, answer in answers.items():
        is_refused = route in ("GET /v1/responses", "GET /{path:path}") or " /admin/" in route
        assert answer.is_client_error if is_refused else answer.is_success, (route, answer.text)
    return {route: answer.text for route, answer in answers.items()}


def store_one_of_each(client):
    def made(path, **request):
        return client.post(path, headers={"x-request-id": SECRET}, **request).raise_for_status().json()

    response = made("/v1/responses", json={"model": "chat", "input": SECRET, "user": SECRET})
    hanging = {"model": "chat", "input": SECRET + script("a", then="hang"), "background": True}
    conversation = made("/v1/conversations", json={"items": user(SECRET), "metadata": {"a": SECRET}})["id"]
    line = {"custom_id": SECRET, "method": "POST", "url": "/v1/chat/completions", "body": CHAT}
    file = made("/v1/files", files={"file": (SECRET, json.dumps(line))}, data={"purpose": "batch"})["id"]
    batch = made("/v1/batches", json={"input_file_id": file, "endpoint": line["url"]})["id"]
    message_batch = made("/v1/messages/batches", json={"requests": [{"custom_id": SECRET, "params": CHAT}]})["id"]
    eventually(lambda: client.get(f"/v1/messages/batches/{message_batch}").json()["ended_at"])
    return {
        "response": response["id"],
        "output": response["output"][0]["id"],
        "conversation": conversation,
        "item": client.get(f"/v1/conversations/{conversation}/items").json()["data"][0]["id"],
        "file": file,
        "batch": batch,
        "results": eventually(lambda: client.get(f"/v1/batches/{batch}").json()["output_file_id"]),
        "message_batch": message_batch,
        "background": made("/v1/responses", json=hanging)["id"],
    }


def with_ids(text, ids):
    return re.sub(r"<(\w+)>", lambda found: ids[found[1]], text)


def without_ids(text):
    return re.sub(r"[0-9a-f]{32}", "<id>", text)


def naming_answers(client, ids, methods=("GET", "POST", "DELETE")):
    answers = []
    for route, requests in NAMES_AN_ID.items():
        method = route.split()[0]
        for request in requests if method in methods else ():
            path, body = (request, None) if isinstance(request, str) else request
            content = with_ids(json.dumps(body), ids) if body else None
            with client.stream(method, with_ids(path, ids), content=content) as answer:
                # The stream of the response that hangs has no end.
                is_stream = "event-stream" in answer.headers["content-type"]
                answers.append((route, answer.status_code, "" if is_stream else without_ids(answer.read().decode())))
    return answers


def socket_answers(server, ids):
    url = server.url.replace("http", "ws")
    with pytest.raises(InvalidStatus):
        connect(f"{url}/v1/files", additional_headers=bearer(SECOND), proxy=None)
    answers = []
    with connect(f"{url}/v1/responses", additional_headers=bearer(SECOND), proxy=None) as socket:
        for body in _NAMING_INPUTS:
            socket.send(with_ids(json.dumps(body | {"type": "response.create"}), ids))
            answers.append(json.loads(without_ids(socket.recv(30))))
    return answers


def test_a_second_key_learns_nothing_of_the_first_on_any_route(server, salts):
    tables = (RUNS_A_MODEL, HEARS_A_RECORDING, ASKS_AN_UPSTREAM, NAMES_AN_ID, NEVER_CHANGES)
    assert routes_of(server) == SOCKETS.union(*tables, ONLY_CREATES, ONLY_RELAYED)
    with (
        httpx.Client(base_url=server.url, headers=bearer(FIRST), timeout=60, trust_env=False) as first,
        httpx.Client(base_url=server.url, headers=bearer(SECOND), timeout=60, trust_env=False) as second,
    ):
        before = unchanging_answers(second)
        ids = store_one_of_each(first)
        eventually(lambda: first.get(f"/v1/responses/{ids['background']}").json()["status"] == "in_progress")
        server.run(server.service.accounting.recorder.flush())
        assert unchanging_answers(second) == before

        owners_view = naming_answers(first, ids, ["GET"])
        assert {route for route, status, _ in owners_view if status == 200} == {route for route, *_ in owners_view}
        nobodys = {name: re.sub(r"[0-9a-f]{32}", "f" * 32, id) for name, id in ids.items()}
        answers = naming_answers(second, ids)
        assert answers == naming_answers(second, nobodys)
        assert {status for _, status, _ in answers} == {400, 404}
        events = socket_answers(server, ids)
        assert events == socket_answers(server, nobodys)
        assert {event["type"] for event in events} == {"error"}
        assert naming_answers(first, ids, ["GET"]) == owners_view
        first.post(f"/v1/responses/{ids['background']}/cancel").raise_for_status()

        for route, body in RUNS_A_MODEL.items():
            used = []
            for client in (first, second):
                salts.clear()
                answer = call(client, route, body)
                assert answer.status_code == 200, (route, answer.text)
                used.append(set(salts))
            assert used[0], route
            assert used[0].isdisjoint(used[1]), route


@pytest.mark.parametrize("route", sorted(HEARS_A_RECORDING))
def test_a_recording_is_heard_anew_for_a_second_key(server, clients, salts, monkeypatch, route):
    renderer = server.handles["whisper"].target._engine._llm.renderer
    process = renderer.process_for_engine_async
    skips_cache = []

    def noting(*arguments, **options):
        skips_cache.append(options.get("skip_mm_cache"))
        return process(*arguments, **options)

    monkeypatch.setattr(renderer, "process_for_engine_async", noting)
    for calls, client in enumerate(clients, 1):
        answer = client.post(route.split()[1], files={"file": ("a.wav", counting(3))}, data={"model": "whisper"})
        assert answer.json()["text"] == "0 1 2"
        assert len(salts) == calls
    assert skips_cache == [True, True]


@pytest.mark.parametrize("route", ASKS_AN_UPSTREAM)
def test_a_second_key_gets_its_own_answer_from_the_upstream(clients, mock, route):
    for name, client in zip((FIRST, SECOND), clients, strict=True):
        mock.answer("cloud", {"made_for": name})
        assert call(client, route, ASKS_AN_UPSTREAM[route]).json()["made_for"] == name
    assert len(mock.received["cloud"]) == 2


@pytest.mark.parametrize("protocol", NAMES)
def test_a_second_key_cannot_name_the_firsts_file_in_a_prompt(clients, protocol):
    first, second = clients
    id = first.post("/v1/files", files={"file": ("a.txt", SECRET)}, data={"purpose": "user_data"}).json()["id"]

    def answer(client, id):
        reply = send(client, protocol, "chat", asking_about(protocol, file_part(protocol, id=id)))
        return reply.status_code, without_ids(reply.text)

    assert answer(first, id)[0] == 200
    assert answer(second, id)[0] == 400
    assert answer(second, id) == answer(second, f"file-{'f' * 32}")
