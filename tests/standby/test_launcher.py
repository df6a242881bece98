"""The launcher and the fork server, with a script in place of Ray's worker."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import uuid

import pytest

from deployments.standby import launcher
from tests.support.server import ROOT

WORKER = """
import json, os, sys
leads_group = os.getpgid(0) == os.getpid()
print(json.dumps([sys.argv[1:], os.environ["SECRET"], os.getcwd(), "ahead" in sys.modules, leads_group]))
"""
# This is the real server, with one small module in place of its imports.
SERVER = """
import sys
from deployments.engine.vllm_spare_process import SpareProcess
from deployments.standby import fork_server
SpareProcess.fork_ahead = lambda: None
fork_server._import_ahead = lambda: (__import__("ahead"), print(flush=True))
fork_server.main(sys.argv[1])
"""


@pytest.fixture
def node():
    return uuid.uuid4().hex


@contextlib.contextmanager
def standby(node, folder):
    (folder / "ahead.py").write_text("")
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{folder}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVER, node], env=environment, **pipes) as server:
        server.stdout.readline()
        yield server


def is_forked(node, folder):
    (folder / "worker.py").write_text(WORKER)
    words = [f"--node-id={node}", "two words"]
    command = [*shlex.split(launcher.command()), folder / "worker.py", *words]
    printed = subprocess.check_output(command, cwd=folder, env=os.environ | {"SECRET": "한"}, timeout=60)
    arguments, secret, working_folder, has_imports, leads_group = json.loads(printed)
    assert arguments == words
    assert secret == "한"
    assert working_folder == str(folder)
    assert leads_group == has_imports
    return has_imports


def test_a_worker_is_the_same_with_a_standby_and_without(node, tmp_path):
    assert not is_forked(node, tmp_path)
    with standby(node, tmp_path) as server:
        assert is_forked(node, tmp_path)
        assert is_forked(node, tmp_path)
        assert not is_forked("another-node", tmp_path)
    assert server.returncode == 0
    assert not is_forked(node, tmp_path)


def test_a_standby_whose_code_has_changed_ends_and_forks_nothing(node, tmp_path):
    with standby(node, tmp_path) as server:
        assert is_forked(node, tmp_path)
        os.utime(tmp_path / "ahead.py", (1, 1))
        assert not is_forked(node, tmp_path)
        assert server.wait(30) == 0


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as another user")
def test_another_user_gets_no_fork(node, tmp_path):
    client = f"""
import os, socket
os.setuid(12345)
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect({launcher.address_of(node)!r})
    connection.settimeout(20)
    print(connection.recv(1))
"""
    with standby(node, tmp_path):
        assert subprocess.check_output([sys.executable, "-c", client], text=True) == "b''\n"
