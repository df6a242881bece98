"""This module waits for the end of `raygate serve`, and then ends the gateway's open requests."""

import os
import signal
import time
from contextlib import suppress

import psutil

from deployments.cli.changes.running import GatewayView
from deployments.util.gc_tuning import tune_garbage_collector
from gateway.config.models import INGRESS
from gateway.errors import ConfigError

_POLL_S = 0.2
_LAST_EVENTS_S = 3  # for failure events to reach their clients


def wait_while_cluster_lives() -> None:
    """Wait for a signal. Raise a ConfigError if the Ray that this process started stops first."""
    vital = [child for child in psutil.Process().children() if child.name() in ("gcs_server", "raylet")]
    tune_garbage_collector()
    while all(map(_is_alive, vital)):
        time.sleep(1)
        with suppress(ChildProcessError):
            while os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG):  # reaps the engines of replicas that died
                pass
    raise ConfigError("Ray stopped; its logs say why")


def end_requests(gateway: GatewayView, lets_them_finish: bool) -> None:
    if lets_them_finish:
        with suppress(KeyboardInterrupt):  # a second signal ends them at once
            _drain(gateway)
            _flush_proxy(timeout_s=float("inf"))
            return

    deadline = time.monotonic() + _LAST_EVENTS_S
    while sum(gateway.ask("_fail_streams")) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    _flush_proxy(timeout_s=_POLL_S)


def _drain(gateway: GatewayView) -> None:
    shown = None
    while True:
        counts = gateway.ask("_drain")
        open_requests = sum(counts)
        # An ingress that is too busy to answer still has requests.
        have_all_answered = len(counts) >= gateway.replicas[INGRESS].ready
        if have_all_answered and not open_requests:
            return
        if open_requests != shown:
            shown = open_requests
            print(f"Stopping after the open requests: {open_requests}. A second signal ends them now.")
        time.sleep(_POLL_S)


def _flush_proxy(timeout_s: float) -> None:
    """Let HAProxy send what it still holds for slow clients. At SIGUSR1 it exits when it has sent all."""
    deadline = time.monotonic() + timeout_s
    proxies = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if child.name() == "haproxy":
                child.send_signal(signal.SIGUSR1)
                proxies.append(child)
    while any(map(_is_alive, proxies)) and time.monotonic() < deadline:
        time.sleep(_POLL_S / 4)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
