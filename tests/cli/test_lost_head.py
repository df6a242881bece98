"""A command ends, and says why, when Ray's head is dead or frozen."""

import socket

import pytest

from deployments.cli.changes import progress
from deployments.client import Client
from deployments.cluster import head
from tests.cli.calling import raygate
from tests.support.server import free_port


@pytest.fixture
def frozen_head(monkeypatch):
    """The kernel accepts its connections, and nothing reads them."""
    monkeypatch.setattr(head, "_TIMEOUT_S", 0.1)
    with socket.create_server(("127.0.0.2", 0)) as listener:
        yield f"127.0.0.2:{listener.getsockname()[1]}"


@pytest.mark.parametrize("command", ["status", "config", "rollback", "usage", "apply"])
def test_a_command_says_that_the_head_is_dead(command, tmp_path):
    words = [command]
    if command == "apply":
        (tmp_path / "my.yaml").write_text("models: []\n")
        words.append(tmp_path / "my.yaml")
    address = f"127.0.0.2:{free_port()}"
    result = raygate(*words, RAY_ADDRESS=address, XDG_CACHE_HOME=str(tmp_path))
    assert result.returncode == 1
    assert f"Ray's head at {address} is gone: nothing listens there" in result.stderr


def test_a_command_says_that_the_head_is_silent(frozen_head, tmp_path):
    result = raygate("status", RAY_ADDRESS=frozen_head, XDG_CACHE_HOME=str(tmp_path))
    assert "is gone or cut off" in result.stderr


def test_a_client_says_that_the_head_is_silent(frozen_head):
    with pytest.raises(ConnectionError, match="is gone or cut off"):
        Client(address=frozen_head)


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(progress, "time", Clock())
    return progress.time


def test_a_wait_names_each_lasting_hindrance_once(clock, capsys):
    hindrances = progress._Hindrances(progress.ENDLESS)
    hindrances.note(["Passing.", "Lasting."], is_blocking=True)
    for clock.now in (5, 10, 10**6):
        hindrances.note(["Lasting."], is_blocking=True)
    assert capsys.readouterr().out == "  Waiting. Lasting.\n"


def test_a_patient_wait_ends_only_after_an_unbroken_hindrance(clock):
    hindrances = progress._Hindrances(progress.Patience(hindered_s=15))
    for clock.now, is_blocking in [(10, True), (20, False), (30, True)]:
        hindrances.note(["Away."], is_blocking)
    clock.now = 40
    with pytest.raises(progress.Stalled, match="Away"):
        hindrances.note(["Away."], is_blocking=True)


def test_a_patient_wait_ends_even_with_no_known_hindrance(clock):
    hindrances = progress._Hindrances(progress.Patience(total_s=100))
    clock.now = 101
    with pytest.raises(progress.Stalled, match="over 100 s"):
        hindrances.note([], is_blocking=False)
