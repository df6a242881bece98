"""This is a gateway on the hosts: Ray on a head and two workers, and PostgreSQL and Redis on hosts of their own."""

import contextlib
import json
import re
import shutil

import httpx
import yaml

from deployments.cli.config.serve_variables import RECOVERY
from deployments.cli.config.short import rendered
from tests.end_to_end.hosts.host_header import HEADER
from tests.end_to_end.hosts.network import ADDRESSES, Network
from tests.support.postgres import programs
from tests.support.server import RAYGATE, ROOT, eventually
from tests.support.tiny_model import SMOL

PORT = 8000
WORKERS = ("w1", "w2")
NODES = ("head", *WORKERS)
RAY_ADDRESS = f"{ADDRESSES['head']}:6379"
STORE_URL = f"postgresql://raygate@{ADDRESSES['db']}/postgres"
SCRIPTED = {"name": "scripted", "source": SMOL, "device": "gpu", "engine": {"max_model_len": 9999}, "replicas": 2}
# Each worker has room for one ingress and one replica, and the head for neither.
INGRESS = {"num_replicas": 2, "ray_actor_options": {"num_cpus": 0, "resources": {"front": 1}}}
_RESOURCES = {"head": "--num-cpus=1 --num-gpus=0", "worker": """--num-cpus=1 --num-gpus=1 --resources='{"front": 1}'"""}
_WITH_REDIS = {"RAY_REDIS_ADDRESS": f"{ADDRESSES['redis']}:6379", "RAY_external_storage_namespace": "raygate"}
# The tests' head has the variables that cluster.yaml gives its own.
_HEAD_COMMAND = yaml.safe_load((ROOT / "cluster.yaml").read_text())["head_start_ray_commands"][-1]
_PATIENT_HEAD = dict(re.findall(r"(RAY_\w+)=(\S+)", _HEAD_COMMAND))
_WAITING_FOR_HEAD = {"RAY_gcs_rpc_server_reconnect_timeout_s": "600"}


def url_of(node):
    return f"http://{ADDRESSES[node]}:{PORT}"


def config_with(*models, **settings):
    config = {"host": "0.0.0.0", "port": PORT, "models": list(models), "ingress": INGRESS}
    return config | {"store": {"url": STORE_URL}} | settings


class Cluster(Network):
    def __init__(self, has_redis=False):
        super().__init__()
        self._has_redis = has_redis
        self.headers = {}  # If the gateway has keys, these must be of one that may see every model.

    def __enter__(self):
        super().__enter__()
        for host in self.hosts.values():
            # A cluster has only what its Serve file says, and not the variables of `raygate serve`.
            for name in [*RECOVERY, "RAY_worker_niceness"]:
                host.environment.pop(name, None)
            host.environment["RAY_ADDRESS"] = RAY_ADDRESS

        self._create_database()
        self.start_database()
        if self._has_redis:
            self["redis"].shell("redis-server --protected-mode no --save '' --daemonize yes")
        for node in NODES:
            self.start_node(node)
        return self

    def start_node(self, node):
        common = f"--node-ip-address={ADDRESSES[node]} --object-store-memory=100000000 --disable-usage-stats"
        if node == "head":
            variables = _PATIENT_HEAD | (_WITH_REDIS if self._has_redis else {})
            self[node].shell(f"ray start --head --include-dashboard=false {common} {_RESOURCES['head']}", **variables)
        else:
            variables = _WAITING_FOR_HEAD if self._has_redis else {}
            self[node].shell(f"ray start --address={RAY_ADDRESS} {common} {_RESOURCES['worker']}", **variables)

    def is_running(self, node):
        has_raylet = bool(self[node].processes("raylet/raylet"))
        if node == "head":
            return has_raylet and bool(self[node].processes("gcs/gcs_server"))
        return has_raylet

    def restart_node(self, node):
        self[node].kill()
        self.start_node(node)

    def start_database(self):
        self._pg_ctl(f"start --log {self._data}/log --options '-h {ADDRESSES['db']} -k {self._data} -F'")

    def stop_database(self):
        self._pg_ctl("stop --mode=fast")

    def write(self, config):
        """Write the config's Serve file, in which a model's name picks its kind of replica. Return the path."""
        file = rendered(config)
        for app in file["applications"]:
            app["import_path"] = app["import_path"].replace("deployments.app", "tests.support.scripted")
        variables = file["controller_options"]["runtime_env"]["env_vars"]
        variables["RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"] = "tests.end_to_end.hosts.host_header.middlewares"
        path = self.folder / "serve.yaml"
        path.write_text(yaml.safe_dump(file))
        return path

    def start_deploying(self, config):
        self["head"].shell(f"serve run --non-blocking --address={RAY_ADDRESS} {self.write(config)}")

    def deploy(self, config):
        self.start_deploying(config)
        self.wait_until_whole()

    def raygate(self, *words, node="head", timeout=120):
        return self[node].run(*RAYGATE, *words, timeout=timeout)

    def status(self, node="head"):
        done = self.raygate("status", "--json", node=node)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    def wait_until_whole(self, timeout=400):
        """Wait until every node's port leads to both ingresses, and each of those has both replicas."""
        missing = {(node, worker) for node in NODES for worker in WORKERS}

        def is_whole():
            for node in {node for node, _ in missing}:
                with contextlib.suppress(httpx.TransportError):
                    reply = httpx.get(f"{url_of(node)}/health", headers=self.headers, trust_env=False)
                    if reply.status_code == 200 and set(reply.json()["ready_replicas"].values()) == {2}:
                        missing.discard((node, reply.headers.get(HEADER)))
            return not missing

        eventually(is_whole, timeout, period=0.5)

    def pids(self, node):
        """Return the node's replicas and its proxy's actor."""
        processes = [*self[node].processes("ray::ServeReplica"), *self[node].processes("ray::HAProxyManager")]
        return {process.pid for process in processes}

    def _create_database(self):
        self._data = self["db"].folder / "data"
        self._data.mkdir()
        shutil.chown(self._data, "nobody")  # PostgreSQL refuses to run as root.
        self._as_nobody(f"initdb --pgdata {self._data} --username=raygate --auth=trust --no-sync --encoding=UTF8")
        with (self._data / "pg_hba.conf").open("a") as rules:
            rules.write("host all all 10.77.0.0/24 trust\n")

    def _pg_ctl(self, words):
        self._as_nobody(f"pg_ctl --pgdata {self._data} {words}")

    def _as_nobody(self, command):
        self["db"].shell(f"cd {self._data}; LC_ALL=C setpriv --reuid=nobody {programs()}/{command}")
