"""This module reads what an admin asks of the keys in the store."""

import heapq
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from pydantic import AliasChoices, Field, field_validator

from gateway.access.keys import Key
from gateway.access.stored_keys import StoredKey
from gateway.config.live import LiveConfig
from gateway.config.models import ModelSpec
from gateway.config.reading import check_stored_key
from gateway.conversation import Json
from gateway.errors import ConfigError, GatewayError, dotted, invalid
from gateway.protocols.common.wire import WireModel
from gateway.usage.days import DAY_S, as_timestamp, read_duration
from gateway.validation import Section

_NOT_FOR_STORE = ("sha256", "inherits")


def read_new_key(fields: Mapping[str, Any], digest: str, config: LiveConfig, models: Collection[ModelSpec]) -> Key:
    """Check a new key's settings as the config's are checked, or raise a 400."""
    for name in _NOT_FOR_STORE:
        if name in fields:
            raise invalid(name, "only a key in the config file has it")
    given = {name: value for name, value in fields.items() if value is not None}
    lifetime_s = read_duration(str(given.get("expires")))
    if lifetime_s is not None:
        given["expires"] = as_timestamp(time.time() + min(lifetime_s, 36500 * DAY_S))

    try:
        key = Key.read(given | {"sha256": digest}, "")
        check_stored_key(key, config, models)
    except ConfigError as error:
        raise _as_refusal(error) from None
    if key.expiry_error():
        raise invalid("expires", "it is in the past")
    return key


def settings_of(key: Key) -> Json:
    return key.model_dump(mode="json", exclude={"name", *_NOT_FOR_STORE}, exclude_defaults=True)


class Rotation(Section):
    grace_s: float = Field(0, ge=0, le=366 * DAY_S, validation_alias=AliasChoices("grace", "grace_s"))

    @field_validator("grace_s", mode="before")
    @classmethod
    def _read_duration(cls, given: Any) -> Any:
        seconds = read_duration(str(given))
        if seconds is not None:
            return seconds
        if isinstance(given, str) and not given.replace(".", "", 1).isdecimal():
            raise ValueError("it should be a number of seconds, or a time such as 30m, 1h or 7d")
        return given or 0

    @classmethod
    def grace_in(cls, fields: Mapping[str, Any]) -> float:
        """Return how long the old secret stays valid, or raise a 400."""
        try:
            return cls.read(dict(fields), "body").grace_s
        except ConfigError as error:
            raise _as_refusal(error) from None


class KeysPage(WireModel):
    after: str = ""
    search: str = ""
    limit: int = Field(1000, ge=1, le=10_000)

    def of(self, in_file: Iterable[Key], stored: Iterable[StoredKey], now: float) -> Json:
        keys: list[Key | StoredKey] = [*in_file, *stored]
        search = self.search.lower()
        wanted = [key for key in keys if key.name > self.after and search in key.name.lower()]
        # A name may be in the file and in the store, and the next page begins after both.
        names = set(heapq.nsmallest(self.limit, {key.name for key in wanted}))
        shown = sorted((key for key in wanted if key.name in names), key=lambda key: key.name)
        return {"object": "list", "data": [_described(key, now) for key in shown], "has_more": len(wanted) > len(shown)}


class ChangesPage(WireModel):
    name: str | None = None
    before: int | None = Field(None, ge=0, lt=2**63)
    limit: int = Field(1000, ge=1, le=10_000)


def _described(key: Key | StoredKey, now: float) -> Json:
    if isinstance(key, StoredKey):
        return key.described(now)
    return {"name": key.name, "source": "file", **settings_of(key)}


def _as_refusal(error: ConfigError) -> GatewayError:
    problem = error.problem
    if error.suggestion:
        problem += f" (did you mean {error.suggestion}?)"
    return invalid(dotted(error.place.steps).removeprefix("body.") or "body", problem)
