"""This module remembers the config that ran before the last change, for `raygate rollback`."""

import orjson

from deployments.cli.changes.revocation import without_revoked_keys
from deployments.cluster.applications import App, user_config_of
from deployments.cluster.change_note import clear_note, mark_of
from deployments.cluster.ray_internals import read_shared, write_shared
from gateway.errors import ConfigError


class History:
    """A history holds one earlier config of one gateway. The cluster keeps it for as long as it runs."""

    def __init__(self, gateway: str) -> None:
        self._gateway = gateway
        self._key = f"history/{gateway}"
        self._replaced: bytes | None = None

    def record(self, before: dict[str, App], stages: list[dict[str, App]]) -> None:
        """Record a change before it is made, so that one which is cut off at any stage can be rolled back too."""
        self._replaced = read_shared(self._key)
        record = {"before": before, "after": [mark_of(stage[self._gateway]) for stage in stages]}
        write_shared(self._key, orjson.dumps(record, option=orjson.OPT_NON_STR_KEYS))

    def take_back(self) -> None:
        """Forget the last record, since a change that was undone does not count as one."""
        write_shared(self._key, self._replaced)

    def clear(self) -> None:
        write_shared(self._key, None)
        clear_note(self._gateway)

    def config_before(self, now: App) -> dict[str, App]:
        """Return the earlier applications, without the keys that have been revoked since."""
        saved = read_shared(self._key)
        if saved is None:
            raise ConfigError("there is no earlier config: this gateway has not been changed since it started")
        record = orjson.loads(saved)
        if mark_of(now) not in record["after"]:
            raise ConfigError("the running config did not come from `raygate apply`, so the one before is not known")
        apps: dict[str, App] = record["before"]
        for name, app in apps.items():
            apps[name], _ = without_revoked_keys(app, user_config_of(now))
        return apps
