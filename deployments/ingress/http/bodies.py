"""`Bodies` reads the bodies of requests, within the limits on their size, their time and one key's memory."""

import asyncio
import gzip
import sys
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from io import BytesIO
from typing import Any

from starlette.requests import Request

from deployments.ingress.http.transport import RouteWork, request_of
from deployments.ingress.pipeline.request import OpenRequest
from deployments.util.threads import compute
from gateway.access.caller import Caller
from gateway.errors import GatewayError, unavailable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Each takes a body, and the most bytes that it may return.
_DECOMPRESSORS: dict[str, Callable[[bytes, int], bytes]] = {
    "gzip": lambda body, most: gzip.GzipFile(fileobj=BytesIO(body)).read(most),
    "deflate": lambda body, most: zlib.decompressobj().decompress(body, most),
    "zstd": lambda body, most: zstd.ZstdFile(BytesIO(body)).read(most),
}
_LARGEST_BODIES_AT_ONCE = 8  # of one key
_QUICK_JOIN_BYTES = 1 << 20  # from here on, joining lets other threads run

BodyWork = Callable[[OpenRequest, bytes], Awaitable[Any]]


class _HeldBody:
    """This is one body's part of the memory that its key's bodies may take."""

    def __init__(self, caller: Caller, held_by_key: Counter[str]) -> None:
        self._key_id = caller.key.id
        self._limit = caller.config.limits.body_bytes
        self._held_by_key = held_by_key
        self.size = 0

    def resize(self, size: int) -> None:
        self._held_by_key[self._key_id] += size - self.size
        self.size = size

    def check(self, declared_size: int = 0) -> None:
        if max(self.size, declared_size) > self._limit:
            raise too_large(self._limit)
        if self._held_by_key[self._key_id] > _LARGEST_BODIES_AT_ONCE * self._limit:
            raise too_many_large_requests()


class Bodies:
    def __init__(self) -> None:
        self._held_by_key: Counter[str] = Counter()  # the bytes that are being read or prepared

    @property
    def held_bytes(self) -> int:
        return self._held_by_key.total()

    @asynccontextmanager
    async def received(self, http: Request) -> AsyncIterator[bytes]:
        """Give the body. Until the block ends, it counts toward the memory that its key's bodies may take."""
        caller = request_of(http).caller
        limits = caller.config.limits
        held = _HeldBody(caller, self._held_by_key)
        try:
            body = await _read(http, held, limits.body_s)
            encoding = http.headers.get("content-encoding", "").strip().lower()
            if encoding not in ("", "identity"):
                body = await asyncio.to_thread(_decompressed, body, encoding, limits.body_bytes + 1)
                held.resize(len(body))
                held.check()
            yield body
        finally:
            held.resize(0)

    async def pass_to(self, work: BodyWork, http: Request) -> Any:
        async with self.received(http) as body:
            return await work(request_of(http), body)

    def passed_to(self, work: BodyWork) -> RouteWork:
        """Return a route's work, which reads the body and calls `work` with it."""
        return lambda http: self.pass_to(work, http)


def too_large(limit: int) -> GatewayError:
    return GatewayError(f"The body is over the limit of {limit} bytes.", 413, "request_too_large")


def too_slow(limit_s: float) -> GatewayError:
    return GatewayError(f"The body did not arrive within {limit_s:g} s.", 408, "slow_body")


def too_many_large_requests() -> GatewayError:
    return unavailable("This API key is sending too many large requests at once.", "overloaded")


async def _read(http: Request, held: _HeldBody, limit_s: float) -> bytes:
    declared_size = int(http.headers.get("content-length", 0))
    pieces = []
    try:
        async with asyncio.timeout(limit_s):
            async for piece in http.stream():
                pieces.append(piece)
                held.resize(held.size + len(piece))
                held.check(declared_size)
    except TimeoutError:
        raise too_slow(limit_s) from None
    return await compute(held.size < _QUICK_JOIN_BYTES, lambda: b"".join(pieces))


def _decompressed(body: bytes, encoding: str, most: int) -> bytes:
    if encoding not in _DECOMPRESSORS:
        message = f"A body's Content-Encoding may be {', '.join(_DECOMPRESSORS)} or none."
        raise GatewayError(message, 415, "unsupported_encoding")
    try:
        return _DECOMPRESSORS[encoding](body, most)
    except (OSError, EOFError, zlib.error, zstd.ZstdError):
        raise GatewayError(f"The body is not valid {encoding}.", code="invalid_json") from None
