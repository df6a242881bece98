import argparse
import sys
from pathlib import Path

from deployments.cli.environment import turn_off_reports
from gateway.errors import ConfigError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m deployments.cli")
    parser.add_argument("command", choices=["serve", "check", "apply", "models"])
    parser.add_argument("config", type=Path, nargs="+")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # Ray and the hub's client read their settings on import.
    turn_off_reports()
    from deployments.cli import commands

    for path in dict.fromkeys(arguments.config):
        try:
            getattr(commands, arguments.command)(path)
        except ConfigError as error:
            sys.exit(f"error: {path}: {error}")
        except KeyboardInterrupt:
            sys.exit(130)


main()
