"""This module checks a config against the place where it will run, before any model is downloaded or loaded."""

import os
from typing import Any

from deployments.cli.changes.ownership import check_beside_others
from deployments.cli.changes.running import GatewayView, Running
from deployments.cli.config.serve_file import ServeFile, check_shared_store
from deployments.cli.models.capacity import check_gpus
from deployments.cli.models.turns import check_turns
from deployments.cli.variables import is_local_cluster, restored_environment
from deployments.cluster.applications import App, options_of
from deployments.cluster.node_supply import Supply, node_supply
from deployments.cluster.placement import Nodes
from gateway.config.models import INGRESS
from gateway.config.variables import environment_errors
from gateway.errors import ConfigError, at_setting

_KEEPS_ENVIRONMENT = "A running gateway keeps the environment that it started with, so restart it with the variable set"


def check_cluster(file: ServeFile, running: Running) -> None:
    own = running.own_names
    if running.gateway == file.name:  # which has no config if Python started it
        own.add(file.name)
    check_beside_others(file, running.details, running.others, own)

    wanted = file.schema.http_options
    for setting, now in running.address.items():
        # A running Serve ignores a change of address.
        if setting in wanted.model_fields_set and now != getattr(wanted, setting):
            problem = f"Serve is running with {now}. To change it, restart the gateway"
            raise ConfigError(problem, at_setting("http_options", setting))


def check_nodes(file: ServeFile) -> None:
    nodes = Nodes.live()
    check_gpus(file, nodes, is_local_cluster())
    check_turns(file, nodes, can_grow=node_supply() is not Supply.FIXED)
    check_shared_store(file, len(nodes.resources))


def check_ingress_environment(file: ServeFile, running: Running) -> None:
    """Ask the running ingresses, since their variables and files are not those of this command's shell."""
    if not file.live.upstreams or running.gateway != file.name:
        return
    if _runtime_envs(running.gateway_app) != _runtime_envs(file.apps[file.name]):
        return  # new ingresses will start, with other variables, and those refuse the config at once
    for errors in GatewayView(file.name).ask("_check_upstreams", file.live.upstreams):
        if errors:
            raise _with_advice(errors[0])


def check_own_environment(file: ServeFile) -> None:
    """Check the upstreams for an ingress that will inherit this process's variables."""
    layers = _runtime_envs(file.apps[file.name])
    if file.schema.controller_options:
        layers.insert(0, file.schema.controller_options.runtime_env or {})

    with restored_environment():
        for layer in filter(None, layers):
            if layer.keys() != {"env_vars"}:
                return  # a `working_dir` or an image may bring the files and variables
            os.environ.update(layer["env_vars"])
        errors = environment_errors(file.live.upstreams)
    if errors:
        raise errors[0]


def _runtime_envs(gateway: App) -> list[dict[str, Any]]:
    actor = options_of(gateway, INGRESS).get("ray_actor_options") or {}
    return [gateway.get("runtime_env") or {}, actor.get("runtime_env") or {}]


def _with_advice(error: ConfigError) -> ConfigError:
    if error.code != "unset_variable":
        return error
    advice = _KEEPS_ENVIRONMENT
    if error.place.steps[-1] == "api_key_env":
        advice += ", or put the key in a file and name that in `api_key_file`"
    return ConfigError(f"{error.problem}. {advice}", error.place)
