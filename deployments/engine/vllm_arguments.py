"""vLLM's own command-line parser reads a model's `engine` settings here, so they mean what they do in vLLM."""

import argparse
import dataclasses
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import orjson
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from deployments.util.patching import replaced
from gateway.errors import ConfigError, at_setting
from gateway.validation import NO_SUCH_ARGUMENT, unknown_setting
from gateway.vllm_versions import may_patch


@cache
def _parser() -> Any:
    return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(exit_on_error=False))


def engine_setting_names() -> set[str]:
    flags = {action.dest for action in _parser()._actions}
    fields = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    return flags & fields


def _word(value: Any) -> str:
    """Return the value as it would be typed on a command line."""
    if isinstance(value, str):
        return value
    return orjson.dumps(value).decode()


def _parse_one(name: str, value: Any) -> Any:
    actions = {action.dest: action for action in _parser()._actions}
    action = actions[name]
    is_switch = action.nargs == 0
    if is_switch:
        if not isinstance(value, bool):
            raise ValueError("it should be true or false")
        return value

    values = value if isinstance(value, list) else [value]
    flag = action.option_strings[0]
    parsed, surplus = _parser().parse_known_args([flag, *map(_word, values)])
    if surplus:
        raise ValueError("it takes one value")
    return getattr(parsed, name)


def parse_settings(settings: dict[str, Any]) -> dict[str, Any]:
    parsed = {}
    for name, value in settings.items():
        place = at_setting("engine", name)
        if name not in engine_setting_names():
            raise unknown_setting(place, engine_setting_names(), NO_SUCH_ARGUMENT)
        try:
            parsed[name] = _parse_one(name, value)
        except argparse.ArgumentError as error:
            raise ConfigError(error.message, place) from None
        except ValueError as error:
            raise ConfigError(str(error), place) from None
    return parsed


def engine_args(source: str, settings: dict[str, Any]) -> Any:
    return AsyncEngineArgs(model=source, **parse_settings(settings))


def inspecting_in_process() -> AbstractContextManager[Any]:
    """Have vLLM read a model's class in this process, which must be one that uses no GPU.

    To keep CUDA out of the caller, vLLM would start a new process for it, which imports all of vLLM again.
    """
    if not may_patch():
        return nullcontext()
    from vllm.model_executor.models import registry

    return replaced(registry, "_run_in_subprocess", lambda inspect: inspect())
