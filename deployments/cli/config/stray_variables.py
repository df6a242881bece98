"""This module refuses `${NAME}` in a setting that would take it literally."""

from collections.abc import Iterator
from typing import Any

from deployments.cli.config.serve_file import is_gateway
from deployments.cluster.applications import BUILD_MODEL
from gateway.config.variables import VARIABLE
from gateway.errors import ConfigError, Place, Steps

# The first two hold free text. Ray fills in variables under `runtime_env`, and `api_key_env` has a message of its own.
_NOT_CHECKED = {"chat_template", "chat_template_kwargs", "runtime_env", "api_key_env"}
_PLACES = "a guard's `headers`, and in an upstream's `model` and `headers`"
_ADVICE = {
    "base_url": "Write the URL out, and name a key's variable in `api_key_env`",
    "url": "Write the URL out, with `~` for the home folder, and put a password in PGPASSWORD",
    "hf_token": "Remove this setting, and set HF_TOKEN",
}


def refuse_stray_variables(config: dict[str, Any]) -> None:
    """Check a config in either form."""
    for steps, text in _texts_in(config, ()):
        names = [step for step in steps if isinstance(step, str)]
        if VARIABLE.search(text) and not _may_have_variable(names):
            advice = _ADVICE.get(names[-1].lstrip("-").replace("-", "_"), "Write the value out")
            if "guards" in names:
                advice = "Write the value out, or send it in the guard's `headers`"
            problem = f"${{NAME}} is filled in only in {_PLACES}. {advice}"
            raise ConfigError(problem, Place(steps))


def _may_have_variable(names: list[str]) -> bool:
    match names:
        case [*_, "upstreams", _, "model"] | [*_, "upstreams", _, "headers", _] | [*_, "guards", "headers", _]:
            return True
    return not _NOT_CHECKED.isdisjoint(names)


def _texts_in(value: Any, steps: Steps) -> Iterator[tuple[Steps, str]]:
    if isinstance(value, str):
        yield steps, value
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if steps != ("applications",) or _is_ours(item):
                yield from _texts_in(item, (*steps, index))
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _texts_in(inner, (*steps, str(name)))


def _is_ours(app: Any) -> bool:
    """Return whether raygate reads the application's settings. Another may fill in variables itself."""
    return is_gateway(app) or (isinstance(app, dict) and app.get("import_path") == BUILD_MODEL)
