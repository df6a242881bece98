"""This module defines API keys, and finds a caller's.

Only their hashes are kept. A key is random, so a plain SHA-256 cannot be reversed.
"""

import hashlib
import math
import re
import secrets
import time
from collections.abc import Collection, Iterable
from typing import Annotated, Any

from pydantic import Field, field_validator

from gateway.access.teams import NAME_PATTERN, Rate, Team
from gateway.errors import GatewayError
from gateway.usage.budgets import Budget
from gateway.usage.days import as_text, read_moment
from gateway.validation import ONE_OR_MANY, Section

_DIGEST = re.compile("[0-9a-f]{64}")
_NEW_KEY = re.compile(r"rg-[\w-]{43}")


class Key(Section):
    """A key admits a caller, and says what that caller may use."""

    name: str = Field(pattern=NAME_PATTERN, max_length=64)
    """The name stands for the key in logs, metrics and usage, and owns what the key stores."""
    sha256: Annotated[list[str], ONE_OR_MANY] = Field(repr=False)
    """This is the key's hash, which `raygate key` prints. List two while you rotate the key."""
    team: str | None = None
    """The key belongs to this team, whose models, limits and budget apply beside its own."""
    models: Annotated[list[str] | None, ONE_OR_MANY] = None
    """The key may use only these local models, LoRAs and upstreams. By default it may use all. Aliases cannot be
    listed."""
    requests_per_minute: Rate | None = None
    """The key may send this many requests a minute."""
    tokens_per_minute: Rate | None = None
    """The key may use this many tokens a minute. Prompt tokens count, cached or not, and so do output tokens."""
    concurrent_requests: Rate | None = None
    """The key may have this many requests open at once."""
    private_cache: bool | None = None
    """If true, the key has a prefix cache of its own. That is the default, except in a team, whose keys share one.
    Keys with no team that have `false` share another."""
    admin: bool = False
    """If true, the key may use the routes under `/admin/`, and so see all of the console and manage the stored keys."""
    expires: str | None = None
    """The key works through this day or until this time, in UTC, as in `2027-06-30` or `2027-06-30T18:00Z`."""
    budget: Budget | None = None
    """This limits the key's tokens or cost."""
    capture: bool | None = None
    """If true, the key's prompts and replies are stored. The default is its team's setting, or else the gateway's."""
    inherits: str | None = Field(None, pattern=r"^key-\d{1,9}$")
    """The key takes over what was stored under this earlier name, such as `key-1`. `--api-key` sets it."""

    @field_validator("sha256")
    @classmethod
    def _check_digests(cls, given: list[str]) -> list[str]:
        digests = digests_in(given)
        if not digests or not all(_DIGEST.fullmatch(digest) for digest in digests):
            raise ValueError(
                "it should be 64 hex digits: the hash of the key, not the key itself. `raygate key` prints both"
            )
        return digests

    @field_validator("expires", mode="before")
    @classmethod
    def _check_expiry(cls, given: Any) -> str | None:
        if given is None:
            return None
        read_moment(str(given), is_end=True)
        return str(given)

    @property
    def expires_at(self) -> float:
        if not self.expires:
            return math.inf
        return read_moment(self.expires, is_end=True)

    def expiry_error(self) -> GatewayError | None:
        if self.expires_at <= time.time():
            return GatewayError(f"The API key expired at {as_text(self.expires_at)}.", 401, "invalid_api_key")
        return None

    @property
    def id(self) -> str:
        """Return what the key's data, limits and usage are kept under. For a key in the config, that is its name."""
        return self.name

    @property
    def label(self) -> str:
        return f"key '{self.name}'"

    @property
    def team_settings(self) -> Team | None:
        return None

    @property
    def holders(self) -> "tuple[Holder, ...]":
        """Return the key and its team. A request must stay within the limits and the budget of each."""
        team = self.team_settings
        if team is None:
            return (self,)
        return (self, team)

    @property
    def party(self) -> str:
        """Return the id of its team, or else its own. What is scarce is shared equally among parties."""
        return self.holders[-1].id

    @property
    def has_budget(self) -> bool:
        return any(holder.budget for holder in self.holders)

    @property
    def has_all_models(self) -> bool:
        return all(holder.models is None for holder in self.holders)

    @property
    def owner(self) -> str | None:
        """Return the id that owns what the key stores, or None for a caller with no key."""
        if not self.sha256:
            return None
        return self.id

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models

    def check_admin(self) -> None:
        if not self.admin:
            raise GatewayError("This route needs a key that has `admin: true`.", 403, "permission_denied")

    def may_read(self, owner: str | None) -> bool:
        """Return whether the key may read what `owner` stored."""
        if self is PYTHON or owner == self.owner:
            return True
        # What was stored with no key may be anybody's, so of the keys only an admin's reads it.
        return owner is None and self.admin

    def salted(self, cache_salt: str | None) -> str | None:
        """Return the salt for the engine. Every salt is hashed, so no caller can send the one that stands for a key."""
        if self.team is not None and not self.private_cache:
            return digest_of(f"team:{self.team}:{cache_salt or ''}")
        if self.private_cache is not False:
            return digest_of(f"key:{self.id}:{cache_salt or ''}")
        if not cache_salt:
            return cache_salt
        return digest_of(f"shared:{cache_salt}")


