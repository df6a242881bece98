"""The status and the counts of replicas while hosts are silent. tests/end_to_end/hosts has the same on real ones."""

import asyncio
import random
import socket
import threading
import time
from dataclasses import replace

import pytest
from ray.core.generated.common_pb2 import ActorDeathCause, NodeDeathInfo
from ray.core.generated.gcs_pb2 import GcsNodeInfo

from deployments.cli.commands.status import as_text
from deployments.cluster import memory_kills, replica_status, survey
from deployments.cluster.change_note import ChangeNote, NotedChange, mark_of
from deployments.cluster.node_status import Node, node_of
from deployments.cluster.replica_status import ReplicaStatus
from deployments.cluster.survey import Surveyor
from deployments.ingress.status.gateway import gateway_status
from gateway.errors import GatewayError

ADDRESSES = {"a": "127.0.0.1", "b": "127.0.0.3"}
CONFIG = {"name": "raygate", "import_path": "deployments.app:build"}


def deployment(name, status="HEALTHY"):
    replicas = []
    for node, address in ADDRESSES.items():
        replicas.append({"replica_id": f"{name}-{node}", "state": "RUNNING", "node_id": node, "node_ip": address})
    return {
        "status": status,
        "status_trigger": "CONFIG_UPDATE_STARTED",
        "message": "",
        "deployment_config": {},
        "target_num_replicas": len(replicas),
        "replicas": replicas,
    }


def report(node, **fields):
    empty = {"models": {}, "upstreams": {}, "requests": 0, "is_draining": False, "config_error": None}
    return empty | {"replica": f"ingress-{node}", "unreachable": [], "troubles": {}} | fields


class Head:
    """This answers for Ray's head and Serve's controller. Each node is a real port."""

    def __init__(self, monkeypatch):
        self.ports = {node: socket.create_server((address, 0)) for node, address in ADDRESSES.items()}
        self.nodes = [Node(node, *port.getsockname(), started_at=1) for node, port in self.ports.items()]
        self.model = deployment("chat")
        self.actors = []
        self.draining = {}
        self.change = None
        self.reports = [report("a"), report("b")]
        self.is_up = threading.Event()
        self.is_up.set()
        self.questions = 0
        monkeypatch.setattr(replica_status, "serve_details", self._details)
        monkeypatch.setattr(replica_status, "known_nodes", self._known_nodes)
        monkeypatch.setattr(survey, "known_nodes", self._known_nodes)
        monkeypatch.setattr(survey, "draining_nodes", lambda: self.draining)
        monkeypatch.setattr(survey, "noted_change", lambda *_: self.change)
        monkeypatch.setattr(survey, "last_failure_of", lambda *_: None)
        monkeypatch.setattr(memory_kills, "dead_actors", lambda: self.actors)
        self.replicas = ReplicaStatus("raygate")
        self._surveyor = Surveyor("raygate", self.replicas)

    def status(self):
        asking = asyncio.sleep(0, self.reports)
        return asyncio.run(gateway_status(self.replicas, self._surveyor, asking, {"chat": "org/chat"}))

    def messages(self, kind):
        return [problem["message"] for problem in self.status()["problems"] if problem["kind"] == kind]

    def _known_nodes(self):
        self.is_up.wait()
        return self.nodes

    def _details(self, timeout_s):
        self.questions += 1
        self.is_up.wait()
        gateway = {"status": "RUNNING", "deployed_app_config": CONFIG}
        applications = {
            "raygate": gateway | {"deployments": {"ingress": deployment("ingress")}},
            "raygate-chat": {"status": "RUNNING", "deployments": {"chat": self.model}},
        }
        return {"applications": applications, "http_options": {}}


@pytest.fixture
def head(monkeypatch):
    head = Head(monkeypatch)
    yield head
    head.is_up.set()
    for port in head.ports.values():
        port.close()


def test_a_whole_gateway_has_no_problem(head):
    status = head.status()
    assert status["problems"] == []
    assert status["models"][0]["replicas"] == 2


def test_replicas_on_a_silent_node_are_not_ready(head):
    head.ports["b"].close()
    head.reports.pop()
    status = head.status()
    (model,) = status["models"]
    assert model["replicas"] == 1
    assert [replica["state"] for replica in model["replica_states"]] == ["running", "unreachable"]
    assert status["ingress"]["replicas"] == 1
    text = as_text(status, time.time())
    assert "Node 127.0.0.3 is silent" in text
    assert "Ingress ingress-b on 127.0.0.3 does not answer, since its node is out of reach." in text


def test_a_model_that_no_ingress_reaches_is_unreachable(head):
    head.reports = [report(node, unreachable=["chat-a", "chat-b"]) for node in ADDRESSES]
    assert head.status()["models"][0]["state"] == "unreachable"


def test_a_replica_that_one_ingress_reaches_is_ready(head):
    head.reports[0]["unreachable"] = ["chat-b"]
    assert head.status()["models"][0]["replicas"] == 2
    assert head.messages("node") == ["Ingress ingress-a cannot reach node 127.0.0.3."]


def test_a_node_that_is_being_drained_is_named(head):
    head.draining = {"b": time.time() + 60}
    assert head.messages("node") == ["Node 127.0.0.3 is being drained, and takes no new work."]


def test_a_frozen_ingress_is_named(head):
    head.reports.pop()
    (message,) = head.messages("ingress")
    assert "ingress-b on 127.0.0.3 does not answer, though its node does" in message


