"""A model gives transformers' tokens however it is spread over two cards. Each case takes a start of its own."""

import os

import httpx
import pytest

from tests.support.made_up import TOLERANCE
from tests.support.server import short_config
from tests.support.tiny_model import SMALL_CACHE

PROMPT = [300, 400, 500, 600]
ENGINES = {
    "tensor parallel": {"tensor_parallel_size": 2},
    "data parallel": {"data_parallel_size": 2},
    "data parallel as across nodes": {"data_parallel_size": 2, "distributed_executor_backend": "ray"},
}


@pytest.mark.skipif(os.environ.get("TWO_CARDS") != "1", reason="TWO_CARDS=1 was not given")
@pytest.mark.parametrize("form", ENGINES)
def test_two_cards_answer_as_one_does(cards, start, tiny, form):
    needs_real_cards = "distributed_executor_backend" in ENGINES[form]
    if len(cards) == 1 or (needs_real_cards and not cards):
        pytest.skip("it needs two GPUs")
    engine = ENGINES[form] | SMALL_CACHE | {"enforce_eager": True, "max_model_len": 256}
    model = {"name": "tiny", "source": tiny.source, "device": "gpu" if cards else "cpu", "engine": engine}
    server = start(short_config(model)).wait_until_ready()

    request = {"model": "tiny", "prompt": [PROMPT] * 4, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
    reply = httpx.post(f"{server.url}/v1/completions", json=request, timeout=300, trust_env=False).raise_for_status()
    choices = reply.json()["choices"]
    assert len(choices) == 4
    for choice in choices:
        assert tiny.shortfall(PROMPT, choice["token_ids"]) < TOLERANCE
