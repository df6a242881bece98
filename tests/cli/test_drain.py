"""Which node `raygate drain` takes. tests/end_to_end/hosts drains real ones."""

import pytest

from deployments.cli.commands import drain
from deployments.cli.commands.drain import chosen_node
from gateway.errors import ConfigError


def node(id, address, name, is_alive=True, resources=()):
    facts = {"NodeID": id, "NodeManagerAddress": address, "NodeManagerHostname": name}
    return facts | {"Alive": is_alive, "Resources": dict.fromkeys(resources, 1)}


NODES = [
    node("aaaaaaaa", "10.0.0.1", "head", resources=["node:__internal_head__"]),
    node("bbbbbbb0", "10.0.0.2", "one", is_alive=False),
    node("bbbbbbb1", "10.0.0.2", "one"),
    node("ccccccc1", "10.0.0.3", "two"),
    node("ccccccc2", "10.0.0.3", "two"),
]


@pytest.mark.parametrize("name", ["10.0.0.2", "one", "bbbbbbb1", "bbbbbb"])
def test_a_live_worker_is_found_by_any_of_its_names(name):
    assert chosen_node(name, NODES) == "bbbbbbb1"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("10.0.0.1", "is Ray's head"),
        ("10.0.0.3", "several nodes match"),
        ("10.0.0.", "has no live node"),
        ("b", "has no live node"),
        ("", "has no live node"),
        ("bbbbbbb0", "has no live node"),
    ],
)
def test_no_other_node_is_drained_by_a_guess(name, message):
    with pytest.raises(ConfigError, match=message):
        chosen_node(name, NODES)


def test_a_node_that_may_hold_the_store_is_not_drained_unchecked(monkeypatch):
    def silent(timeout_s):
        raise TimeoutError

    monkeypatch.setattr(drain, "serve_details", silent)
    with pytest.raises(ConfigError, match="is not being drained"):
        drain.check_leaves_no_store("bbbbbbb1")
