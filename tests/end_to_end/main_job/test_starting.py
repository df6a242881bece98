"""`raygate serve MODEL` serves its model, and `raygate apply` adds another beside it."""

import psutil
import pytest

from benchmarks.front_end import role_of
from tests.support.one_gpu import GPU_BUILD
from tests.support.replicas import pid_of
from tests.support.tiny_model import SMOL

FRONT_END = {"ingress", "adapter", "grammar checker"}


def test_the_command_that_is_printed_at_the_start_gets_an_answer(history):
    assert f"Starting chat ({SMOL})" in history.server.output
    assert history.first_reply["model"] == "chat"
    assert history.first_reply["choices"][0]["message"]["content"].strip()
    assert "Traceback" not in history.server.output


def test_a_short_config_adds_a_model_and_leaves_the_first_running(history):
    assert "Starting org/tiny" in history.plan
    assert pid_of("chat") == history.first_pid


@pytest.mark.skipif(GPU_BUILD, reason="a GPU's replica starts in vLLM's usual way")
def test_the_first_replica_is_forked_from_a_standby_that_has_ended(history):
    processes = {process.pid: " ".join(process.cmdline()) for process in history.server.tree()}
    assert [command for command in processes.values() if "standby.fork_server" in command] == []
    # A fork has been adopted by the command. The replica that came later is Ray's own child.
    parents = [psutil.Process(pid_of(model)).parent() for model in ("chat", "org/tiny")]
    assert (parents[0].pid, parents[1].name()) == (history.server.process.pid, "raylet")


def test_only_replicas_have_imported_torch(history):
    def has_torch(process):
        return any("libtorch" in mapping.path for mapping in process.memory_maps())

    front_end = [process for process in history.server.tree() if role_of(process) in FRONT_END]
    assert {role_of(process) for process in front_end} == FRONT_END
    assert [process for process in front_end if has_torch(process)] == []
