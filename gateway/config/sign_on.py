"""This module defines and checks the settings of single sign-on."""

from typing import Annotated

from pydantic import Field, field_validator
from yarl import URL

from gateway.access.exposure import is_loopback
from gateway.validation import ONE_OR_MANY, Section


class JwtConfig(Section):
    """A JWT from this issuer is taken wherever a key is."""

    issuer: str
    """This is the issuer's URL, as its tokens have it in `iss`. Its keys are found by OpenID Connect's discovery."""
    audience: Annotated[list[str], ONE_OR_MANY]
    """A token's `aud` must have one of these."""
    team_claim: str = Field("groups", min_length=1)
    """This claim picks the team: the first in `teams` that it names. Dots lead into an object, as in
    `realm_access.roles`."""

    @field_validator("issuer")
    @classmethod
    def _check_issuer(cls, given: str) -> str:
        issuer = given.strip().removesuffix("/.well-known/openid-configuration").rstrip("/")
        if not is_secure(URL(issuer)):
            raise ValueError("it should start with https://, since whoever can answer for it can sign in as anyone")
        return issuer

    @field_validator("audience")
    @classmethod
    def _check_audience(cls, given: list[str]) -> list[str]:
        if not given or not all(given):
            raise ValueError("it is required, or a token for any other application would be admitted")
        return given


def is_secure(url: URL) -> bool:
    if not url.host:
        return False
    return url.scheme == "https" or (url.scheme == "http" and is_loopback(url.host))
