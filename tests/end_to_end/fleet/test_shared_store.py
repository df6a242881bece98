"""Stored responses, with ingress replicas on two nodes."""

from tests.support.scripted import script
from tests.support.server import eventually


def test_postgres_is_shared_and_a_change_to_sqlite_is_refused(server, sdk, http, tmp_path):
    ids = [sdk.responses.create(model="scripted", input=script("Yes")).id for _ in range(8)]
    shared = server.deployments["ingress"]["user_config"]
    server.change(ingress={"user_config": shared | {"store": {"url": f"sqlite:///{tmp_path}/r.db"}}})
    try:
        eventually(lambda: "on several nodes" in (http.get("/health").json()["config_error"] or ""), 90)
        assert [sdk.responses.retrieve(id).id for id in ids * 3] == ids * 3
    finally:
        server.change(ingress={"user_config": shared})
    eventually(lambda: not any(http.get("/health").json()["config_error"] for _ in range(20)), 90)
