"""`vllm serve`, with the engine settings that raygate would use."""

import importlib.metadata
import os
import sys
from functools import cache
from pathlib import Path

import orjson

from deployments.engine.settings import EnginePlan
from gateway.config.models import ModelSpec
from tests.support.server import Process, answers, free_port


@cache
def _distribution():
    return importlib.metadata.packages_distributions()["vllm"][0]


def plan_of(model):
    return EnginePlan(ModelSpec(**model), "gpu" if _distribution() == "vllm" else "cpu")


def plain_settings(plan):
    return {name: value for name, value in plan.settings.items() if name != "scheduler_cls"}


def plain_environment(model, folder):
    """The CPU build's command asks for the version of a distribution called vllm, so a folder stands in for one."""
    stubs = Path(folder, "stubs")
    if (installed := _distribution()) != "vllm":
        version = f"{importlib.metadata.version(installed)}+cpu"
        (info := stubs / f"vllm-{version}.dist-info").mkdir(parents=True, exist_ok=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n")
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])  # FlashInfer runs a bare `ninja`
    return plan_of(model).environment() | {"VLLM_HOST_IP": "127.0.0.1", "PYTHONPATH": str(stubs), "PATH": path}


class VllmServe(Process):
    def __init__(self, model, folder, flags=None):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [str(Path(sys.executable).with_name("vllm")), "serve", model["source"]]
        command += ["--served-model-name", model["name"], "--host", "127.0.0.1", "--port", str(port)]
        command += ["--disable-uvicorn-access-log"]
        for name, value in (plain_settings(plan_of(model)) | (flags or {})).items():
            text = value if isinstance(value, str) else orjson.dumps(value).decode()
            command += [f"--{name}"] if value is True else [f"--{name}", text]
        super().__init__(command, Path(folder, "vllm.log"), plain_environment(model, folder))

    def wait_until_ready(self):
        self.wait_for(lambda: answers(f"{self.url}/health"))
        return self
