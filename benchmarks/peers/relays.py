"""Other gateways, each relaying one upstream under the name "tiny"."""

import sys
from pathlib import Path

import yaml

from benchmarks.load import KEY
from tests.support.server import Process, answers, free_port
from tests.support.upstream_replies import MODEL


class LiteLlm(Process):
    _PROVIDER = "openai"
    _RUST_FIRST = "false"

    def __init__(self, upstream_url, folder):
        route = {"model": f"{self._PROVIDER}/{MODEL}", "api_base": upstream_url, "api_key": "unused"}
        config, port = Path(folder, "litellm.yaml"), free_port()
        models = [{"model_name": "tiny", "litellm_params": route}]
        # The Rust side admits the master key only if the config names it.
        config.write_text(yaml.safe_dump({"model_list": models, "general_settings": {"master_key": KEY}}))
        self.url = f"http://127.0.0.1:{port}"
        command = [Path(sys.prefix, "peers/bin/litellm"), "--config", config, "--host", "127.0.0.1"]
        quiet = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR", "LITELLM_MODE": "PRODUCTION"}
        command += ["--port", str(port), "--telemetry", "False"]
        settings = {"LITELLM_RUST_FIRST": self._RUST_FIRST, "RUST_LOG": "error"}
        super().__init__(command, Path(folder, "litellm.log"), quiet | settings)

    def wait_until_ready(self):
        self.wait_for(lambda: answers(f"{self.url}/health/liveliness"))
        return self


class LiteLlmRust(LiteLlm):
    """Its Rust side answers only Anthropic's protocol, and silently hands to Python whatever it does not take."""

    _PROVIDER = "anthropic"
    _RUST_FIRST = "true"

    async def check_response(self, response):
        if (side := response.headers.get("x-litellm-gateway")) != "rust":
            raise RuntimeError(f"LiteLLM's Rust side did not answer: x-litellm-gateway is {side}")


class Smg(Process):
    def __init__(self, upstream_url, folder):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [Path(sys.prefix, "peers/bin/smg"), "launch", "--backend", "openai", "--worker-urls", upstream_url]
        command += ["--host", "127.0.0.1", "--port", str(port), "--prometheus-port", str(free_port())]
        command += ["--log-level", "error", "--disable-health-check", "--disable-tokenizer-autoload"]
        super().__init__(command, Path(folder, "smg.log"))

    def wait_until_ready(self):
        self.wait_for(lambda: answers(f"{self.url}/readiness"))
        return self
