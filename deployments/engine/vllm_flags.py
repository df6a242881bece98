"""This module splits a `vllm serve` command line with vLLM's own parser, so `-tp 2` and `--config` work too."""

import argparse
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NoReturn

import orjson
from vllm.utils.argparse_utils import FlexibleArgumentParser

from gateway.errors import ConfigError, at_setting
from gateway.validation import unknown_setting

try:
    from vllm.entrypoints.common.cli_args import make_arg_parser
except ModuleNotFoundError:  # before 0.33
    from vllm.entrypoints.launchers.cli_args import make_arg_parser

_UNRECOGNIZED = "unrecognized arguments: "  # how argparse's message begins


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    """This parser takes vLLM's flags, but leaves their values as text, and leaves out those that are not given.

    The values go into a config, and are checked from there like any other.
    """

    def __init__(self) -> None:
        self.defaults: dict[str, Any] = {}
        self._flags: list[str] = []
        self._is_built = False
        super().__init__()
        self._is_built = True

    def add_argument_group(self, *args: Any, **kwargs: Any) -> Any:
        """Return the parser itself, so that every flag passes through `add_argument`. Groups only order the help."""
        if self._is_built:
            return self
        return super().add_argument_group(*args, **kwargs)  # argparse keeps its options in two groups of its own

    def add_argument(self, *args: Any, **kwargs: Any) -> Any:
        action = super().add_argument(*args, **kwargs)
        self.defaults[action.dest] = action.default
        self._flags += action.option_strings
        action.type = None
        action.choices = None
        action.default = argparse.SUPPRESS
        return action

    def error(self, message: str) -> NoReturn:
        if not message.startswith(_UNRECOGNIZED):
            raise ConfigError(message.removeprefix("argument "))
        # Only the flag is quoted, since the words after it may be a key.
        for word in message.removeprefix(_UNRECOGNIZED).split():
            if word.startswith("-"):
                flag = word.partition("=")[0]
                raise unknown_setting(at_setting(flag), self._flags, "`vllm serve` has no such flag")
        raise ConfigError("it takes one model, and then only flags")


def read_flags(words: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the flags that were given, and the defaults of all. A value stays text, unless it is a JSON object."""
    parser = _Parser()
    parser.add_argument("command")  # vLLM looks for it before it reads `--config`
    make_arg_parser(parser)
    try:
        given = vars(parser.parse_args(["serve", *_with_config_apart(words)]))
    except ConfigError:
        raise
    except (ValueError, OSError, IndexError, AssertionError, AttributeError) as error:
        raise ConfigError(f"the flags cannot be read: {error}") from None
    del given["command"]
    return {name: _plain(value) for name, value in given.items()}, parser.defaults


def _with_config_apart(words: list[str]) -> Iterator[str]:
    """Split `--config=FILE`, since vLLM reads the file only if its name is a word of its own."""
    for word in words:
        if word.startswith("--config="):
            yield from word.split("=", 1)
        else:
            yield word


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain_item(item) for item in value]
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(value)
    return value


def _plain_item(item: Any) -> Any:
    if isinstance(item, str):
        return item
    return asdict(item)  # of a LoRA
