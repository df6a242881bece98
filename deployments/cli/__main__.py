import argparse
import logging
import sys
from pathlib import Path

from deployments.cli.environment import turn_off_reports
from deployments.cli.key import print_key
from gateway.errors import ConfigError

_FILE_COMMANDS = {
    "serve": "start Ray and serve a config file",
    "check": "validate a config file, and start nothing",
    "apply": "replace what is running with a config file",
    "models": "download a config file's models",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="raygate")
    choices = parser.add_subparsers(dest="command", required=True)
    for command, purpose in _FILE_COMMANDS.items():
        choices.add_parser(command, help=purpose).add_argument("config", type=Path, nargs="+")
    purpose = "check that this machine can start a model, or a config file's models"
    choices.add_parser("doctor", help=purpose).add_argument("config", type=Path, nargs="*")
    choices.add_parser("key", help="print a new API key and its config line").add_argument("name")
    arguments = parser.parse_args()
    if arguments.command == "key":
        print_key(arguments.name)
        return
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # Ray and the hub's client read their settings on import.
    turn_off_reports()
    from deployments.cli import commands

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    for path in dict.fromkeys(arguments.config or [None]):
        try:
            getattr(commands, arguments.command)(path)
        except ConfigError as error:
            sys.exit(f"error: {path}: {error}")
        except KeyboardInterrupt:
            sys.exit(130)


if __name__ == "__main__":
    main()
