"""`vllm serve`, with the engine settings that raygate would use."""

import importlib.metadata
import sys
from pathlib import Path

import orjson

from deployments.engine.settings import EnginePlan
from gateway.config import ModelSpec
from tests.support.server import Process, answers, free_port


class VllmServe(Process):
    def __init__(self, model, folder):
        installed = importlib.metadata.packages_distributions()["vllm"][0]
        plan = EnginePlan(ModelSpec(**model), "gpu" if installed == "vllm" else "cpu", cpu_workers=1)
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [str(Path(sys.executable).with_name("vllm")), "serve", model["source"]]
        command += ["--served-model-name", model["name"], "--host", "127.0.0.1", "--port", str(port)]
        command += ["--disable-uvicorn-access-log"]
        for name, value in plan.settings.items():
            if name == "scheduler_cls":
                continue
            text = value if isinstance(value, str) else orjson.dumps(value).decode()
            command += [f"--{name}"] if value is True else [f"--{name}", text]
        environment = plan.environment() | {"VLLM_HOST_IP": "127.0.0.1"}
        if installed != "vllm":
            environment["PYTHONPATH"] = _named_vllm(folder, importlib.metadata.version(installed))
        super().__init__(command, Path(folder, "vllm.log"), environment)

    def wait_until_ready(self):
        self.wait_for(lambda: answers(f"{self.url}/health"))
        return self


def _named_vllm(folder, version):
    """The CPU build's command asks for the version of a distribution called vllm."""
    info = Path(folder, "stub", f"vllm-{version}+cpu.dist-info")
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}+cpu\n")
    return str(info.parent)
