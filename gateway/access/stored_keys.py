"""These are the keys that the store has, and an ingress's copy of them."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, Self

from msgspec import Struct, json, structs

from gateway.access.keys import AdmittedKey, Key, digest_of
from gateway.access.teams import Team
from gateway.conversation import Json
from gateway.usage.records import printable

KEY = "key"
# A row of this kind stands for a JWT's subject. It admits nobody, and tells whose team pays for its stored work.
SUBJECT = "subject"
FOREVER = 2.0**53
_LIMITS = ("budget", "requests_per_minute", "tokens_per_minute", "concurrent_requests")


class StoredKey(Struct, frozen=True, gc=False):
    """This is one row of the store. Its settings are parsed only when it is used, since there may be very many."""

    id: str  # which owns the key's data. Unlike a name, it is never used again.
    kind: str
    name: str
    settings: bytes  # JSON, as in the config but with no `name` and `sha256`
    secrets: dict[str, float]  # each hash, with the time until which it is valid
    created_at: float
    created_by: str
    is_revoked: bool = False
    # The store sets these two. Each change has a higher revision than all before it.
    revision: int = 0
    changed_at: float = 0

    def rotated(self, digest: str, grace_s: float, now: float) -> Self:
        """Return the key with a new secret. No earlier one outlasts the grace."""
        secrets = {digest: FOREVER}
        for earlier, until in self.secrets.items():
            until = min(until, now + grace_s)
            if until > now:
                secrets[earlier] = until
        return structs.replace(self, secrets=secrets)

    def revoked(self) -> Self:
        return structs.replace(self, secrets={}, is_revoked=True)

    @property
    def fields(self) -> Json:
        fields: Json = json.decode(self.settings)
        return fields

    @property
    def has_limits(self) -> bool:
        return not self.fields.keys().isdisjoint(_LIMITS)

    def as_key(self) -> Key:
        """Parse the settings, or raise a ConfigError."""
        return Key.read(self.fields | {"name": self.name, "sha256": list(self.secrets)}, "")

    def described(self, now: float) -> Json:
        """Return what an admin is shown, which has no hash."""
        graces = [until for until in self.secrets.values() if now < until < FOREVER]
        old_secret_expires_at = None
        if graces:
            old_secret_expires_at = math.ceil(max(graces))
        return {
            "name": self.name,
            "source": "store",
            **self.fields,
            "created_at": int(self.created_at),
            "created_by": self.created_by,
            "old_secret_expires_at": old_secret_expires_at,
        }


class KeyIndex:
    """This has the rows that are not revoked, so that finding a key asks no database."""

    def __init__(self) -> None:
        self.newest: StoredKey | None = None  # the last change that it has
        self.has_had_keys = False
        self.names: set[str] = set()  # of all its keys, the revoked ones too
        self.by_id: dict[str, StoredKey] = {}
        self._by_digest: dict[str, StoredKey] = {}

    def take(self, changed: Iterable[StoredKey]) -> None:
        """Take changed rows, in the order of their revisions."""
        for row in changed:
            self.newest = row
            if row.kind == KEY:
                self.has_had_keys = True
                self.names.add(row.name)
            before = self.by_id.pop(row.id, None)
            if before:
                for digest in before.secrets:
                    del self._by_digest[digest]
            if not row.is_revoked:
                self.by_id[row.id] = row
                self._by_digest.update(dict.fromkeys(row.secrets, row))

    def find(self, digest: str, now: float) -> StoredKey | None:
        row = self._by_digest.get(digest)
        if row is None or row.secrets[digest] <= now:
            return None
        return row

    def keys(self) -> Iterator[StoredKey]:
        return (row for row in list(self.by_id.values()) if row.kind == KEY)


def subject_id(issuer: str, subject: str) -> str:
    return "jwt:" + digest_of(ascii([issuer, subject]))[:48]


def subject_name(subject: str) -> str:
    """Return a subject's name in logs and usage. No key's name has a colon."""
    return f"jwt:{printable(subject)}"


def subject_settings(issuer: str, team: Team) -> bytes:
    return json.encode({"issuer": issuer, "team": team.name})


def key_of_subject(id: str, name: str, team: Team) -> AdmittedKey:
    fields: dict[str, Any] = {"name": name, "sha256": [], "team": team.name}
    return AdmittedKey.of(Key.model_construct(**fields), id, team)
