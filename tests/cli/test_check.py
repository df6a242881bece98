"""`raygate check` names the mistake in a Serve file, and every other command makes the same checks first."""

import os
import shlex
import subprocess
from unittest.mock import patch

import pytest
import yaml

from deployments.cli.models.checks import check_models
from deployments.cli.models.own_files import check_formats
from deployments.cluster.replica_status import cause_in
from gateway.access.keys import Keyring
from gateway.config.reading import read_live_config
from gateway.errors import ConfigError
from tests.cli.calling import raygate
from tests.support.serve_files import read_file
from tests.support.server import MAKE, ROOT

GOOD = (ROOT / "serve.yaml").read_text()
SOURCE = "source: HuggingFaceTB/SmolLM2-135M-Instruct"
BESIDE_SOURCE = f"{SOURCE}\n          "


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gpt-4o-mini: chat", "gpt-4o-mini: chta", "'gpt-4o-mini' points to 'chta'"),
        ("gpt-4o-mini: chat", "a: chat\n            a: chat", "'a' is set twice"),
        ("gpt-4o-mini: chat", "*: chat", "not valid YAML"),
        (SOURCE, "source: ./nowhere", "model 'chat': source: there is no config.json"),
        (SOURCE, BESIDE_SOURCE + "engine: {max_len: 5}", "model 'chat': engine.max_len: vLLM has no such"),
        ("raygate:smollm2-tools", "none.jinja", "model 'chat': chat_template: it should be a file"),
        ("- name: ingress", "- name: chta\n      - name: ingress", "deployment 'chta': name: it should be one of"),
        ("- name: ingress", "- {name: chat, replicas: 2}\n      - name: ingress", "deployment 'chat': replicas: "),
        (
            "- name: ingress",
            "- {name: chat, num_replicas: x}\n      - name: ingress",
            "deployment 'chat': `num_replicas` must be",
        ),
        (SOURCE, "source: models/my/llama", "model 'chat': source: there is no config.json"),
        (
            SOURCE,
            BESIDE_SOURCE + "engine: {gpu_memory_utilization: 90}",
            "gpu_memory_utilization: it should be a share",
        ),
        (
            SOURCE,
            BESIDE_SOURCE + "tool_parser: hermse",
            "model 'chat': tool_parser: vLLM has no parser 'hermse' (did you",
        ),
        (SOURCE, BESIDE_SOURCE + "reasoning_parser: x", "model 'chat': reasoning_parser: vLLM has no parser 'x'"),
        ("raygate:smollm2-tools", "raygate:other", "chat_template: the built-in templates are raygate:smollm2-tools"),
        ("- name: ingress", "- name: ingress\n        ray_actor_options: {num_gpu: 1}", "ray_actor_options.num_gpu: "),
        ("- name: ingress", "- name: ingress\n        autoscaling_config: {min_replica: 0}", "config.min_replica: "),
        ("port: 8000", "port: 80000", "http_options.port: it should be from 1"),
        ("- name: ingress", "- name: chat", "deployment 'chat': user_config: only"),
        ("port: 8000", "prot: 8000", "http_options.prot: there is no such setting"),
        ('HA_PROXY: "1"', "HA_PROXY: 1", "RAY_SERVE_ENABLE_HA_PROXY"),
        ("deployments.app:build", "deployments.ap:build", "import_path"),
        (GOOD, "", "the file: "),
        (GOOD, "applications: [5]", "applications"),
    ],
    ids=lambda value: value[:30],
)
def test_one_message_names_the_mistake(tmp_path, old, new, message):
    assert old in GOOD
    (tmp_path / "serve.yaml").write_text(GOOD.replace(old, new))
    with pytest.raises(ConfigError) as raised:
        check_models(read_file(tmp_path / "serve.yaml"))
    assert message in str(raised.value)


def test_the_shipped_file_passes():
    result = raygate("check", ROOT / "serve.yaml")
    assert result.returncode == 0
    assert result.stdout.endswith("serve.yaml is valid. Models: chat.\n")
    assert "tool_parser: hermes, reasoning_parser: none. 12 of 12 sample replies" in result.stdout


def test_a_variable_that_only_the_ingress_needs_gets_a_note(tmp_path):
    path = tmp_path / "relay.yaml"
    path.write_text('upstreams: {gpt-4.1: {provider: openai, headers: {x-team: "${UNSET}"}}}')
    result = raygate("check", path)
    assert result.returncode == 0
    assert "Note: the `headers.x-team` of upstream 'gpt-4.1' is not set here." in result.stdout


def test_check_tests_a_models_parsers_against_its_template(tmp_path, capsys):
    def check(settings):
        (path := tmp_path / "serve.yaml").write_text(GOOD.replace(SOURCE, settings))
        with patch.dict(os.environ):
            check_formats(read_file(path))
        return capsys.readouterr().out

    with pytest.raises(ConfigError, match=r"model 'chat': With tool_parser: pythonic.* misreads a call"):
        check(BESIDE_SOURCE + "tool_parser: pythonic")
    assert "was not checked" in check(f"source: {tmp_path}")


@pytest.mark.parametrize("command", ["check", "serve", "apply", "render", "models", "doctor"])
def test_a_bad_file_stops_every_command_before_ray(tmp_path, command):
    (tmp_path / "my config.yaml").write_text(GOOD.replace("source:", "sorce:"))
    result = raygate(command, tmp_path / "my config.yaml")
    assert result.returncode == 1
    assert result.stderr.count("model 'chat': sorce: there is no such setting") == 1
    assert "Ray" not in result.stdout


def test_make_passes_on_a_file_whose_name_has_a_space():
    command = [*MAKE, "--dry-run", "apply", "CONFIG=my config.yaml", "YES=1"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert shlex.split(printed)[-3:] == ["apply", "my config.yaml", "--yes"]


def test_cause_is_the_last_exception():
    report = "Error:\n\x1b[36mray::x()\x1b[39m\nRuntimeError: Traceback:\n  File a\ngateway.errors.ConfigError: no\nGPU"
    assert cause_in(report) == "no\nGPU"


def test_make_key_prints_a_key_and_the_line_that_admits_it():
    words = subprocess.check_output([*MAKE, "key", "NAME=team-a"], cwd=ROOT, text=True)
    keys = read_live_config({"keys": yaml.safe_load(words.splitlines()[-1])}, []).keys
    assert Keyring(keys).find(words.split()).name == "team-a"
