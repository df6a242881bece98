"""The files that put raygate on a cluster, each against its reader's own rules."""

import json
import shlex
from importlib.metadata import version

import dockerfile
import jsonschema
import kubernetes_validate
import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import validate_config
from ray.scripts.scripts import start as ray_start

from deployments.cli.check import check_models, read_file
from deployments.placement import Nodes, place
from tests.support.server import ROOT

CLUSTER = yaml.safe_load((ROOT / "cluster.yaml").read_text())
SERVICE = yaml.safe_load((ROOT / "deploy/rayservice.yaml").read_text())


def assert_fits(path, node_types):
    check_models(file := read_file(path))
    nodes = Nodes([each["resources"] for each in node_types.values()])
    for plan in place(file.models, [None] * len(file.models), nodes):
        assert (nodes.shortfall(plan), plan.spans_nodes) == (None, False)
    (ingress,) = [each for each in file.app.deployments if each.name == "ingress"]
    (head,) = [each for each in nodes.resources if "ingress" in each]
    # An update runs the new ingress replicas beside the old.
    assert (head.get("GPU", 0), head["ingress"] >= 2 * ingress.num_replicas) == (0, True)
    assert file.live.store.url.startswith("postgresql")


def test_the_cluster_file_is_valid_and_holds_its_serve_config():
    validate_config(CLUSTER)
    with pytest.raises(jsonschema.ValidationError):
        validate_config(CLUSTER | {"setup_command": []})
    assert_fits(ROOT / "deploy/serve.yaml", CLUSTER["available_node_types"])


@pytest.mark.parametrize("role", ["head", "worker"])
def test_ray_knows_the_start_commands_flags(role):
    words = shlex.split(CLUSTER[f"{role}_start_ray_commands"][-1].partition("ray start")[2])
    assert ray_start.make_context("start", words).params["head"] == (role == "head")


def test_the_ray_service_is_valid_and_holds_its_serve_config(tmp_path):
    cluster = SERVICE["spec"]["rayClusterConfig"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}} | group["template"]
        kubernetes_validate.validate(json.loads(json.dumps(pod)), kubernetes_validate.latest_version(), strict=True)
    scaling = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "a"}, "spec": cluster})
    (path := tmp_path / "serve.yaml").write_text(SERVICE["spec"]["serveConfigV2"])
    assert_fits(path, scaling["available_node_types"])
    assert cluster["rayVersion"] == version("ray")


def test_the_dockerfile_parses_and_copies_what_there_is():
    commands = dockerfile.parse_file(str(ROOT / "Dockerfile"))
    assert {command.cmd.lower() for command in commands} <= set(dockerfile.all_cmds())
    copied = [source for command in commands if command.cmd == "COPY" for source in command.value[:-1]]
    assert ("gateway" in copied, [source for source in copied if not (ROOT / source).exists()]) == (True, [])