class AdmittedKey(Key):
    """This is a key together with what its own settings cannot say: its id, and its team's settings."""

    given_id: str
    given_team: Team | None

    @classmethod
    def of(cls, key: Key, id: str, team: Team | None) -> "AdmittedKey":
        return cls.model_construct(**vars(key), given_id=id, given_team=team)

    @property
    def id(self) -> str:
        return self.given_id

    @property
    def team_settings(self) -> Team | None:
        return self.given_team

    @property
    def owner(self) -> str:
        return self.given_id

    def may_use(self, model: str) -> bool:
        return super().may_use(model) and (self.given_team is None or self.given_team.may_use(model))


Holder = Key | Team

# These stand for callers without a key. No configured name has parentheses.
ANYONE = Key.model_construct(name="(open)", sha256=[], private_cache=False)
PYTHON = Key.model_construct(name="(python)", sha256=[], private_cache=False)
UNKNOWN_KEY = Key.model_construct(name="(none)", sha256=[], models=[])


def key_for_replay(model: str) -> Key:
    """Return a key with no team and no limits. It may use no other model, so its requests have no fallback."""
    return Key.model_construct(name="(replay)", sha256=[], models=[model])


def digest_of(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def new_key() -> str:
    return f"rg-{secrets.token_urlsafe(32)}"


def looks_like_key(secret: str) -> bool:
    return _NEW_KEY.fullmatch(secret) is not None


def has_rate_limits(holder: Holder) -> bool:
    return bool(holder.requests_per_minute or holder.tokens_per_minute or holder.concurrent_requests)


def with_team(key: Key, teams: Iterable[Team]) -> Key:
    """Return a key of the config with its team's settings."""
    for team in teams:
        if team.name == key.team:
            return AdmittedKey.of(key, key.name, team)
    return key


def key_of_flag(digest: str, number: int) -> dict[str, Any]:
    """Return the config's entry for the secret that stands in that place of `--api-key`.

    A name owns what is stored, and gateways of one user share a store. So the name follows from the secret.
    """
    name = "key-" + digest_of(f"name:{digest}")[:12]
    return {"name": name, "sha256": digest, "admin": True, "inherits": f"key-{number}"}


def digests_in(setting: Any) -> list[str]:
    """Return the hashes in a key's `sha256`, as the config has it, each once."""
    if not isinstance(setting, list):
        setting = [setting]
    digests = [str(digest).strip().lower() for digest in setting]
    return list(dict.fromkeys(digests))


def not_revoked_by(edit: Any, digests: list[str]) -> list[str]:
    """Return the digests that an edited `user_config` still has under `keys`, or all of them if it admits anyone.

    The edit may be invalid.
    A mistake in a key's own entry does not revoke it, so a hash counts wherever it stands in the list.
    """
    if not isinstance(edit, dict) or edit.keys().isdisjoint({"keys", "jwt"}):
        return digests
    text = repr(edit.get("keys", edit)).lower()
    return [digest for digest in digests if digest in text]


class Keyring:
    """A keyring finds a key of the config, for a caller or for stored work."""

    def __init__(self, keys: Iterable[Key], teams: Collection[Team] = ()) -> None:
        self._by_digest: dict[str, Key] = {}
        self._by_name: dict[str, Key] = {PYTHON.name: PYTHON}
        for given in keys:
            key = with_team(given, teams)
            self._by_digest.update(dict.fromkeys(key.sha256, key))
            self._by_name[key.name] = key
            if key.inherits:
                self._by_name.setdefault(key.inherits, key)

    def named(self, name: str) -> Key | None:
        """Return the key that has left work behind under this name, or None if it is revoked."""
        return self._by_name.get(name)

    def with_digest(self, digest: str) -> Key | None:
        return self._by_digest.get(digest)

    def find(self, offered: Iterable[str]) -> Key:
        for secret in offered:
            key = self.with_digest(digest_of(secret))
            if key is not None:
                return key
        return UNKNOWN_KEY


def unauthorized(has_offered: bool) -> GatewayError:
    if has_offered:
        message = "The API key is not valid."
    else:
        message = "This gateway needs an API key: send it as `Authorization: Bearer`, `x-api-key` or `x-goog-api-key`."
    return GatewayError(message, 401, "invalid_api_key")
