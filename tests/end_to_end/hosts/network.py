"""These are hosts with addresses of their own, on a bridge that leads nowhere else.

Each host has its own network, name, process table and folder of Ray's. The test itself is a client on the bridge.
"""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.server import ROOT, eventually

CLIENT = "client"
HOSTS = ("head", "w1", "w2", "db", "redis")
ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate((*HOSTS, CLIENT), start=1)}
_BRIDGE = "hosts"
_INIT = "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); signal.pause()"


def _run(command):
    subprocess.run(command.split(), check=True)


def _dropping_from(senders):
    rules = "".join(f"ip saddr {ADDRESSES[sender]} drop; " for sender in senders)
    chain = f"chain arriving {{ type filter hook input priority 0; {rules}}}"
    return ["nft", f"flush ruleset; table ip faults {{ {chain}; }}"]


class Host:
    def __init__(self, name, folder, token):
        self.name = name
        self.address = ADDRESSES[name]
        self.folder = folder / name
        for part in ("home", "ray"):
            (self.folder / part).mkdir(parents=True)
        # Without this file, Ray's head asks cloud metadata addresses where it runs.
        (self.folder / "home/ray_bootstrap_config.yaml").write_text("{}\n")
        self.environment = os.environ | {
            "HOME": str(self.folder / "home"),
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "HF_HUB_OFFLINE": "1",
            "XDG_DATA_HOME": str(self.folder / "home/data"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": f"{Path(__file__).parent / 'site'}:{ROOT}",
            "RAY_TMPDIR": str(folder / "t"),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "VLLM_HOST_IP": self.address,
        }

        unshare = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._holder = subprocess.Popen([*unshare, sys.executable, "-Sc", _INIT], stdout=subprocess.PIPE)
        self._holder.stdout.readline()
        (self._init,) = psutil.Process(self._holder.pid).children()

        _run(f"ip link add {name} type veth peer name eth0 netns {self._init.pid}")
        _run(f"ip link set {name} master {_BRIDGE} up")
        self.shell(
            f"hostname {name}; ip link set lo up; ip address add {self.address}/24 dev eth0; ip link set eth0 up; "
            f"mount --bind {self.folder}/ray {folder}/t"
        )

    def command(self, *words):
        return [
            "nsenter",
            "--target",
            str(self._init.pid),
            "--net",
            "--uts",
            "--mount",
            "--pid",
            f"--wd={ROOT}",
            *map(str, words),
        ]

    def run(self, *words, timeout=300, **variables):
        """Run a command on this host, and return the finished process."""
        environment = self.environment | variables
        return subprocess.run(
            self.command(*words), env=environment, text=True, capture_output=True, input="", timeout=timeout
        )

    def shell(self, script, **variables):
        """Run a script that must succeed. What it leaves running writes to the host's log."""
        log = self.folder / "shell.log"
        with log.open("a") as output:
            done = subprocess.run(
                self.command("sh", "-ec", script),
                env=self.environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        assert done.returncode == 0, log.read_text()[-2000:]

    def processes(self, title=""):
        """Return the host's live processes whose command line has that text."""
        found = []
        for process in self._init.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE and title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def kill(self, title=""):
        def is_clear():
            processes = self.processes(title)
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            return not processes

        eventually(is_clear)

    def logs(self, pattern):
        return "".join(file.read_text(errors="replace") for file in self.folder.glob(f"ray/ray/session_2*/{pattern}"))

    def drop_from(self, sources):
        """Drop every packet that arrives from these hosts, and no other. The sender is told nothing."""
        subprocess.run(self.command(*_dropping_from(sources)), check=True)

    def close(self):
        _run(f"ip link delete {self.name}")
        self._holder.kill()
        self._holder.communicate()


class Network(contextlib.ExitStack):
    def __enter__(self):
        super().__enter__()
        interfaces = [name for _, name in socket.if_nameindex()]
        assert interfaces == ["lo"], "run `make test-hosts`, which gives the tests a network of their own"

        # The path is short, since Ray keeps its sockets below it.
        self.folder = Path(tempfile.mkdtemp(prefix="h", dir="/tmp"))
        self.folder.chmod(0o755)
        (self.folder / "t").mkdir()
        if not os.environ.get("RAYGATE_KEEP_LOGS"):
            self.callback(shutil.rmtree, self.folder)
        print(f"\nThe hosts' logs are in {self.folder}")

        _run(f"ip link add {_BRIDGE} type bridge")
        self.callback(_run, f"ip link delete {_BRIDGE}")
        _run(f"ip address add {ADDRESSES[CLIENT]}/24 dev {_BRIDGE}")
        _run(f"ip link set {_BRIDGE} up")

        token = secrets.token_hex(32)
        self.hosts = {}
        for name in HOSTS:
            self.hosts[name] = Host(name, self.folder, token)
            self.callback(self.hosts[name].close)
        return self

    def __getitem__(self, name):
        return self.hosts[name]

    def cut(self, links):
        """Drop the packets of exactly these (sender, receiver) pairs."""
        for host in self.hosts.values():
            host.drop_from([sender for sender, receiver in links if receiver == host.name])
        senders = [sender for sender, receiver in links if receiver == CLIENT]
        subprocess.run(_dropping_from(senders), check=True)


def links_of(host, others=(*HOSTS, CLIENT)):
    """Return the links that are cut when a host vanishes."""
    links = set()
    for other in others:
        if other != host:
            links |= {(host, other), (other, host)}
    return links
