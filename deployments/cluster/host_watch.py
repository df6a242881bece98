"""A `HostWatch` tells a process which other hosts it can reach.

It holds one idle connection to each, which the two kernels keep probing. So it costs no CPU, and a process that is busy
or frozen is not taken for a lost host.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from deployments.util.log import logger
from deployments.util.sockets import notice_silence

_IDLE_LIMIT_S = 3
_CONNECT_S = 2.5
_PERIOD_S = 0.5
# Together with the limits above, this makes a host count as silent about eight seconds after its last packet.
_SILENT_MISSES = 3
# TCP doubles its wait after each lost packet, up to two minutes. So an old connection may stay quiet after an outage
# for as long as the outage took.
_LONGEST_BACKOFF_S = 120
_SETTLING_S = 10


class Endpoint(NamedTuple):
    address: str
    port: int


@dataclass(slots=True)
class Contact:
    """This is what a process has lately heard of one host."""

    misses: int = 0  # in a row
    has_answered: bool = False
    outages: int = 0  # how often it has turned silent
    _missed_at: float = 0
    _settled_at: float = -math.inf

    @property
    def is_doubtful(self) -> bool:
        return self.misses > 0

    @property
    def is_silent(self) -> bool:
        # A firewall may close the probed port alone, so a host that has never answered is only doubtful.
        return self.has_answered and self.misses >= _SILENT_MISSES

    def silent_s(self, now: float) -> float:
        if not self.is_silent:
            return 0
        return now - self._missed_at

    def is_settled(self, now: float) -> bool:
        """Tell whether it has answered for so long that a connection's silence cannot be due to the network."""
        return not self.is_doubtful and now >= self._settled_at

    def miss(self, now: float) -> None:
        if not self.misses:
            self._missed_at = now
        self.misses += 1
        if self.misses == _SILENT_MISSES:
            self.outages += 1

    def hear(self, now: float) -> None:
        if self.misses:
            backoff_s = min(now - self._missed_at, _LONGEST_BACKOFF_S)
            self._settled_at = max(self._settled_at, now + backoff_s + _SETTLING_S)
        self.misses = 0
        self.has_answered = True


class HostWatch:
    """It runs in a thread of its own, since its owner's event loop may be blocked by the very host that is gone."""

    def __init__(self, wanted: Callable[[], Mapping[str, int]]) -> None:
        """That thread calls `wanted` twice a second, for the address of each host and a port to connect to."""
        self._wanted = wanted
        self._ports: Mapping[str, int] = {}
        self._contacts: dict[str, Contact] = {}
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), name="hosts", daemon=True)

    def start(self) -> None:
        """Start to watch, unless that has been done."""
        if self._thread.ident is None:
            self._thread.start()

    def contact(self, address: str | None) -> Contact:
        """Return what is known of a host. One that is not watched is taken to answer."""
        return self._contacts.get(address or "") or Contact()

    async def _run(self) -> None:
        watches: dict[str, asyncio.Task[None]] = {}
        while True:
            self._ports = self._wanted()
            for address in watches.keys() - self._ports.keys():
                watches.pop(address).cancel()
                del self._contacts[address]
            for address in self._ports.keys() - watches.keys():
                self._contacts[address] = Contact()
                watches[address] = asyncio.create_task(self._watch(address, self._contacts[address]))
            await asyncio.sleep(_PERIOD_S)

    async def _watch(self, address: str, contact: Contact) -> None:
        while True:
            began_at = time.monotonic()
            pause_s = _PERIOD_S
            try:
                await _stay_connected(address, self._ports[address], contact)
            except ConnectionError:  # Only a host that is there refuses or resets a connection.
                _hear(address, contact)
            except OSError:
                _miss(address, contact)
                pause_s = began_at + _CONNECT_S - time.monotonic()  # "No route to host" comes at once.
            await asyncio.sleep(pause_s)


async def _stay_connected(address: str, port: int, contact: Contact) -> None:
    async with asyncio.timeout(_CONNECT_S):
        reader, writer = await asyncio.open_connection(address, port)
    try:
        _hear(address, contact)
        notice_silence(writer.get_extra_info("socket"), _IDLE_LIMIT_S, probe_s=1)
        # The server sends its greeting, and closes the connection when it tires of waiting for ours.
        while await reader.read(1024):
            pass
    finally:
        writer.transport.abort()


def _hear(address: str, contact: Contact) -> None:
    if contact.is_silent:
        logger.warning("The host %s answers again.", address)
    contact.hear(time.monotonic())


def _miss(address: str, contact: Contact) -> None:
    was_silent = contact.is_silent
    contact.miss(time.monotonic())
    if contact.is_silent and not was_silent:
        logger.warning("The host %s does not answer.", address)
