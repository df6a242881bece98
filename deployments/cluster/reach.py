"""This module knows which replicas a process can call. Its routers ask it, and it fails the calls that are cut off.

Serve's controller cannot tell, since it sees the network from the head. And Serve's calls have no deadline.
"""

import asyncio
import math
import threading
import time
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache

from deployments.cluster.destination import Destination
from deployments.cluster.host_watch import Contact, Endpoint, HostWatch
from gateway.errors import replica_unreachable

_AVOIDED_S = 30


@dataclass(slots=True, eq=False)
class _Call:
    to: Destination
    limit: asyncio.Timeout
    loop: asyncio.AbstractEventLoop
    is_cut_off: bool = False


class Reach:
    """Replicas are known by Serve's unique ids. Routers may run in another thread than their callers."""

    def __init__(self) -> None:
        self._hosts = HostWatch(self._sweep)
        self._lock = threading.Lock()
        self._in_rotation: dict[Hashable, set[str]] = {}  # by deployment
        self._endpoints: dict[str, Endpoint] = {}  # of replicas on other hosts
        self._avoided_until: dict[str, float] = {}
        self._calls: set[_Call] = set()

    def know(self, deployment: Hashable, replicas: dict[str, Endpoint | None]) -> None:
        """Take a deployment's replicas. One on this process's own host has no endpoint."""
        with self._lock:
            for gone in self._in_rotation.get(deployment, set()) - replicas.keys():
                self._avoided_until.pop(gone, None)
            self._in_rotation[deployment] = set(replicas)
            for replica, endpoint in replicas.items():
                if endpoint:
                    self._endpoints[replica] = endpoint
                    self._hosts.start()

    def contact(self, replica: str | None) -> Contact:
        """Return what is known of the replica's host."""
        endpoint = self._endpoints.get(replica or "")
        return self._hosts.contact(endpoint.address if endpoint else None)

    def silent_replicas(self) -> set[str]:
        return {replica for replica in list(self._endpoints) if self.contact(replica).is_silent}

    def avoid(self, replica: str | None, is_leaving: bool = False) -> None:
        """Prefer other replicas for a while, since this one has failed a call. One that is leaving gets none."""
        until = math.inf if is_leaving else time.monotonic() + _AVOIDED_S
        with self._lock:
            if replica and any(replica in replicas for replicas in self._in_rotation.values()):
                self._avoided_until[replica] = max(until, self._avoided_until.get(replica, 0))

    def best_of(self, replicas: list[str]) -> list[str]:
        """Return the replicas that nothing speaks against, or else those that might still answer."""
        if not self._endpoints and not self._avoided_until:
            return replicas

        now = time.monotonic()
        sound = []
        doubtful = []
        for replica in replicas:
            contact = self.contact(replica)
            avoided_until = self._avoided_until.get(replica, 0)
            if contact.is_silent or avoided_until == math.inf:
                continue
            if contact.is_doubtful or avoided_until > now:
                doubtful.append(replica)
            else:
                sound.append(replica)
        return sound or doubtful

    @asynccontextmanager
    async def watching(self, to: Destination) -> AsyncIterator[None]:
        """Raise a GatewayError in the block if the host of the replica that `to` names goes silent."""
        limit = asyncio.timeout(None)
        call = _Call(to, limit, asyncio.get_running_loop())
        try:
            async with limit:
                self._calls.add(call)
                yield
        except TimeoutError:
            if limit.expired():
                raise replica_unreachable() from None
            raise
        except asyncio.CancelledError:
            # Closing a connection cancels its calls, which must not pass for their callers' own wish.
            task = asyncio.current_task()
            if call.is_cut_off and task and not task.cancelling():
                raise replica_unreachable() from None
            raise
        finally:
            self._calls.discard(call)

    def cut_off(self, replicas: set[str]) -> None:
        """Fail the open calls to these replicas."""
        for call in self._calls.copy():
            if call.to.replica in replicas:
                call.is_cut_off = True
                call.loop.call_soon_threadsafe(self._expire, call)

    def _sweep(self) -> dict[str, int]:
        """Fail the calls to silent hosts, and return the hosts that are still to be watched."""
        self.cut_off(self.silent_replicas())

        with self._lock:
            # A replica that Serve is stopping has left the rotation, but may run its calls for an hour more.
            needed = {call.to.replica for call in self._calls.copy()}.union(*self._in_rotation.values())
            self._endpoints = {replica: at for replica, at in self._endpoints.items() if replica in needed}
            return dict(self._endpoints.values())

    def _expire(self, call: _Call) -> None:
        if call in self._calls and not call.limit.expired():
            call.limit.reschedule(0)


@cache
def this_process() -> Reach:
    return Reach()
