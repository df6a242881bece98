"""A `vllm serve` command line, split by vLLM's own parser. So `-tp 2`, dotted keys and `--config` all work."""

import argparse
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

import orjson
from vllm.entrypoints.launchers.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from gateway.errors import ConfigError
from gateway.validation import nearest


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        if (unknown := message.removeprefix("unrecognized arguments: ")) == message:
            raise ConfigError(message.removeprefix("argument "))
        # The words after it may be a key.
        flag = next((word.partition("=")[0] for word in unknown.split() if word.startswith("-")), None)
        if flag is None:
            raise ConfigError("it takes one model, and then only flags")
        raise ConfigError(f"{flag}: `vllm serve` has no such flag{nearest(flag, self._option_string_actions)}")


def read_flags(words: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flags that were given, and the defaults of all. A value stays text, unless it is a JSON object."""
    parser = _Parser()
    parser.add_argument("command")  # vLLM looks for it before it reads `--config`
    make_arg_parser(parser)
    defaults = {action.dest: action.default for action in parser._actions}
    for action in parser._actions:
        action.type, action.choices, action.default = None, None, argparse.SUPPRESS
    try:
        given = vars(parser.parse_args(["serve", *_with_config_apart(words)]))
    except ConfigError:
        raise
    except (ValueError, OSError, IndexError, AssertionError, AttributeError) as error:
        raise ConfigError(f"the flags cannot be read: {error}") from None
    del given["command"]
    return {name: _plain(value) for name, value in given.items()}, defaults


def _with_config_apart(words: list[str]) -> Iterator[str]:
    """vLLM takes `--config=FILE`, but reads the file only if its name is a word of its own."""
    for word in words:
        if word.startswith("--config="):
            yield from word.split("=", 1)
        else:
            yield word


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [each if isinstance(each, str) else vars(each) for each in value]  # the second is a LoRA
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(value)
    return value
