"""`Access` finds a caller's key: in the config, in the store, or from a JWT."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from cachetools import LRUCache

from deployments.cluster.replica_status import ReplicaStatus
from deployments.ingress.catalog.key_copy import KeyCopy
from deployments.store import keys
from deployments.store.store import STORE_UNAVAILABLE, Store
from deployments.util.tasks import spawn
from gateway.access import stored_keys
from gateway.access.exposure import is_loopback
from gateway.access.keys import (
    ANYONE,
    PYTHON,
    UNKNOWN_KEY,
    AdmittedKey,
    Key,
    Keyring,
    digest_of,
    looks_like_key,
    unauthorized,
)
from gateway.access.stored_keys import KEY, SUBJECT, StoredKey
from gateway.access.teams import Team
from gateway.config.live import LiveConfig
from gateway.errors import Blame, ConfigError, GatewayError, Place, unavailable

if TYPE_CHECKING:
    from deployments.ingress.catalog.issuer import Issuer

_PARSED_KEYS = 10_000
_CONTROLLER_WAIT_S = 1


class Admission(NamedTuple):
    """This is a caller's key, and the error that it gets if it is not admitted. An expired key has both."""

    key: Key
    refusal: GatewayError | None


class Access:
    def __init__(self, replicas: ReplicaStatus) -> None:
        self.stored = KeyCopy(self._take_changes)
        self.issuer: Issuer | None = None
        # It is told of stored keys ahead of their first request, and takes as many as it has room for.
        self.on_new_keys: Callable[[Iterable[Key]], None] = lambda _: None
        self._replicas = replicas
        self._config = LiveConfig(keys=[])
        self._teams: dict[str, Team] = {}
        self._keyring = Keyring([])
        self._parsed: LRUCache[tuple[str, float], Key] = LRUCache(_PARSED_KEYS)  # by a row's id and time of change
        self._guarded_names: set[str] = set()  # which any config so far has had under a guard's `keys`

    def check_change(self, config: LiveConfig) -> None:
        """Raise ConfigError for a mistake in the next config that only the store's keys can show."""
        if not self.stored.is_read:
            return
        if _address_in(config) == _address_in(self._config):
            for guard, name in self._unknown_guarded_keys(config):
                if name not in self._guarded_names:
                    problem = f"no key is named '{name}', so it would guard nobody. Correct it, or create the key first"
                    raise ConfigError(problem, Place(("keys",), "guard", guard), about=name)
        elif self.stored.index.has_had_keys and not (config.needs_key or self._config.needs_key):
            raise ConfigError(
                "only the keys in the present store close this gateway, so this change could open it to everybody. "
                "Add `keys: []`",
                Place(("user_config", "store")),
            )

    @property
    def guard_warning(self) -> str | None:
        """Name the keys that guards wait for. A gateway must be able to start before its stored keys exist."""
        if not self.stored.is_read:
            return None
        unknown = self._unknown_guarded_keys(self._config)
        return " ".join(f"The guard '{guard}' names '{name}', which is no key." for guard, name in unknown) or None

    def _unknown_guarded_keys(self, config: LiveConfig) -> Iterator[tuple[str, str]]:
        """Yield a guard's name and a name under its `keys`, for each such name that stands for no caller."""
        in_config = {ANYONE.name, PYTHON.name, *(key.name for key in config.keys or ())}
        for guard in config.guards:
            for name in guard.keys or ():
                is_subject = config.jwt is not None and name.startswith(stored_keys.subject_name(""))
                if not (is_subject or name in in_config or name in self.stored.index.names):
                    yield guard.name, name

    def configure(self, config: LiveConfig) -> None:
        self._config = config
        self._guarded_names.update(name for guard in config.guards for name in guard.keys or ())
        self._teams = {team.name: team for team in config.teams}
        self._keyring = Keyring(config.keys or [], config.teams)
        self._parsed.clear()
        if config.jwt == (self.issuer and self.issuer.config):
            return
        if self.issuer:
            spawn(self.issuer.stop(), detached=True)
        self.issuer = None
        if config.jwt:
            from deployments.ingress.catalog.issuer import Issuer  # here, so that only `jwt` loads its library

            self.issuer = Issuer(config.jwt)

    async def stop(self) -> None:
        self.stored.stop()
        if self.issuer:
            await self.issuer.stop()

    @property
    def is_closed(self) -> bool:
        """Tell whether callers are known to need a key. Revoking the last stored key does not open the gateway."""
        return self._config.needs_key or self.stored.index.has_had_keys

    @property
    def has_several_keys(self) -> bool:
        return self.issuer is not None or len(self._config.keys or ()) + len(self.stored.index.by_id) > 1

    async def admit(self, offered: Sequence[str]) -> Admission:
        """Return the first valid key, since an SDK may send a placeholder in one header and the key in another."""
        try:
            key = await self._find(offered)
        except GatewayError as error:
            return Admission(UNKNOWN_KEY, error.with_traceback(None))
        return Admission(key, key.expiry_error())

    def with_id(self, id: str) -> Key | None:
        """Return the key that has left work behind under this id, or None if it is revoked."""
        if id == ANYONE.id:
            if self.is_closed or not self.stored.is_read:
                return None
            return ANYONE
        row = self.stored.index.by_id.get(id)
        if row is None:
            return self._keyring.named(id)
        with suppress(GatewayError):
            return self._key_of(row)
        return None

    def stored_with_limits(self, rows: Iterable[StoredKey]) -> Iterator[Key]:
        """Parse the valid keys among the rows that have a rate limit or a budget. This may run in a thread."""
        for row in rows:
            if row.kind == KEY and not row.is_revoked and row.has_limits:
                with suppress(GatewayError):
                    yield self._parse(row)

    async def is_on_loopback(self) -> bool:
        if self._replicas.http_host is None:
            with suppress(GatewayError):
                await self._replicas.read(_CONTROLLER_WAIT_S)
        return is_loopback(self._replicas.http_host or "")

    async def _find(self, offered: Sequence[str]) -> Key:
        key = self._with_secret(offered)
        if key:
            return key
        if self.issuer:
            tokens = [secret for secret in offered if secret.count(".") == 2]
            if tokens:
                return await self._signed_in(self.issuer, tokens)

        if not self.stored.is_read:
            await self.stored.first_try()
            key = self._with_secret(offered)
            if key:
                return key
        if not self.stored.is_read and await self._depends_on_store(offered):
            message = "API keys cannot be checked, since the store has not answered since this ingress started."
            raise unavailable(message, STORE_UNAVAILABLE, Blame.GATEWAY)
        if self.is_closed:
            raise unauthorized(has_offered=bool(offered))
        return ANYONE

    async def _depends_on_store(self, offered: Sequence[str]) -> bool:
        """Tell whether a caller must wait for the store, which alone knows if the gateway is open or has its key."""
        if self.is_closed:
            return any(map(looks_like_key, offered))
        return self.stored.had_keys_before or not await self.is_on_loopback()

    def _with_secret(self, offered: Sequence[str]) -> Key | None:
        for secret in offered:
            digest = digest_of(secret)
            key = self._keyring.with_digest(digest)
            if key:
                return key
            row = self.stored.index.find(digest, time.time())
            if row:
                return self._key_of(row)
        return None

    def _key_of(self, row: StoredKey) -> Key:
        key = self._parsed.get((row.id, row.changed_at))
        if key is None:
            key = self._parse(row)
            self._parsed[row.id, row.changed_at] = key
        return key

    def _parse(self, row: StoredKey) -> Key:
        """Return a row's key under the present config, or raise a 401."""
        if row.kind == SUBJECT:
            fields = row.fields
            if self.issuer is None or fields["issuer"] != self.issuer.config.issuer:
                raise unauthorized(has_offered=True)
            return stored_keys.key_of_subject(row.id, row.name, self._team_named(fields["team"]))

        try:
            key = row.as_key()
        except ConfigError:
            raise GatewayError("The API key has settings of a later release.", 401, "invalid_api_key") from None
        team = None
        if key.team is not None:
            team = self._team_named(key.team)
        return AdmittedKey.of(key, row.id, team)

    def _team_named(self, name: str) -> Team:
        if name not in self._teams:  # without its team's limits, the key could do more than it was meant to
            raise GatewayError(f"The API key's team '{name}' is no longer in the config.", 401, "invalid_api_key")
        return self._teams[name]

    def _take_changes(self, rows: list[StoredKey]) -> None:
        self.on_new_keys(self.stored_with_limits(rows))

    # Single sign-on

    async def _signed_in(self, issuer: "Issuer", tokens: list[str]) -> Key:
        for token in tokens[:-1]:
            with suppress(GatewayError):
                return await self._key_of_token(issuer, token)
        return await self._key_of_token(issuer, tokens[-1])

    async def _key_of_token(self, issuer: "Issuer", token: str) -> Key:
        identity = await issuer.identity_of(token)
        team = identity.team_among(self._config.teams)
        id = stored_keys.subject_id(issuer.config.issuer, identity.subject)
        return stored_keys.key_of_subject(id, stored_keys.subject_name(identity.subject), team)

    async def note_subject(self, key: Key, store: Store) -> None:
        """Store the team of a JWT's subject, so that any ingress can go on with its work after the token is gone."""
        team = key.team_settings
        if self.issuer is None or team is None or key.sha256:
            return
        settings = stored_keys.subject_settings(self.issuer.config.issuer, team)
        known = self.stored.index.by_id.get(key.id)
        if known and known.settings == settings:
            return
        row = StoredKey(key.id, SUBJECT, key.name, settings, {}, time.time(), "")
        await store.write(partial(keys.put, key=row))
        await self.stored.refresh()


def _address_in(config: LiveConfig) -> str | None:
    if config.store is None:
        return None
    return config.store.url or "default"
