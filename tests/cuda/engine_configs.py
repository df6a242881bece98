"""Runs on a stand-in machine: the config that a replica's engine gets, and the one that `vllm serve`'s gets."""

import dataclasses
import json
import os
import sysconfig
from unittest.mock import patch

from deployments.engine.settings import EnginePlan
from gateway.config.models import ModelSpec
from tests.cuda.card import described_card


class _Captured(BaseException):
    pass


def _config_given_to_engine(start):
    from vllm.v1.engine.async_llm import AsyncLLM

    def capture(self, vllm_config, *_, **__):
        raise _Captured(vllm_config)

    with described_card(), patch.object(AsyncLLM, "__init__", capture):
        try:
            start()
        except _Captured as captured:
            return captured.args[0]
    raise AssertionError("no engine was started")


def our_config(model):
    plan = EnginePlan(ModelSpec(name="m", **model), "gpu")
    for name, value in plan.environment().items():
        os.environ.setdefault(name, value)
    from deployments.engine.vllm_arguments import engine_args
    from deployments.engine.vllm_start import start_llm

    args = engine_args(plan.model.source, plan.settings | {"served_model_name": "m"})
    return _config_given_to_engine(lambda: start_llm(args, "gpu"))


def served_config(model):
    from vllm.entrypoints.cli.main import main

    command = ["vllm", "serve", model["source"], "--served-model-name", "m", "--host", "127.0.0.1", "--port", "0"]
    command += ["--api-server-count", "1"]  # as in a replica
    for name, value in model.get("engine", {}).items():
        command += [f"--{name}", *([] if value is True else [value if isinstance(value, str) else json.dumps(value)])]
    activated = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    with patch("sys.argv", command), patch.dict(os.environ, PATH=activated):
        return _config_given_to_engine(main)


def _attributes_of(value):
    if hasattr(value, "__dict__"):
        return vars(value)
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}  # it has slots


def flattened(value, path=""):
    if dataclasses.is_dataclass(value) or (path.endswith(".quant_config") and value):
        inner = [flattened(each, f"{path}.{name}") for name, each in _attributes_of(value).items()]
        return {name: text for each in inner for name, text in each.items()}
    return {path.lstrip("."): repr(value)}


def answer(models):
    """For each model, the two configs as flat tables."""
    # vLLM's come first, before any of our variables is set.
    served = {name: flattened(served_config(model)) for name, model in models.items()}
    return {name: {"vllm": served[name], "ours": flattened(our_config(model))} for name, model in models.items()}
