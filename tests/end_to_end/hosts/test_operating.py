"""What an operator sees and does while hosts are silent. The tests run in order, on one cluster that they wear down."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import psutil
import pytest

from tests.end_to_end.hosts.cluster import NODES, RAY_ADDRESS, SCRIPTED, WORKERS, Cluster, config_with, url_of
from tests.end_to_end.hosts.network import ADDRESSES, links_of
from tests.support.server import RAYGATE, eventually

CHANGED = config_with(SCRIPTED | {"engine": {"max_model_len": 4096}})
HUNGRY_ACTOR = """
import ray, time
@ray.remote(resources={"tight": 1})
class Hungry:
    def wait(self):
        time.sleep(60)
ray.get(Hungry.remote().wait.remote())
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.deploy(config_with(SCRIPTED))
        yield cluster


def problems(status, kind):
    return " ".join(problem["message"] for problem in status["problems"] if problem["kind"] == kind)


@contextmanager
def timed(what):
    began_at = time.monotonic()
    yield
    print(f"{what}: {time.monotonic() - began_at:.1f} s")


class Applying:
    """This is a `raygate apply` of a changed model, which runs on the head while the test goes on."""

    def __init__(self, cluster):
        self._head = cluster["head"]
        self._log = cluster.folder / "apply.log"
        command = self._head.command(*RAYGATE, "apply", cluster.write(CHANGED))
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, env=self._head.environment, stdout=log, stderr=log)

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text):
        eventually(lambda: text in self.output or self._process.poll() is not None, timeout=180)
        assert text in self.output

    def end(self, number=None):
        """Send the command that signal, if any, and wait for its end."""
        if number:
            (command,) = psutil.Process(self._process.pid).children()
            command.send_signal(number)
        self._process.wait(90)
        print(self.output)


def test_our_processes_run_at_the_priority_of_rays_own(cluster):
    for worker in WORKERS:
        (raylet,) = cluster[worker].processes("raylet/raylet")
        for title in ("ServeReplica:raygate:", "ServeReplica:raygate-scripted:", "StreamAdapter", "haproxy -db"):
            assert {process.nice() for process in cluster[worker].processes(title)} == {raylet.nice()}, title


def test_a_whole_gateway_has_no_problem(cluster):
    assert cluster.status()["problems"] == []


def test_the_status_names_a_silent_node_and_counts_none_of_its_replicas(cluster):
    cluster.cut(links_of("w2"))
    with timed("raygate status, with a silent node"):
        status = cluster.status()
    assert status["models"][0]["replicas"] == 1
    assert status["ingress"]["answering"] == 1
    assert f"Node {ADDRESSES['w2']} is silent" in problems(status, "node")
    assert f"on {ADDRESSES['w2']} does not answer" in problems(status, "ingress")


def test_health_counts_no_replica_on_the_silent_node(cluster):
    def ready_replicas():
        try:
            return httpx.get(f"{url_of('w1')}/health", trust_env=False).json()["ready_replicas"]
        except httpx.TimeoutException:  # HAProxy has not yet given the other ingress up
            return None

    eventually(lambda: ready_replicas() == {"scripted": 1}, timeout=20)


def test_a_change_says_what_it_waits_for_and_its_undo_ends(cluster):
    applying = Applying(cluster)
    applying.wait_for(f"Waiting. Replicas on {ADDRESSES['w2']} are out of reach")
    assert cluster.status()["models"][0]["replicas"] == 1
    applying.wait_for(f"Waiting. Node {ADDRESSES['w2']} is dead")
    with timed("the undo"):
        applying.end(signal.SIGINT)
    assert "Serve has the last config again" in applying.output
    assert "max_model_len: 9999" in cluster.raygate("config").stdout


def test_the_status_tells_of_a_change_whose_command_was_killed(cluster):
    applying = Applying(cluster)
    applying.wait_for("Waiting.")
    assert "under way" in problems(cluster.status(), "change")
    applying.end(signal.SIGKILL)
    assert "half applied" in problems(cluster.status(), "change")


def test_the_status_names_a_dead_node(cluster):
    assert f"Node {ADDRESSES['w2']} is dead" in problems(cluster.status(), "node")


def test_a_change_ends_when_the_head_dies_under_it(cluster):
    applying = Applying(cluster)
    applying.wait_for("Waiting.")
    cluster["head"].kill("gcs/gcs_server")
    with timed("raygate apply, from the head's death"):
        applying.end()
    assert "is gone: nothing listens there" in applying.output


def test_commands_say_that_the_head_is_gone_while_health_answers(cluster):
    assert "is gone: nothing listens there" in cluster.raygate("status", timeout=30).stderr
    cluster.cut(links_of("head") | links_of("w2"))
    with timed("raygate status, with the head cut off"):
        assert "is gone or cut off" in cluster.raygate("status", node="w1", timeout=30).stderr
    with timed("/health, with the head cut off"):
        health = httpx.get(f"{url_of('w1')}/health", trust_env=False)
    assert "ready_replicas" in health.json()


def test_haproxy_ends_with_its_node_and_a_restart_works(cluster):
    cluster.cut(set())
    for node in NODES:
        eventually(lambda node=node: not cluster[node].processes("raylet/raylet"), timeout=120, period=1)
        eventually(lambda node=node: not cluster[node].processes("haproxy -db"))

    for node in NODES:
        cluster[node].shell("ray stop")
        cluster.start_node(node)
    applied = cluster.raygate("apply", cluster.write(config_with(SCRIPTED)), timeout=400)
    assert applied.returncode == 0, applied.stdout + applied.stderr
    cluster.wait_until_whole()


def test_the_status_tells_of_a_kill_by_the_memory_monitor(cluster):
    options = f"--node-ip-address={ADDRESSES['db']} --num-cpus=1 --object-store-memory=100000000"
    cluster["db"].shell(
        f"""ray start --address={RAY_ADDRESS} {options} --resources='{{"tight": 1}}'""",
        RAY_memory_usage_threshold="0.001",
    )
    assert "OutOfMemoryError" in cluster["head"].run(sys.executable, "-c", HUNGRY_ACTOR).stderr
    assert f"killed Hungry, since node {ADDRESSES['db']} was short of memory, with" in problems(
        cluster.status(), "memory"
    )
