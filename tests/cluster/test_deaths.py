"""Processes of the test's own cluster are killed under open requests."""

from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.support.scripted import script
from tests.support.server import eventually


def hanging_stream(sdk):
    stream = sdk.completions.create(model="scripted", prompt=script("a", then="hang"), stream=True)
    assert next(stream).choices[0].text == "a"
    return stream


def process_named(server, title):
    return [each for each in server.tree() if each.status() != "zombie" and title in " ".join(each.cmdline()[:1])]


def test_a_dead_replica_fails_its_requests_and_is_replaced(sdk, http, probe):
    stream = hanging_stream(sdk)
    with ThreadPoolExecutor() as pool:
        waiting = [
            pool.submit(sdk.completions.create, model="scripted", prompt=script("a", wait_s=600), stream=streamed)
            for streamed in (False, True)
        ]
        eventually(lambda: probe("scripted")["running"] == 3)
        psutil.Process(probe("scripted")["pid"]).kill()
        with pytest.raises(openai.APIError, match="replica was lost"):
            next(stream)
        assert [each.exception().status_code for each in waiting] == [503, 503]
    eventually(lambda: http.get("/health").status_code == 503)
    assert http.get("/health").json()["problems"] == ["The model 'scripted' has no ready replica."]
    # This one waits in the queue for the new replica.
    assert sdk.completions.create(model="scripted", prompt=script("back")).choices[0].text == "back"


def test_a_dead_adapter_fails_its_streams_and_is_replaced(server, sdk, probe):
    stream = hanging_stream(sdk)
    response = sdk.responses.create(model="scripted", input=script("a", then="hang"), stream=True)
    assert any(event.type == "response.output_text.delta" for event in response)
    (adapter,) = process_named(server, "ray::StreamAdapter")
    adapter.kill()
    with pytest.raises(openai.APIError, match="adapter was lost"):
        next(stream)
    with pytest.raises(openai.APIError, match="adapter was lost"):
        next(response)
    assert sdk.completions.create(model="scripted", prompt=script("back")).choices[0].text == "back"
    eventually(lambda: (probe("scripted")["running"], probe("scripted")["links"]) == (0, 1))


def test_a_dead_vllm_engine_fails_its_streams_and_takes_its_replica_out(sdk, http, probe):
    replica = psutil.Process(probe("org/tiny")["pid"])
    (engine,) = [child for child in replica.children() if "EngineCore" in child.cmdline()[0]]
    stream = sdk.completions.create(
        model="tiny", prompt="a", max_tokens=4000, n=32, stream=True, extra_body={"ignore_eos": True}
    )
    next(stream)
    engine.kill()
    with pytest.raises(openai.APIError, match="engine died"):
        list(stream)
    eventually(lambda: not replica.is_running() or replica.status() == "zombie")
    eventually(lambda: "org/tiny" in "".join(http.get("/health").json()["problems"]))
    assert sdk.completions.create(model="tiny", prompt="a", max_tokens=2).usage.completion_tokens == 2
