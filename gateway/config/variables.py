"""This module fills in `${NAME}` in the settings of upstreams and guards, from the ingress's environment."""

import re
from collections.abc import Mapping

from gateway.config.guards import GuardConfig
from gateway.config.upstreams import UpstreamConfig, at_upstream, key_of, read_variable
from gateway.errors import ConfigError, Place

VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")


def with_variables(name: str, config: UpstreamConfig) -> UpstreamConfig:
    """Return the upstream as it is called. An error names a variable, and never its value."""
    headers = {}
    for header, value in config.headers.items():
        headers[header] = _filled(value, at_upstream(name, "headers", header))
    model = config.model
    if model:
        model = _filled(model, at_upstream(name, "model"))
    return config.model_copy(update={"model": model, "headers": headers})


def guard_with_variables(guard: GuardConfig) -> GuardConfig:
    headers = {}
    for header, value in guard.headers.items():
        headers[header] = _filled(value, Place(("headers", header), "guard", guard.name))
    return guard.model_copy(update={"headers": headers})


def environment_errors(upstreams: Mapping[str, UpstreamConfig]) -> list[ConfigError]:
    """Return an error for each upstream that an ingress with this process's variables and files would refuse."""
    errors = []
    for name, config in upstreams.items():
        try:
            key_of(name, with_variables(name, config))
        except ConfigError as error:
            errors.append(error)
    return errors


def _filled(text: str, place: Place) -> str:
    def value_of(reference: re.Match[str]) -> str:
        return read_variable(reference[1], place, shown_as=reference[1])

    if "${" in VARIABLE.sub("", text):
        raise ConfigError("a variable is written as ${NAME}, with only letters, digits and _ in its name", place)
    return VARIABLE.sub(value_of, text)
