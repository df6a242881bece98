"""This module checks what `raygate serve` was given, starts Ray and the gateway, and stops them at a signal."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from deployments.cli.changes.deploy import submit, unpin_additions, withdraw
from deployments.cli.changes.history import History
from deployments.cli.changes.preflight import check_cluster, check_nodes, check_own_environment
from deployments.cli.changes.progress import wait_until_up
from deployments.cli.changes.risks import risks_of
from deployments.cli.changes.running import GatewayView, Running
from deployments.cli.changes.warnings import print_exposure, print_health_warnings
from deployments.cli.config.explain import opened_config
from deployments.cli.config.file import ConfigFile, second_file_error
from deployments.cli.config.flags import config_of, under_its_flag
from deployments.cli.config.serve_file import ServeFile
from deployments.cli.launch.announce import announce
from deployments.cli.launch.cluster import own_cluster, running_cluster
from deployments.cli.launch.environment import check_port
from deployments.cli.launch.head_start import begin_head_start
from deployments.cli.launch.port import lending_port
from deployments.cli.launch.stopping import end_requests, wait_while_cluster_lives
from deployments.cli.models.capacity import check_gpus, this_machine
from deployments.cli.models.checks import check_models
from deployments.cli.models.download import fetch
from deployments.cli.models.turns import check_turns
from deployments.cli.signals import StopSignals
from deployments.cli.start_note import StartNote
from deployments.cli.variables import is_local_cluster
from deployments.cli.vllm_import import in_child
from deployments.cluster.ray_internals import ensure_auth_token
from gateway.config.sources import WEIGHT_FILES
from gateway.errors import ConfigError, GatewayError


def serve_model_or_file(words: list[str], signals: StopSignals, note: StartNote) -> None:
    first, *others = words
    if not names_config_file(first):
        config = in_child(checked_flags, words)
        with _errors_under_flags():
            _serve(config.read(), signals, note)
        return

    _refuse_more_words(first, others)
    print(f"Checking {first}")
    with opened_config(Path(first)) as config:
        file = config.read()
        in_child(check_models, file)
        _serve(file, signals, note)


def names_config_file(word: str) -> bool:
    """Return whether the first word of `raygate serve` is meant as a config file, even one that does not exist."""
    path = Path(word)
    if path.is_file():
        return not word.lower().endswith((".gguf", *WEIGHT_FILES))
    return word.lower().endswith((".yaml", ".yml")) and not word.startswith("-") and not path.is_dir()


def checked_flags(words: list[str]) -> ConfigFile:
    config = config_of(words)
    with _errors_under_flags():
        check_models(config.read())
    return config


@contextmanager
def _errors_under_flags() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise under_its_flag(error) from None


def _refuse_more_words(path: str, words: list[str]) -> None:
    for word in words:
        if word.startswith("-"):
            flag = word.partition("=")[0]
            raise ConfigError(f"{flag} cannot be used with a config file: set it in {path}")
    if words:
        raise second_file_error(words[0])


def _serve(file: ServeFile, signals: StopSignals, note: StartNote) -> None:
    print_exposure(file)
    if is_local_cluster():
        _serve_on_own_cluster(file, signals, note)
    else:
        _serve_on_shared_cluster(file, signals, note)


def _serve_on_own_cluster(file: ServeFile, signals: StopSignals, note: StartNote) -> None:
    check_port(file.schema.http_options.host, file.schema.http_options.port)
    check_own_environment(file)
    machine = this_machine()
    check_gpus(file, machine, is_local=True)
    check_turns(file, machine, can_grow=False)

    note.say("downloading its models")
    fetch(file)

    # The standby's imports read variables that the download and this may set.
    ensure_auth_token()
    end_head_start = begin_head_start(file, machine)

    note.say("starting Ray")
    print("Starting Ray")
    with lending_port(file), own_cluster(signals) as context:
        _print_address(context)
        note.say("starting Ray Serve")
        submit(file.schema, file.apps, Running.find(file))
        note.close()
        _run_until_signal(file, signals, is_local=True, when_up=end_head_start)


def _serve_on_shared_cluster(file: ServeFile, signals: StopSignals, note: StartNote) -> None:
    note.close()  # or a cluster that is not there would be put down to this very start
    print("Connecting to Ray")
    with running_cluster(signals, outlasts_head=True) as context:
        _print_address(context)
        note.say("starting Ray Serve")
        running = Running.find(file)
        _check_shared_cluster(file, running)
        History(file.name).clear()
        unpin_additions(file, running)
        try:
            submit(file.schema, file.apps, running)
            note.close()
            _run_until_signal(file, signals, is_local=False)
        finally:
            withdraw(file)


def _print_address(context: Any) -> None:
    info = context.address_info
    print(f"Ray is at {info['gcs_address']}. Logs are in {info['session_dir']}/logs")


def _check_shared_cluster(file: ServeFile, running: Running) -> None:
    check_cluster(file, running)
    risks = risks_of(file.apps[file.name], running)
    if risks:
        raise ConfigError(
            f"a gateway runs on this cluster already, and this config {', and '.join(risks)}. "
            "To change that gateway, use `raygate apply`"
        )
    check_nodes(file)


def _run_until_signal(
    file: ServeFile, signals: StopSignals, is_local: bool, when_up: Callable[[], None] = lambda: None
) -> None:
    try:
        status = wait_until_up(file.apps[file.name], file.apps, [model.name for model in file.models])
        when_up()
        print_health_warnings(file)
        announce(file, status, is_local)
        wait_while_cluster_lives()
    except KeyboardInterrupt:
        with suppress(GatewayError):  # Serve's controller is gone, and so is the gateway
            end_requests(GatewayView(file.name), lets_them_finish=signals.received == [signal.SIGTERM])
