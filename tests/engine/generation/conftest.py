"""One real vLLM engine with no cluster. Its random model has the families' markers, and knows nothing of tools."""

import asyncio
import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest
from msgspec.structs import astuple

from deployments.engine.sequence import SequenceRequest
from deployments.engine.settings import EnginePlan
from deployments.engine.vllm_arguments import engine_args
from deployments.engine.vllm_engine import Engine
from deployments.engine.vllm_start import start_llm
from deployments.link.messages import Job
from gateway.config.models import ModelSpec
from gateway.conversation import Sampling
from gateway.formats.backends import grammar_for
from tests.support.families import marked_tokenizer
from tests.support.one_gpu import with_share
from tests.support.tiny_model import write_tiny_model


@pytest.fixture(scope="package")
def generate(tmp_path_factory):
    """Returns the chunks for a prepared request, going on from the tokens `made`."""
    with running_engine(tmp_path_factory.mktemp("marked")) as (_, generate):
        yield generate


@contextmanager
def running_engine(folder):
    """Give an engine, and the function of the fixture above."""
    source = write_tiny_model(folder, marked_tokenizer())
    settings = {"max_model_len": 1024, "max_num_seqs": 4, "reasoning_parser": "qwen3", "dtype": "float32"}
    settings["kv_cache_memory_bytes"] = 1 << 26
    model = ModelSpec(**with_share({"name": "m", "source": source, "engine": settings}))
    plan = EnginePlan(model, model.device)

    async def start():
        return Engine(start_llm(engine_args(source, plan.settings), plan.device))

    async def chunks(prepared, made=(), thinking_budget=None, **settings):
        job = Job(None, 0, 0, [prepared.token_ids], "messages", 1, Sampling(), prepared.constraint, None)
        if prepared._request.constraint:
            job.constraint, job.lark = astuple(grammar_for(prepared._request.constraint))
        job.reasoning_switches = {} if prepared.reasons_first else None
        job.thinking_budget = thinking_budget
        delivered = []
        await engine.generate(SequenceRequest(job, 0, {"max_tokens": 400, **settings}, list(made)), delivered.append)
        assert not (engine._fast_path and engine._fast_path.receivers)
        return delivered

    with asyncio.Runner() as runner:
        with patch.dict(os.environ, plan.environment()):
            engine = runner.run(start())
        yield engine, lambda *arguments, **settings: runner.run(chunks(*arguments, **settings))
        engine.shutdown()