def dead_node(reason, age_s=5):
    record = GcsNodeInfo(node_id=b"c", node_manager_address="127.0.0.4", state=GcsNodeInfo.DEAD, start_time_ms=1000)
    record.end_time_ms = int(1000 * (time.time() - age_s))
    record.death_info.CopyFrom(NodeDeathInfo(reason=reason, reason_message="it missed its heartbeats"))
    return node_of(record)


@pytest.mark.parametrize(
    ("reason", "age_s", "expected"),
    [
        ("UNEXPECTED_TERMINATION", 5, ["Node 127.0.0.4 is dead: it missed its heartbeats."]),
        ("UNEXPECTED_TERMINATION", 7200, []),
        ("AUTOSCALER_DRAIN_IDLE", 5, []),
        ("EXPECTED_TERMINATION", 5, []),
    ],
)
def test_only_a_recent_and_unplanned_death_of_a_node_shows(head, reason, age_s, expected):
    head.nodes.append(dead_node(reason, age_s))
    assert head.messages("node") == expected


def test_a_node_that_was_started_again_is_not_dead(head):
    head.nodes.append(replace(dead_node("UNEXPECTED_TERMINATION"), address=ADDRESSES["a"], started_at=0))
    assert head.messages("node") == []


def test_a_kill_by_the_memory_monitor_shows_and_no_other_death(head):
    actor = {"ActorClassName": "ServeReplica:raygate-chat:chat", "Address": {"IPAddress": "127.0.0.3"}}
    actor["EndTime"] = 1000 * (time.time() - 300)
    detail = {"error_message": "Memory on the node (IP: 127.0.0.3, ID: b3) was 22.65GB used / 23.54GB limit (0.96)"}
    head.actors = [actor | {"DeathCause": cause} for cause in (ActorDeathCause(oom_context=detail), ActorDeathCause())]
    notes = as_text(head.status(), time.time()).partition("\n\n")[2]
    assert notes == (
        "5 min ago: Ray's memory monitor killed ServeReplica:raygate-chat:chat, "
        "since node 127.0.0.3 was short of memory, with 22.65 of 23.54 GB in use."
    )


def test_a_trouble_says_how_many_ingresses_have_it(head):
    head.reports = [
        report("a", troubles={"store": "Down.", "limiter": "Away."}),
        report("b", troubles={"store": "Down."}),
    ]
    assert head.messages("store") == ["Down."]
    assert head.messages("limiter") == ["For 1 of 2 ingresses: Away."]


@pytest.mark.parametrize(
    ("fields", "is_command_running", "model_status", "expected"),
    [
        ({"sent": 1}, True, "UPDATING", "under way, at step 1 of 2"),
        ({"sent": 1}, False, "HEALTHY", "half applied: its command ended after step 1 of 2"),
        ({"sent": 2}, False, "UPDATING", "half applied: its command has ended before Serve"),
        ({"sent": 2, "undone_since": "no such file"}, True, "UPDATING", "being undone. It failed since: no such file"),
        ({"sent": 2, "undone_since": "no such file"}, False, "UPDATING", "undo has not finished"),
    ],
)
def test_a_change_that_has_not_ended_shows(head, fields, is_command_running, model_status, expected):
    head.change = NotedChange(ChangeNote([mark_of(CONFIG)], steps=2, **fields), is_command_running)
    head.model["status"] = model_status
    (message,) = head.messages("change")
    assert expected in message


@pytest.mark.parametrize("note", [ChangeNote([mark_of(CONFIG)], 2, 2), ChangeNote(["of another config"], 1, 2)])
def test_a_change_that_serve_has_finished_or_dropped_does_not_show(head, note):
    head.change = NotedChange(note, is_command_running=False)
    assert head.messages("change") == []


def test_the_status_outlasts_the_head(head, monkeypatch):
    head.status()
    head.is_up.clear()
    monkeypatch.setattr(survey, "_TIMEOUT_S", 0.05)
    monkeypatch.setattr(survey, "_FRESH_S", 0)
    status = head.status()
    assert [problem["kind"] for problem in status["problems"]] == ["head"]
    assert status["models"][0]["replicas"] == 2


def test_readers_share_one_question_to_a_silent_controller(head):
    async def read_thrice():
        for _ in range(3):
            with pytest.raises(GatewayError, match="controller does not answer"):
                await head.replicas.read(timeout_s=0.05)

    head.is_up.clear()
    asyncio.run(read_thrice())
    assert head.questions == 1


def test_an_ingress_that_nobody_asks_follows_its_nodes_without_the_head(head, monkeypatch):
    async def until_ready(count):
        async with asyncio.timeout(10):
            while head.replicas.last["chat"].ready != count:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    async def watch():
        keeping = asyncio.create_task(head.replicas.keep_current(own_node="a"))
        await until_ready(2)
        address = head.ports["b"].getsockname()
        head.ports["b"].close()
        await until_ready(1)
        head.is_up.clear()
        head.ports["b"] = socket.create_server(address)
        await until_ready(2)
        keeping.cancel()

    monkeypatch.setattr(replica_status, "_PROBE_PERIOD_S", 0.02)
    asyncio.run(watch())


def test_a_replica_is_subtracted_once_however_often_it_is_named(head):
    whole = asyncio.run(head.replicas.read())["chat"]
    chance = random.Random(1)
    for _ in range(50):
        first = set(chance.sample(["chat-a", "chat-b", "other"], chance.randrange(4)))
        second = set(chance.sample(["chat-a", "chat-b", "other"], chance.randrange(4)))
        left = whole.without(first).without(second)
        assert left == whole.without(first | second)
        assert left.ready == len({"chat-a", "chat-b"} - first - second)
