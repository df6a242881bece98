"""An `Issuer` keeps the signing keys of the config's JWT issuer, and verifies tokens with them."""

import asyncio
import math
import time

import aiohttp
import orjson
from cachetools import LRUCache
from yarl import URL

from deployments.ingress.catalog.upstream_http import Connections
from deployments.util.log import logger
from deployments.util.tasks import spawn, supervise
from gateway.access.keys import digest_of
from gateway.access.tokens import Identity, SigningKeys, claimed_identity, refused
from gateway.config.sign_on import JwtConfig, is_secure
from gateway.conversation import Json
from gateway.errors import Blame, unavailable
from gateway.sse.payloads import text_at

_PERIOD_S = 300  # so a key that the issuer has withdrawn is trusted this much longer at most
_RETRY_S = 5
_ASKED_PAUSE_S = 10  # however many unknown tokens come, they cause one fetch in this time
_FETCH_S = 10
_REMEMBERED_TOKENS = 20_000


class _Unusable(Exception):
    """The issuer has answered something else than it should."""


class Issuer:
    """While the issuer is down, the keys that it last gave stay in use."""

    def __init__(self, config: JwtConfig) -> None:
        self.config = config
        self.problem: str | None = None  # why the last fetch has failed
        self._connections = Connections()
        self._key_set: Json = {}
        self._keys = SigningKeys({})
        self._verified: LRUCache[str, Identity] = LRUCache(_REMEMBERED_TOKENS)  # by the token's hash
        self._asked_at = -math.inf
        self._fetching = spawn(self._fetch(), detached=True)
        self._renewing = supervise(self._keep_current(), "the renewal of the issuer's keys")

    async def stop(self) -> None:
        self._renewing.cancel()
        await asyncio.wait([self._fetching])
        await self._connections.close()

    async def identity_of(self, token: str) -> Identity:
        """Return whose token it is, or raise. The caller must check that it has not expired since."""
        digest = digest_of(token)
        identity = self._verified.get(digest)
        if identity:
            return identity

        identity = claimed_identity(token, self.config)
        if not self._keys.have_signed(token):
            await self._look_for_new_keys()
            if not self._keys:
                message = "The token cannot be checked, since its issuer's keys cannot be fetched."
                raise unavailable(message, "issuer_unavailable", Blame.GATEWAY)
            if not self._keys.have_signed(token):
                raise refused("is not signed by any of its issuer's keys")
        self._verified[digest] = identity
        return identity

    async def _look_for_new_keys(self) -> None:
        if self._fetching.done():
            if time.monotonic() - self._asked_at < _ASKED_PAUSE_S or self._renewing.done():
                return
            self._asked_at = time.monotonic()
            self._fetching = spawn(self._fetch(), detached=True)
        await asyncio.wait([self._fetching])

    async def _keep_current(self) -> None:
        while True:
            await asyncio.wait([self._fetching])
            await asyncio.sleep(_RETRY_S if self.problem else _PERIOD_S)
            if self._fetching.done():
                self._fetching = spawn(self._fetch(), detached=True)

    async def _fetch(self) -> None:
        try:
            async with asyncio.timeout(_FETCH_S):
                key_set = await self._discover_keys()
            keys = SigningKeys(key_set)
            if not keys:
                raise _Unusable("it lists no key for signatures")
        except _Unusable as error:
            self._note_problem(str(error))
        except aiohttp.ClientResponseError as error:
            self._note_problem(f"it has answered with status {error.status}")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            self._note_problem(str(error) or "it has not answered in time")
        else:
            self.problem = None
            if key_set != self._key_set:
                self._key_set = key_set
                self._keys = keys
                self._verified.clear()

    async def _discover_keys(self) -> Json:
        issuer = self.config.issuer
        description = await self._json_at(URL(f"{issuer}/.well-known/openid-configuration"))
        named = text_at(description, "issuer")
        if named.rstrip("/") != issuer:
            raise _Unusable(f"it calls itself {named[:200]!a}, which `jwt.issuer` must match")
        url = URL(text_at(description, "jwks_uri"))
        if not is_secure(url):
            raise _Unusable("its `jwks_uri` is not an https URL")
        return await self._json_at(url)

    async def _json_at(self, url: URL) -> Json:
        try:
            value: Json = orjson.loads(await self._connections.get(url))
        except orjson.JSONDecodeError:
            raise _Unusable("its answer is not JSON") from None
        return value

    def _note_problem(self, why: str) -> None:
        problem = f"The keys of the issuer {self.config.issuer} cannot be fetched: {why}."
        if problem != self.problem:
            logger.warning("%s", problem)
        self.problem = problem
