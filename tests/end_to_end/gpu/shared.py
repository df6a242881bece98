"""The gateways on one card start in the same way, and have a case in common."""

import json
import time
from contextlib import contextmanager

import pytest
from ray import serve

from deployments.cluster.applications import GATEWAY, model_app
from deployments.engine.spare_capacity import QUIET_S
from tests.support.made_up import TOLERANCE, WINDOW
from tests.support.server import Server, attached, eventually

START_S = 420
SHARE = 0.2  # of the card, for each model and for `vllm serve`
PROMPT = [300, 400, 500, 600]
GREEDY = {"temperature": 0, "extra_body": {"return_token_ids": True}}


def placed(cards, name, model, **engine):
    engine = {"max_model_len": WINDOW, "max_num_seqs": 64} | engine
    if cards:
        return {"name": name, "source": model.source, "engine": engine, "device": "gpu", "gpus": SHARE}
    engine["kv_cache_memory_bytes"] = 1 << 28
    return {"name": name, "source": model.source, "engine": engine, "device": "cpu"}


@contextmanager
def on_first_card(config, cards, folder, report, title):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "".join(cards[:1]))
        began_at = time.monotonic()
        with Server(config, folder) as server:
            try:
                server.wait_for(lambda: "raygate is ready" in server.output, START_S)
                report.figures[f"Start of {title}, s"] = f"{time.monotonic() - began_at:.0f}"
                with attached(server.ray_address):
                    yield server
            finally:
                report.take_logs(server, title)


def generating(model):
    """Return how many sequences the model's engine is working on."""
    handle = serve.get_deployment_handle(model, model_app(GATEWAY, model))
    return handle.record_autoscaling_stats.remote().result(timeout_s=60)["requests"]


def assert_batch_is_paused_and_goes_on(sdk, cards, model, reference):
    # The batch must still be far from its end when the live request comes.
    tokens = 2500 if cards else 400
    body = {"model": model, "max_tokens": tokens, "temperature": 0, "return_token_ids": True}
    lines = [{"custom_id": str(number), "body": body | {"prompt": [300 + number, *PROMPT]}} for number in range(8)]
    file = sdk.files.create(file="\n".join(map(json.dumps, lines)).encode(), purpose="batch")
    assert generating(model) == 0
    time.sleep(QUIET_S)
    id = sdk.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h").id
    eventually(lambda: generating(model) == 8, timeout=60)

    sdk.completions.create(model=model, prompt=PROMPT, max_tokens=1)
    eventually(lambda: generating(model) == 2, timeout=QUIET_S)

    output_id = eventually(lambda: sdk.batches.retrieve(id).output_file_id, timeout=120, period=0.5)
    results = [json.loads(line) for line in sdk.files.content(output_id).text.splitlines()]
    assert len(results) == 8
    for result in results:
        (choice,) = result["response"]["body"]["choices"]
        assert len(choice["token_ids"]) == tokens
        assert reference.shortfall(choice["prompt_token_ids"], choice["token_ids"]) < TOLERANCE
