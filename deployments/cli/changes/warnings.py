"""This module prints what an operator should know of a config before it runs, and once it does."""

from deployments.cli.config.serve_file import ServeFile
from deployments.client import Client
from gateway.access.exposure import exposure


def print_exposure(file: ServeFile, is_rollback: bool = False) -> None:
    warning = exposure(file.schema.http_options.host, file.live.needs_key)
    if warning:
        print(f"Warning: {warning}")
    if file.live.keys == [] and not file.live.jwt:
        advice = "Run `raygate keys create NAME` to create a key."
        if is_rollback:
            advice = "A rollback revives no revoked key. To bring the old keys back, apply the file that had them."
        print(f"Warning: `keys` is empty, so only keys in the store are admitted. {advice}")


def print_health_warnings(file: ServeFile) -> None:
    for warning in Client(file.name).health().get("warnings", ()):
        print(f"Warning: {warning}")
