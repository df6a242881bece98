"""`raygate check` validates config files, and starts nothing."""

from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from deployments.cli.changes.warnings import print_exposure
from deployments.cli.config.explain import opened_config
from deployments.cli.config.serve_file import ServeFile
from deployments.cli.launch.cluster import running_cluster
from deployments.cli.models.capacity import this_machine
from deployments.cli.models.checks import check_models
from deployments.cli.models.own_files import check_configs, check_formats
from deployments.cli.models.turns import check_turns, gives_way, is_for_other_machines
from deployments.cli.signals import StopSignals
from deployments.cli.variables import is_local_cluster
from deployments.cluster.node_supply import Supply, node_supply
from deployments.cluster.placement import Nodes
from gateway.config.variables import environment_errors
from gateway.errors import ConfigError, dotted


def run(arguments: Namespace, signals: StopSignals) -> None:
    for path in arguments.config:
        _check(path, signals)


def _check(path: Path, signals: StopSignals) -> None:
    print(f"Checking {path}")
    with opened_config(path) as config:
        file = config.read()
        check_models(file)
        print_exposure(file)
        check_configs(file, file.models)
        check_formats(file)
        if gives_way(file):
            _check_room(file, signals)

    # These are no errors, since the ingress may run with other variables and files than this command.
    for error in environment_errors(file.live.upstreams):
        _, _, upstream, *setting = error.place.steps
        print(
            f"Note: the `{dotted(tuple(setting))}` of upstream '{upstream}' is not set here. The ingress will need it."
        )
    print(f"{path} is valid. Models: {', '.join(file.served_names) or 'none'}.")


def _check_room(file: ServeFile, signals: StopSignals) -> None:
    """Check the models that take turns against the cluster at RAY_ADDRESS, or else against this machine."""
    if is_local_cluster():
        machine = this_machine()
        if is_for_other_machines(file, machine):
            print("Note: this machine lacks the file's GPUs. Set RAY_ADDRESS to see which models can run together.")
        else:
            check_turns(file, machine, can_grow=False)
        return

    with ExitStack() as connection:
        try:
            connection.enter_context(running_cluster(signals))
        except ConfigError as error:
            print(f"Note: it is not known which models can run together, since {error}.")
        else:
            check_turns(file, Nodes.live(), can_grow=node_supply() is not Supply.FIXED)
