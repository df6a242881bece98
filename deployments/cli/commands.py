"""One function for each command."""

import os
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pool
from pathlib import Path
from typing import Any

import psutil

from deployments.cli.announce import announce
from deployments.cli.capacity import cannot_wake, demands_of, shortfalls, this_machine
from deployments.cli.check import ServeFile, check_models, read_file
from deployments.cli.cluster import borrowed_cluster, own_cluster, running_cluster
from deployments.cli.deploy import check_same_address, deploy, warn_of_losses
from deployments.cli.doctor.report import print_report
from deployments.cli.download import fetch
from deployments.cli.environment import check_port
from deployments.cli.formats import check_formats
from deployments.client import Client
from deployments.cluster.placement import Nodes
from deployments.driver import old_driver_message
from gateway.access.exposure import exposure
from gateway.errors import ConfigError


def check(path: Path) -> None:
    file = _checked(path)
    check_formats(file)
    for name, upstream in file.live.upstreams.items():
        if upstream.api_key_env and upstream.api_key_env not in os.environ:
            print(f"Note: the `api_key_env` of upstream '{name}' is not set here. The ingress will need it.")
    print(f"{path} is valid. Models: {', '.join(file.served_names) or 'none'}.")


def doctor(path: Path | None) -> None:
    if not print_report(path):
        sys.exit(1)


def models(path: Path) -> None:
    fetch(read_file(path))


def apply(path: Path) -> None:
    file = _checked(path)
    is_local = "RAY_ADDRESS" not in os.environ
    with running_cluster():
        check_same_address(file)
        _check_gpus(file, Nodes.live(), is_local)
        if is_local:
            fetch(file)  # a wrong id must not take the running models down
        warn_of_losses(file)
        try:
            deploy(file)
        except ConfigError as error:
            raise ConfigError(f"{error}\nThe gateway may be down until a good file is applied.") from None
        # Some faults, such as a key's variable that is not set, show only where the ingress runs.
        _print_warnings(health := Client(file.app.name).health())
        if problem := health["config_error"]:
            raise ConfigError(f"{problem}\nThe gateway keeps its last good `user_config`.")
    print(f"Applied {path}.")


def serve(path: Path) -> None:
    file = _checked(path)
    is_local = "RAY_ADDRESS" not in os.environ
    if is_local:
        check_port(file.schema.http_options.host, file.schema.http_options.port)
        _check_gpus(file, this_machine(), is_local)
        fetch(file)
    print("Starting Ray" if is_local else "Connecting to Ray")
    with suppress(KeyboardInterrupt), own_cluster() if is_local else borrowed_cluster() as ray_context:
        info = ray_context.address_info
        print(f"Ray is at {info['gcs_address']}. Logs are in {info['session_dir']}/logs")
        if not is_local:
            _check_gpus(file, Nodes.live(), is_local)
        deploy(file)
        _print_warnings(Client(file.app.name).health())
        announce(file, is_local)
        _wait_while_cluster_lives()
    print("Stopped.")


def _checked(path: Path) -> ServeFile:
    print(f"Checking {path}")
    file = read_file(path)
    # In a child, so that `serve` does not hold half a gigabyte of vLLM's modules for as long as it runs.
    with Pool(1, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as child:
        child.apply(check_models, (file,))
    if warning := exposure(file.schema.http_options.host, file.live.keys):
        print(f"Warning: {warning}")
    return file


def _print_warnings(health: Mapping[str, Any]) -> None:
    for warning in health.get("warnings", ()):
        print(f"Warning: {warning}")


def _check_gpus(file: ServeFile, nodes: Nodes, is_local: bool) -> None:
    """Serve would wait in silence for the cluster to grow. One that is not ours may do so."""
    demands = demands_of(file, nodes)
    if is_local and any(each.plan.device == "gpu" for each in demands) and (message := old_driver_message()):
        raise ConfigError(message)
    if lines := "\n  ".join(shortfalls(demands, nodes)):
        if is_local:
            raise ConfigError(f"the models do not fit the GPUs:\n  {lines}")
        print(f"Some models wait for nodes:\n  {lines}")
    elif is_local:
        for name in cannot_wake(demands, nodes):
            print(f"Warning: model '{name}' starts with no replica, and has no room for one while the others run.")


def _wait_while_cluster_lives() -> None:
    vital = [child for child in psutil.Process().children() if child.name() in ("gcs_server", "raylet")]
    while all(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in vital):
        time.sleep(1)
        psutil.wait_procs(psutil.Process().children(), timeout=0)  # reaps the engines of replicas that died
    raise ConfigError("Ray stopped; its logs say why")
