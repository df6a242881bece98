"""Ingress replicas on several nodes cannot share SQLite. tests/end_to_end has them on real nodes."""

import pytest

from deployments.cluster.replica_status import Replicas
from deployments.cluster.store_node import has_local_store
from gateway.config.reading import read_live_config


@pytest.mark.parametrize(
    ("replicas", "changes", "is_refused"),
    [
        (Replicas(2, True, nodes=2, target=2), {}, True),
        (Replicas(2, True, nodes=2, target=2), {"store": None}, False),
        (Replicas(2, True, nodes=1, target=2), {}, False),
        (Replicas(2, True, nodes=2, target=1), {}, False),  # a lone ingress and its successor
    ],
)
def test_a_config_that_would_split_the_store_is_refused(server, replicas, changes, is_refused):
    server.replicas.last["ingress"] = replicas
    try:
        server.run(server.service.configure(server.user_config | changes))
    finally:
        del server.replicas.last["ingress"]
    assert ("on several nodes" in (server.service.catalog.config_error or "")) == is_refused


@pytest.mark.parametrize(
    "user_config",
    [
        {},
        {"store": None},
        {"store": {}},
        {"store": {"url": None}},
        {"store": {"url": " SQLite:///a.db"}},
        {"store": {"url": "postgres://db/sqlite"}},
    ],
)
def test_a_raw_config_has_the_same_kind_of_store_as_the_validated_one(user_config):
    store = read_live_config(user_config, []).store
    assert has_local_store(user_config) == (store is not None and store.is_local)
