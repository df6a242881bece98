"""A hybrid model runs on real vLLM here, with prompts that cross the ends of its cache's blocks."""

import asyncio
import os
from unittest.mock import patch

import pytest

from deployments.engine.sequence import SequenceRequest
from deployments.engine.settings import EnginePlan
from deployments.engine.vllm_arguments import engine_args
from deployments.engine.vllm_engine import Engine
from deployments.engine.vllm_start import start_llm
from deployments.link.messages import Job
from gateway.config.models import ModelSpec
from gateway.conversation import Sampling
from gateway.vllm_versions import OLDEST, installed_version
from tests.support.made_up import HYBRID, TOLERANCE, MadeUpModel
from tests.support.one_gpu import with_share


async def greedy_reply(engine, prompt):
    job = Job(None, 0, 0, [prompt], "prompt", 1, Sampling(), None, None)
    chunks = []
    await engine.generate(SequenceRequest(job, 0, {"max_tokens": 8, "temperature": 0}), chunks.append)
    return [token_id for chunk in chunks for token_id in chunk.token_ids], chunks[0].cached_tokens


@pytest.mark.skipif(installed_version() != OLDEST, reason="the newest engine's stand-in has the oldest one's kernel")
def test_each_sequence_has_its_own_state_whether_that_is_computed_or_cached(tmp_path):
    model = MadeUpModel(tmp_path, **HYBRID)
    settings = {"max_model_len": 1024, "max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 26}
    spec = ModelSpec(**with_share({"name": "m", "source": model.source, "engine": settings}))
    plan = EnginePlan(spec, spec.device)
    prompts = [list(range(first, first + length)) for first, length in [(300, 150), (600, 200), (900, 450)]]

    async def twice():
        with patch.dict(os.environ, plan.environment()):
            engine = Engine(start_llm(engine_args(model.source, plan.settings), plan.device))
        try:
            return [await asyncio.gather(*(greedy_reply(engine, prompt) for prompt in prompts)) for _ in range(2)]
        finally:
            engine.shutdown()

    computed, cached = asyncio.run(twice())
    assert any(cached_tokens for _, cached_tokens in cached)
    for prompt, (reply, _) in zip(prompts * 2, computed + cached, strict=True):
        assert model.shortfall(prompt, reply) < TOLERANCE
