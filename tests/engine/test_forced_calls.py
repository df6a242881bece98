"""Each format's grammar and parser around one real vLLM engine. Its random model knows nothing of tools."""

import asyncio
import json
import os
from unittest.mock import patch

import pytest

from deployments.engine.arguments import engine_args
from deployments.engine.settings import EnginePlan
from deployments.engine.vllm_engine import Engine, start_llm
from deployments.link.messages import Job
from gateway import Postprocessor
from gateway.config import ModelSpec
from gateway.conversation import Sampling
from tests.support.families import FORECAST, TOOL_FORMATS, assert_is_forecast, family, function, marked_tokenizer
from tests.support.replies import events_of, folded, user
from tests.support.tiny_model import write_tiny_model


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    from vllm.platforms import current_platform

    source = write_tiny_model(tmp_path_factory.mktemp("marked"), marked_tokenizer())
    model = ModelSpec(name="m", source=source, engine={"max_model_len": 1024, "max_num_seqs": 4})
    plan = EnginePlan(model, "cpu" if current_platform.is_cpu() else "gpu")

    async def start():
        return Engine(start_llm(engine_args(source, plan.settings), plan.device))

    async def generate(preprocessor, request, seed, **settings):
        prepared = preprocessor.prepare({"model": "m", "messages": user("Go"), "stream": True, **request})
        reply = Postprocessor(prepared, preprocessor.tokenizer)
        job = Job(None, 0, 0, [prepared.token_ids], "messages", 1, Sampling(), prepared.constraint, None)
        chunks = [chunk async for chunk in engine.generate(job, 0, {"max_tokens": 400, "seed": seed, **settings})]
        return folded(events_of(reply.push_many(chunks)[0]))

    with asyncio.Runner() as runner:
        with patch.dict(os.environ, plan.environment()):
            engine = runner.run(start())
        yield lambda *arguments, **settings: runner.run(generate(*arguments, **settings))
        engine.shutdown()


@pytest.mark.parametrize("tools", TOOL_FORMATS)
@pytest.mark.parametrize("seed", range(4))
def test_a_forced_call_is_held_to_its_schema_without_strict(run, tools, seed):
    request = {"tools": [function("now"), function("forecast", FORECAST)], "tool_choice": function("forecast")}
    _, text, ((name, arguments),), reason = run(family(tools), request, seed)
    assert (text, name, reason) == ("", "forecast", "tool_calls")
    assert_is_forecast(json.loads(arguments))


@pytest.mark.parametrize("tools", TOOL_FORMATS)
def test_a_required_call_to_a_tool_without_parameters(run, tools):
    request = {"tools": [function("now"), function("today")], "tool_choice": "required", "parallel_tool_calls": False}
    _, text, ((name, arguments),), reason = run(family(tools), request, 0)
    assert (text, name in ("now", "today"), json.loads(arguments), reason) == ("", True, {}, "tool_calls")


def test_a_strict_tool_is_held_to_its_schema_under_auto(run):
    request = {"tools": [function("forecast", FORECAST, strict=True)], "parallel_tool_calls": False}
    assert run(family(), request, 0, max_tokens=5)[2] == []
    eager = dict.fromkeys(marked_tokenizer().encode("<tool_call>"), 100)
    ((_, arguments),) = run(family(), request, 0, logit_bias=eager)[2]
    assert_is_forecast(json.loads(arguments))
