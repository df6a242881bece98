"""Scripted models take turns on a cluster. The tests run in order."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from ray.serve.context import _get_global_client

from tests.support.scripted import script
from tests.support.server import eventually


def ask(sdk, name, **options):
    prompt = script("Yes", **options)
    return sdk.completions.create(model=f"scripted-{name}", prompt=prompt, max_tokens=5000, timeout=300).choices[0].text


def models_in(http):
    return {model["name"].removeprefix("scripted-"): model for model in http.get("/admin/status").json()["models"]}


def loaded(http):
    return {name for name, model in models_in(http).items() if model["replica_states"]}


def until_open(http, name):
    eventually(lambda: models_in(http)[name]["requests"] and models_in(http)[name]["replicas"], timeout=120, period=0.5)


def test_shares_whole_cards_and_nodes_give_way_to_each_other(sdk, http):
    for name in ("pair", "half", "twin", "whole"):
        assert ask(sdk, name) == "Yes"
    assert loaded(http) == {"pair", "half", "twin", "whole"}

    assert ask(sdk, "quad") == "Yes"
    assert loaded(http) == {"quad"}

    for name in ("pair", "whole", "other"):
        assert ask(sdk, name) == "Yes"
        time.sleep(2)
    assert loaded(http) == {"pair", "whole", "other"}

    for name in ("pair", "half", "twin"):
        assert ask(sdk, name) == "Yes"
    assert loaded(http) == {"pair", "other", "half", "twin"}


def test_a_long_stream_is_paused_for_another_models_turn_and_resumed(sdk, http):
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(ask, sdk, "quad", repeat=400, pace_s=0.1)
        until_open(http, "quad")
        assert ask(sdk, "whole") == "Yes"
        assert not long.done()
        assert long.result() == "Yes" * 400
    assert models_in(http)["quad"]["swap"]["loads"] == 3


def test_a_batch_waits_until_the_model_in_its_way_has_no_live_request(sdk, http):
    body = {"model": "scripted-whole", "prompt": script("Yes")}
    line = json.dumps({"custom_id": "1", "method": "POST", "url": "/v1/completions", "body": body})
    file = sdk.files.create(file=("lines.jsonl", line.encode()), purpose="batch")
    with ThreadPoolExecutor(1) as pool:
        live = pool.submit(ask, sdk, "quad", repeat=300, pace_s=0.1)
        until_open(http, "quad")
        batch = sdk.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
        eventually(lambda: models_in(http)["whole"]["swap"]["waits_for"] == ["scripted-quad"], period=0.5)
        assert live.result() == "Yes" * 300
    assert models_in(http)["quad"]["swap"]["loads"] == 3
    eventually(lambda: sdk.batches.retrieve(batch.id).request_counts.completed == 1, timeout=120, period=1)


def test_another_programs_gpus_are_not_counted_on(sdk, http):
    @ray.remote(num_gpus=2, num_cpus=0)
    class Trainer:
        def is_up(self):
            return True

    trainer = Trainer.remote()
    assert ray.get(trainer.is_up.remote(), timeout=60)
    assert ask(sdk, "pair") == "Yes"
    assert loaded(http) == {"pair"}
    ray.kill(trainer)


def test_a_new_controller_goes_on_with_the_turns(sdk):
    ray.kill(_get_global_client()._controller, no_restart=False)
    assert ask(sdk, "half") == "Yes"
    assert ask(sdk, "quad") == "Yes"


def test_a_model_that_cannot_start_fails_its_requests_and_frees_the_room(sdk, http):
    with pytest.raises(Exception, match="failed to start"):
        ask(sdk, "broken")
    eventually(lambda: models_in(http)["broken"]["state"] == "failed", period=0.5)
    assert "is broken" in models_in(http)["broken"]["detail"]
    assert http.get("/health").status_code == 503
    assert ask(sdk, "quad") == "Yes"
