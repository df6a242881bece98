"""The files that put raygate on a cluster, each against its reader's own rules."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from unittest.mock import Mock

import jsonschema
import kubernetes_validate
import pytest
import yaml
from platformdirs import user_data_path
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.updater import NodeUpdater
from ray.autoscaler._private.util import validate_config
from ray.scripts.scripts import rsync_up as ray_rsync_up
from ray.scripts.scripts import start as ray_start

from deployments.cli.config.file import ConfigFile
from deployments.cli.models.checks import check_models
from deployments.cluster.applications import options_of
from deployments.cluster.placement import Nodes, place
from tests.cli.calling import raygate
from tests.support.mock_hub import TOKEN
from tests.support.serve_files import read_file
from tests.support.server import ROOT, free_port

CLUSTER = yaml.safe_load((ROOT / "cluster.yaml").read_text())
SERVICE = yaml.safe_load((ROOT / "deploy/rayservice.yaml").read_text())
REDIS_SERVICE, REDIS = yaml.safe_load_all((ROOT / "deploy/redis.yaml").read_text())


def assert_fits(path, node_types):
    check_models(file := read_file(path))
    nodes = Nodes([node_type["resources"] for node_type in node_types.values()])
    for plan in place(file.models, [None] * len(file.models), nodes):
        assert nodes.shortfall(plan) is None
        assert not plan.spans_nodes
    ingress = options_of(file.apps[file.name], "ingress")
    (front,) = [node_type for node_type in node_types.values() if "ingress" in node_type["resources"]]
    assert front["resources"].get("GPU", 0) == 0
    # An update runs the new ingress replicas beside the old.
    assert front["resources"]["ingress"] * front.get("max_workers", 1) >= 2 * ingress["num_replicas"]
    assert file.live.store.url.startswith("postgresql")
    assert file.live.keys == []


def test_the_cluster_file_is_valid_and_holds_its_serve_config():
    validate_config(CLUSTER)
    with pytest.raises(jsonschema.ValidationError):
        validate_config(CLUSTER | {"setup_command": []})
    assert_fits(ROOT / "deploy/serve.yaml", CLUSTER["available_node_types"])


def test_the_serve_configs_are_what_their_short_configs_render():
    served = {"aws": (ROOT / "deploy/serve.yaml").read_text(), "kubernetes": SERVICE["spec"]["serveConfigV2"]}
    for name, text in served.items():
        short = ConfigFile.load(ROOT / f"deploy/{name}.yaml")
        assert yaml.safe_load(text) == short.as_serve_file(), "run `make deploy-files`"


@pytest.mark.parametrize("role", ["head", "worker"])
def test_ray_knows_the_start_commands_flags(role):
    words = shlex.split(CLUSTER[f"{role}_start_ray_commands"][-1].partition("ray start")[2])
    assert ray_start.make_context("start", words).params["head"] == (role == "head")


def test_the_token_goes_to_the_head_as_a_private_file_and_on_to_workers(tmp_path, monkeypatch):
    (tmp_path / "hf").symlink_to(Path(sys.executable).with_name("hf"))
    # In place of `ray rsync-up --all-nodes cluster.yaml SOURCE TARGET`, with HOME as the head's.
    (tmp_path / "ray").write_text('#!/bin/sh\necho "$@"; cp -p "$4" "$HOME/${5#"~/"}"\n')
    (tmp_path / "ray").chmod(0o755)
    (tmp_path / ".cache/huggingface").mkdir(parents=True)
    on_head = tmp_path / ".cache/huggingface/token"
    monkeypatch.setenv("HOME", str(tmp_path))

    def sent_to_a_worker():
        named = {"cluster_synced_files": CLUSTER["cluster_synced_files"], "is_head_node": False}
        updater = NodeUpdater("worker", {}, Mock(), {}, "raygate", {}, [], [], [], "", "", **named)
        updater.sync_file_mounts(rsync := Mock())
        return [call.args for call in rsync.call_args_list]

    assert sent_to_a_worker() == []
    command = ["make", "--assume-old=install", "aws-token", f"BIN={tmp_path}"]
    environment = os.environ | {"HF_TOKEN": TOKEN, "HF_HUB_OFFLINE": "1"}
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True, stderr=subprocess.STDOUT)
    assert TOKEN not in output
    assert on_head.read_text().strip() == TOKEN
    assert on_head.stat().st_mode & 0o077 == 0
    words = re.search(r"rsync-up (.*)", output)[1].split()
    assert ray_rsync_up.make_context("rsync-up", words).params["all_nodes"]
    assert sent_to_a_worker() == [(str(on_head), str(on_head))]


def test_every_pod_has_the_model_cache_and_shared_memory():
    claim = yaml.safe_load((ROOT / "deploy/model-cache.yaml").read_text())
    kubernetes_validate.validate(claim, kubernetes_validate.latest_version(), strict=True)
    uid, user = re.search(r"useradd .*--uid (\d+) (\w+)", (ROOT / "Dockerfile").read_text()).groups()
    cluster = SERVICE["spec"]["rayClusterConfig"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        pod = group["template"]["spec"]
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in pod["containers"][0]["volumeMounts"]}
        cache = mounted[f"/home/{user}/.cache/huggingface"]["persistentVolumeClaim"]["claimName"]
        assert cache == claim["metadata"]["name"]
        assert pod["securityContext"]["fsGroup"] == int(uid)
        assert mounted["/dev/shm"]["emptyDir"] == {"medium": "Memory"}


def test_the_locks_name_no_registry():
    assert [file.name for file in ROOT.glob("requirements/*") if re.search("://|--.*index", file.read_text())] == []


def test_the_ray_service_is_valid_and_holds_its_serve_config(tmp_path):
    cluster = SERVICE["spec"]["rayClusterConfig"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}} | group["template"]
        kubernetes_validate.validate(json.loads(json.dumps(pod)), kubernetes_validate.latest_version(), strict=True)
    scaling = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "a"}, "spec": cluster})
    (path := tmp_path / "serve.yaml").write_text(SERVICE["spec"]["serveConfigV2"])
    assert_fits(path, scaling["available_node_types"])
    assert cluster["rayVersion"] == version("ray")


def test_the_head_finds_the_redis_and_its_password():
    for manifest in (REDIS_SERVICE, REDIS):
        kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)
    options = SERVICE["spec"]["rayClusterConfig"]["gcsFaultToleranceOptions"]
    pod = REDIS["spec"]["template"]
    (port,) = REDIS_SERVICE["spec"]["ports"]
    (password,) = pod["spec"]["containers"][0]["env"]
    assert options["redisAddress"] == f"{REDIS_SERVICE['metadata']['name']}:{port['port']}"
    assert options["redisPassword"]["valueFrom"] == password["valueFrom"]
    assert REDIS_SERVICE["spec"]["selector"] == pod["metadata"]["labels"]


def test_both_heads_are_equally_slow_to_give_a_node_up():
    (head,) = SERVICE["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["containers"]
    (variable,) = head["env"]
    assert f"{variable['name']}={variable['value']} ray start" in CLUSTER["head_start_ray_commands"][-1]


def test_nothing_that_serves_ends_with_the_head():
    cluster = SERVICE["spec"]["rayClusterConfig"]
    assert SERVICE["spec"]["excludeHeadPodFromServeSvc"]
    assert cluster["headGroupSpec"]["rayStartParams"] == {"num-cpus": "0"}
    for group in cluster["workerGroupSpecs"]:
        variables = {entry["name"]: entry["value"] for entry in group["template"]["spec"]["containers"][0]["env"]}
        assert int(variables["RAY_gcs_rpc_server_reconnect_timeout_s"]) >= 600


@contextmanager
def redis_of_the_file(folder):
    """Run Redis with the pod's arguments, and give a function that sends it one command. It ends with a SIGKILL."""
    (container,) = REDIS["spec"]["template"]["spec"]["containers"]
    port = free_port()
    here = {"6379": str(port), container["volumeMounts"][0]["mountPath"]: str(folder), "$(PASSWORD)": "secret"}
    command = [*container["command"], *(here.get(word, word) for word in container["args"]), "--bind", "127.0.0.1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("Ready to accept connections" in line for line in server.stdout)
            with socket.create_connection(("127.0.0.1", port), timeout=10) as connection:

                def send(line):
                    connection.sendall(f"{line}\r\n".encode())
                    return connection.recv(1024).decode()

                yield send
        finally:
            server.kill()


@pytest.mark.skipif(not shutil.which("redis-server"), reason="Redis is not installed")
def test_the_redis_wants_its_password_and_outlives_a_kill(tmp_path):
    with redis_of_the_file(tmp_path) as send:
        assert "NOAUTH" in send("SET state kept")
        send("AUTH secret")
        send("SET state kept")
    with redis_of_the_file(tmp_path) as send:
        send("AUTH secret")
        assert "kept" in send("GET state")


def test_the_dockerfile_parses_and_copies_what_there_is():
    dockerfile = pytest.importorskip("dockerfile", reason="Docker's parser has no wheel for this machine")
    commands = dockerfile.parse_file(str(ROOT / "Dockerfile"))
    assert {command.cmd.lower() for command in commands} <= set(dockerfile.all_cmds())
    copied = [source for command in commands if command.cmd == "COPY" for source in command.value[:-1]]
    assert "gateway" in copied
    assert [source for source in copied if not (ROOT / source).exists()] == []


@pytest.mark.parametrize("name", ["aws", "kubernetes"])
def test_a_shipped_config_takes_the_line_that_the_key_command_prints(name, tmp_path):
    (line,) = [line for line in raygate("key", "me").stdout.splitlines() if line.startswith("  - ")]
    text = re.sub(r"(?m)^keys: \[\](.*)", rf"keys:\1\n{line}", (ROOT / f"deploy/{name}.yaml").read_text())
    (tmp_path / "edited.yaml").write_text(text)
    assert [key.name for key in read_file(tmp_path / "edited.yaml").live.keys] == ["me"]


def test_the_documented_container_keeps_its_store_and_has_a_key(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ray")
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    folder = user_data_path("raygate")
    command = re.search(r"(?s)docker run --gpus.*?```", (ROOT / "docs/operating/clusters.md").read_text())[0]
    assert re.search(rf"-v [\w-]+:{folder}\s", command)
    assert "VLLM_API_KEY" in command
    assert f"VOLUME {folder}\n" in (ROOT / "Dockerfile").read_text()
