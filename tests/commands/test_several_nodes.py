"""Two ingress replicas on two nodes."""

import tempfile
from pathlib import Path

import pytest
import ray
from ray import serve
from ray.cluster_utils import Cluster

from deployments.cli.environment import private_home
from gateway import GatewayError
from tests.support.scripted import script
from tests.support.server import eventually, free_port
from tests.support.tiny_model import SMOL


@pytest.fixture
def two_nodes():
    with private_home(), tempfile.TemporaryDirectory() as folder:
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=1, include_dashboard=False, temp_dir=folder)
            cluster.add_node(num_cpus=1)
            with ray.init(cluster.address, log_to_driver=False):
                serve.start(http_options={"port": free_port()}, proxy_location="HeadOnly")
                yield Path(folder)
        finally:
            cluster.shutdown()


def test_sqlite_is_called_out_and_postgres_is_shared(two_nodes, postgres, tmp_path):
    def run(url):
        model = {"name": "scripted", "source": SMOL, "engine": {"max_model_len": 999}}
        ingress = {
            "name": "ingress",
            "num_replicas": 2,
            "max_replicas_per_node": 1,
            "user_config": {"store": {"url": url}},
        }
        app = {"name": "raygate", "import_path": "tests.support.scripted:build", "args": {"models": [model]}}
        config = serve.schema.ServeDeploySchema(applications=[app | {"deployments": [ingress]}])
        serve.context._get_global_client().deploy_apps(config)
        eventually(lambda: serve.status().applications["raygate"].status == "RUNNING", 400)
        return serve.get_app_handle("raygate")

    handle = run(f"sqlite:///{tmp_path}/r.db")
    with pytest.raises(GatewayError, match="SQLite and ingress replicas run on several nodes"):
        handle.get_response.remote("resp_1").result()
    logs = two_nodes / "session_latest/logs/serve"
    eventually(lambda: any("on several nodes" in file.read_text() for file in logs.glob("replica*ingress*")), 90)

    handle = run(postgres.new_database())
    ids = [handle.responses.remote({"model": "scripted", "input": script("Yes")}).result()["id"] for _ in range(8)]
    assert [handle.get_response.remote(id).result()["id"] for id in ids * 3] == ids * 3
    with pytest.raises(GatewayError, match="never stored"):
        handle.get_response.remote("resp_1").result()
