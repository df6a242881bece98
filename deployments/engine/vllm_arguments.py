"""A model's `engine` settings, read by vLLM's own command-line parser so that they mean what they do there."""

import argparse
import dataclasses
import difflib
from functools import cache
from typing import Any

import orjson
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from gateway.errors import ConfigError


@cache
def _parser() -> Any:
    return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(exit_on_error=False))


def _word(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()


def _parse_one(name: str, value: Any) -> Any:
    actions = {action.dest: action for action in _parser()._actions}
    known = actions.keys() & {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    if name not in known:
        hints = [f" (did you mean {close}?)" for close in difflib.get_close_matches(name, known, n=1)]
        raise ValueError("vLLM has no such engine argument" + "".join(hints))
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
