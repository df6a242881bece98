"""This module checks a JWT, and says whose it is. Only a gateway with `jwt` imports it."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import jwt

from gateway.access.teams import Team
from gateway.config.sign_on import JwtConfig
from gateway.conversation import Json
from gateway.errors import GatewayError
from gateway.sse.payloads import objects_at

# With a symmetric algorithm, anyone who has the issuer's public key could sign.
_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")
_CLOCK_SKEW_S = 60  # by which the issuer's clock may be ahead
_REQUIRED = ["exp", "iss", "aud", "sub"]
_PROBLEMS: dict[type[Exception], str] = {
    jwt.InvalidAudienceError: "is for another audience",
    jwt.InvalidIssuerError: "is from another issuer",
    jwt.ImmatureSignatureError: "is not valid yet",
    jwt.ExpiredSignatureError: "has expired",
    jwt.MissingRequiredClaimError: "lacks one of the claims exp, iss, aud and sub",
}


class Identity(NamedTuple):
    subject: str
    groups: frozenset[str]  # the values of the claim that picks the team
    expires_at: float

    def team_among(self, teams: Iterable[Team]) -> Team:
        """Return the first team that the token names, or raise a 401 if there is none or its time is over."""
        if self.expires_at <= time.time():
            raise refused("has expired")
        for team in teams:
            if not self.groups.isdisjoint(team.groups or [team.name]):
                return team
        raise refused("names no team of this gateway")


def refused(problem: str) -> GatewayError:
    return GatewayError(f"The token {problem}.", 401, "invalid_api_key")


class SigningKeys:
    """These are the keys of an issuer's JWK set that can verify a signature."""

    def __init__(self, key_set: Json) -> None:
        self._keys: list[tuple[jwt.PyJWK, Any]] = []  # each with the algorithm that it states, if it does
        for given in objects_at(key_set, "keys"):
            if given.get("use", "sig") == "sig":
                with suppress(jwt.PyJWTError, ValueError, TypeError):  # an issuer may also list kinds that are new
                    self._keys.append((jwt.PyJWK(given), given.get("alg")))

    def __len__(self) -> int:
        return len(self._keys)

    def have_signed(self, token: str) -> bool:
        header = jwt.get_unverified_header(token)
        algorithm = header["alg"]
        for key, own_algorithm in self._keys:
            if own_algorithm in (None, algorithm) and header.get("kid") in (None, key.key_id):
                with suppress(jwt.PyJWTError, TypeError, ValueError):  # the last two for a key of another type
                    jwt.PyJWS().decode(token, key.key, algorithms=[algorithm])
                    return True
        return False


def claimed_identity(token: str, config: JwtConfig) -> Identity:
    """Check all but the signature, or raise a 401. So a token that could never be admitted causes no other work."""
    checks: Any = dict.fromkeys(["verify_exp", "verify_nbf", "verify_aud", "verify_iss", "verify_sub"], True)
    try:
        whole = jwt.decode_complete(
            token,
            options=checks | {"verify_signature": False, "require": _REQUIRED},
            audience=config.audience,
            issuer=[config.issuer, f"{config.issuer}/"],
            leeway=_CLOCK_SKEW_S,
        )
        claims = whole["payload"]
        expires_at = float(claims["exp"])
    except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise refused(_PROBLEMS.get(type(error), "cannot be read")) from None
    if whole["header"].get("alg") not in _ALGORITHMS:
        raise refused("is not signed with a public key's algorithm")
    if not claims["sub"]:
        raise refused("has no subject")
    return Identity(claims["sub"], _values_of(claims, config.team_claim), expires_at)


def _values_of(claims: Json, name: str) -> frozenset[str]:
    value: Any = claims.get(name)  # a claim's own name may have dots, as a URL does
    if value is None:
        value = claims
        for step in name.split("."):
            value = value.get(step) if isinstance(value, dict) else None
    if not isinstance(value, list):
        value = [value]
    return frozenset(str(item) for item in value if type(item) in (str, int))
