"""API keys. Only their hashes are kept: a key is random, so a plain SHA-256 cannot be reversed."""

import hashlib
import secrets
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field, field_validator

from gateway.errors import GatewayError
from gateway.validation import ONE_OR_MANY, Section

Rate = Annotated[int, Field(ge=1, lt=2**63)]


class Key(Section):
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.@+-]*$", max_length=64)
    sha256: str = Field(repr=False)
    models: Annotated[list[str] | None, ONE_OR_MANY] = None  # None for all
    requests_per_minute: Rate | None = None
    tokens_per_minute: Rate | None = None
    concurrent_requests: Rate | None = None
    private_cache: bool = False
    admin: bool = False

    @field_validator("sha256")
    @classmethod
    def _check_digest(cls, given: str) -> str:
        digest = given.strip().lower()
        if len(digest) != 64 or digest.strip("0123456789abcdef"):
            raise ValueError(
                "it should be 64 hex digits: the hash of the key, not the key itself. `raygate key` prints both"
            )
        return digest

    @property
    def is_limited(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute or self.concurrent_requests)

    @property
    def owner(self) -> str | None:
        """Of the responses that it stores."""
        return self.name if self.sha256 else None

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models

    def may_read(self, owner: str | None) -> bool:
        return owner in (None, self.owner) or self is PYTHON

    def salted(self, cache_salt: str | None) -> str | None:
        """Every salt is hashed, so that no caller can send the one that stands for a key."""
        if self.private_cache:
            return digest_of(f"key:{self.sha256}{cache_salt or ''}")
        return cache_salt and digest_of(f"shared:{cache_salt}")


# Callers without a key. No configured name has parentheses.
ANYONE = Key.model_construct(name="(open)", sha256="")
PYTHON = Key.model_construct(name="(python)", sha256="")
UNKNOWN_KEY = Key.model_construct(name="(none)", sha256="", models=[])


def digest_of(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def new_key() -> str:
    return f"rg-{secrets.token_urlsafe(32)}"


def is_revoked_by(edit: Any, digest: str) -> bool:
    """Whether an edited `user_config`, which may be invalid, has `keys` and no longer has this one among them.

    A mistake in a key's own entry does not revoke it, so the hash counts wherever it stands in the list.
    """
    return isinstance(edit, dict) and "keys" in edit and digest.strip().lower() not in repr(edit["keys"]).lower()


class Keyring:
    def __init__(self, keys: list[Key] | None) -> None:
        self._by_digest = None if keys is None else {key.sha256: key for key in keys}

    def named(self, name: str) -> Key | None:
        """For work that a key has left behind. None if it is revoked."""
        keys = [ANYONE] if self._by_digest is None else self._by_digest.values()
        return next((key for key in (PYTHON, *keys) if key.name == name), None)

    def find(self, offered: Iterable[str]) -> Key:
        """An SDK may send a placeholder in one header and the key in another."""
        if self._by_digest is None:
            return ANYONE
        return next(filter(None, (self._by_digest.get(digest_of(each)) for each in offered)), UNKNOWN_KEY)


def unauthorized(has_offered: bool) -> GatewayError:
    missing = "This gateway needs an API key: send it as `Authorization: Bearer`, `x-api-key` or `x-goog-api-key`."
    return GatewayError("The API key is not valid." if has_offered else missing, 401, "invalid_api_key")
