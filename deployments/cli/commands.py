"""One function for each command."""

import os
import signal
import socket
import time
from contextlib import suppress
from multiprocessing import Pool
from pathlib import Path

import psutil

from deployments.cli.announce import announce
from deployments.cli.check import ServeFile, check_models, read_file
from deployments.cli.cluster import borrowed_cluster, own_cluster, running_cluster
from deployments.cli.deploy import check_same_address, deploy, warn_of_losses
from deployments.cli.download import fetch
from deployments.client import Client
from deployments.placement import Nodes, place
from gateway.access.exposure import exposure
from gateway.errors import ConfigError


def check(path: Path) -> None:
    file = _checked(path)
    for name, upstream in file.live.upstreams.items():
        if upstream.api_key_env and upstream.api_key_env not in os.environ:
            print(f"Note: the `api_key_env` of upstream '{name}' is not set here. The ingress will need it.")
    print(f"{path} is valid. Models: {', '.join(file.served_names) or 'none'}.")


def models(path: Path) -> None:
    for model in read_file(path).models:
        fetch(model)


def apply(path: Path) -> None:
    file = _checked(path)
    if "RAY_ADDRESS" not in os.environ:
        for model in file.models:
            fetch(model)  # a wrong id must not take the running models down
    with running_cluster():
        check_same_address(file)
        _check_room(file, may_grow="RAY_ADDRESS" in os.environ)
        warn_of_losses(file)
        try:
            deploy(file)
        except ConfigError as error:
            raise ConfigError(f"{error}\nThe gateway may be down until a good file is applied.") from None
        # Some faults, such as a key's variable that is not set, show only where the ingress runs.
        if problem := Client(file.app.name).health()["config_error"]:
            raise ConfigError(f"{problem}\nThe gateway keeps its last good `user_config`.")
    print(f"Applied {path}.")


def serve(path: Path) -> None:
    file = _checked(path)
    is_local = "RAY_ADDRESS" not in os.environ
    if is_local:
        _claim_port(file)
        for model in file.models:
            fetch(model)
    print("Starting Ray" if is_local else "Connecting to Ray")
    with suppress(KeyboardInterrupt), own_cluster() if is_local else borrowed_cluster() as ray_context:
        info = ray_context.address_info
        print(f"Ray is at {info['gcs_address']}. Logs are in {info['session_dir']}/logs")
        _check_room(file, may_grow=not is_local)
        deploy(file)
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


def _claim_port(file: ServeFile) -> None:
    """HAProxy would share a port with another HAProxy, and each would get half of the requests."""
    http = file.schema.http_options
    try:
        socket.create_server((http.host, http.port), family=socket.getaddrinfo(http.host, None)[0][0]).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ConfigError(f"http_options: cannot listen on {http.host}:{http.port}: {reason}") from None


def _check_room(file: ServeFile, may_grow: bool) -> None:
    """Serve would wait in silence for the cluster to grow."""
    nodes = Nodes.live()
    for plan in place(file.models, [None] * len(file.models), nodes):
        if (shortfall := nodes.shortfall(plan)) and not may_grow:
            raise ConfigError(f"model '{plan.model.name}': device: {shortfall}")
        if shortfall:
            print(f"Model '{plan.model.name}' waits for nodes: {shortfall}")


def _wait_while_cluster_lives() -> None:
    vital = [child for child in psutil.Process().children() if child.name() in ("gcs_server", "raylet")]
    while all(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in vital):
        time.sleep(1)
        psutil.wait_procs(psutil.Process().children(), timeout=0)  # reaps the engines of replicas that died
    raise ConfigError("Ray stopped; its logs say why")
