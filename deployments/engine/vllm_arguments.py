"""A model's `engine` settings, read by vLLM's own command-line parser so that they mean what they do there."""

import argparse
import dataclasses
from contextlib import AbstractContextManager
from functools import cache
from typing import Any
from unittest.mock import patch

import orjson
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from gateway.errors import ConfigError
from gateway.validation import NO_SUCH_ARGUMENT, nearest


@cache
def _parser() -> Any:
    return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(exit_on_error=False))


def engine_setting_names() -> set[str]:
    return {action.dest for action in _parser()._actions} & {
        field.name for field in dataclasses.fields(AsyncEngineArgs)
    }


def _word(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()


def _parse_one(name: str, value: Any) -> Any:
    actions = {action.dest: action for action in _parser()._actions}
    if name not in (known := engine_setting_names()):
        raise ValueError(NO_SUCH_ARGUMENT + nearest(name, known))
    flag = actions[name].option_strings[0]
    if actions[name].nargs == 0:
        if not isinstance(value, bool):
            raise ValueError("it should be true or false")
        return value
    words = [flag, *map(_word, value if isinstance(value, list) else [value])]
    parsed, surplus = _parser().parse_known_args(words)
    if surplus:
        raise ValueError("it takes one value")
    return getattr(parsed, name)


def parse_settings(settings: dict[str, Any]) -> dict[str, Any]:
    parsed = {}
    for name, value in settings.items():
        try:
            parsed[name] = _parse_one(name, value)
        except argparse.ArgumentError as error:
            raise ConfigError(f"engine.{name}: {error.message}") from None
        except ValueError as error:
            raise ConfigError(f"engine.{name}: {error}") from None
    return parsed


def engine_args(source: str, settings: dict[str, Any]) -> Any:
    return AsyncEngineArgs(model=source, **parse_settings(settings))


def inspecting_in_process() -> AbstractContextManager[Any]:
    """For a process that uses no GPU. To keep CUDA out of it, vLLM would read a model's class in a new one."""
    return patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
