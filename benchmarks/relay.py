"""raygate beside LiteLLM, each relaying Chat from one paced upstream."""

import sys
from functools import partial
from pathlib import Path

import yaml

from benchmarks.cpu import costs
from benchmarks.load import KEY, run_load
from benchmarks.report import compare
from tests.support.mock_upstream import MockUpstream
from tests.support.server import Process, Server, answers, free_port, serve_config
from tests.support.upstream_replies import DONE, MODEL, chunk, sse

CPU = "CPU, µs an event"


class LiteLlm(Process):
    def __init__(self, upstream_url, folder):
        route = {"model": f"openai/{MODEL}", "api_base": upstream_url, "api_key": "unused"}
        config, port = Path(folder, "litellm.yaml"), free_port()
        config.write_text(yaml.safe_dump({"model_list": [{"model_name": "tiny", "litellm_params": route}]}))
        self.url = f"http://127.0.0.1:{port}"
        command = [Path(sys.prefix, "peers/bin/litellm"), "--config", config, "--host", "127.0.0.1"]
        quiet = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR", "LITELLM_MODE": "PRODUCTION"}
        command += ["--port", str(port), "--telemetry", "False"]
        super().__init__(command, Path(folder, "litellm.log"), quiet | {"LITELLM_MASTER_KEY": KEY})

    def wait_until_ready(self):
        self.wait_for(lambda: answers(f"{self.url}/health/liveliness"))
        return self


def _script(tokens, pace_s=0):
    usage = {"prompt_tokens": 9, "completion_tokens": tokens, "total_tokens": 9 + tokens}
    # LiteLLM fails a stream that repeats one chunk.
    steps = [step for index in range(tokens) for step in (sse(chunk({"content": f" t{index}"})), pace_s)]
    return [*steps, sse(chunk(reason="length"), chunk() | {"choices": [], "usage": usage}) + DONE]


def run(options, folder):
    with MockUpstream() as mock:
        upstream = {"protocol": "openai-chat", "base_url": mock.url("up"), "model": MODEL}
        ingress = {"name": "ingress", "user_config": {"upstreams": {"tiny": upstream}}}
        with (
            Server(serve_config(args={}, deployments=[ingress]), folder) as raygate,
            LiteLlm(mock.url("up"), folder) as litellm,
        ):
            rounds = {raygate: [], litellm: []}
            mock.answer("up", *_script(8))
            for server in rounds:
                run_load(server.wait_until_ready().url, options.streams, tokens=8)
            mock.answer("up", *_script(options.tokens, options.pace_ms / 1000))
            for server in [raygate, litellm] * options.rounds:
                load = partial(run_load, server.url, options.streams, options.tokens)
                rounds[server].append(costs(server, CPU, load))
    compare(*rounds.values(), "LiteLLM")
