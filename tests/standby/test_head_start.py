"""`raygate serve` imports vLLM ahead only if every replica would import it in the same way."""

import secrets
import socket

import pytest

from deployments.cli.config.serve_file import read_serve_file
from deployments.cli.launch.head_start import _plan_of_all
from deployments.cluster.placement import Nodes
from deployments.engine.settings import EnginePlan
from deployments.standby import launcher
from deployments.standby.environment import import_kind
from deployments.standby.first_replicas import KIND_VARIABLE, python_for
from gateway.config.models import ModelSpec
from tests.support.releases import as_release
from tests.support.serve_files import write_file
from tests.support.server import serve_config

CPU = Nodes([{"CPU": 2}])
MODEL = {"name": "a", "source": "org/a"}
OWN_VARIABLES = {"runtime_env": {"env_vars": {"VLLM_LOGGING_LEVEL": "DEBUG"}}}


@pytest.mark.parametrize(
    ("second", "machine", "has_head_start"),
    [
        ({}, CPU, True),
        ({"prefill": True}, CPU, True),
        ({}, Nodes([{"CPU": 2, "GPU": 2}]), False),
        ({"engine": {"enforce_eager": False}}, CPU, False),
        ({"engine": {"download_dir": "/models"}}, CPU, False),
        ({"replicas": {"min": 0, "max": 1}}, CPU, False),
    ],
)
def test_by_its_models(tmp_path, second, machine, has_head_start):
    file = write_file(tmp_path, {"models": [MODEL, {"name": "b", "source": "org/b"} | second]})
    assert (_plan_of_all(file, machine) is not None) == has_head_start


@pytest.mark.parametrize(
    ("app", "has_head_start"),
    [
        ({}, True),
        ({"args": {}}, False),
        ({"import_path": "tests.support.scripted:build"}, False),
        (OWN_VARIABLES, False),
        ({"deployments": [{"name": "a", "ray_actor_options": OWN_VARIABLES}]}, False),
    ],
)
def test_by_its_serve_file(app, has_head_start):
    file = read_serve_file(serve_config(**{"args": {"models": [MODEL]}, "deployments": []} | app))
    assert (_plan_of_all(file, CPU) is not None) == has_head_start


def test_an_untested_release_gets_none(tmp_path):
    file = write_file(tmp_path, {"models": [MODEL]})
    with as_release("0.99.0", tmp_path):
        assert _plan_of_all(file, CPU) is None


def test_only_a_replica_of_its_kind_is_forked_and_only_while_it_listens(monkeypatch):
    plan = EnginePlan(ModelSpec(**MODEL), "cpu")
    compiling = EnginePlan(ModelSpec(**MODEL, engine={"enforce_eager": False}), "cpu")
    name = secrets.token_hex(16)
    monkeypatch.setenv(launcher.HEAD_START, name)
    monkeypatch.setenv(KIND_VARIABLE, import_kind(plan))

    with socket.socket(socket.AF_UNIX) as standby, socket.socket(socket.AF_UNIX) as of_launcher:
        standby.bind(launcher.address_of(name))
        standby.listen()
        assert python_for(plan, {"env_vars": {launcher.HEAD_START: name}}) == launcher.command()
        assert python_for(compiling, {}) is None
        assert python_for(plan, OWN_VARIABLES["runtime_env"]) is None
        assert python_for(plan, {"py_executable": "python3"}) is None

        of_launcher.connect(launcher.address_of(name))
        with standby.accept()[0]:
            standby.close()
            assert python_for(plan, {}) is None
