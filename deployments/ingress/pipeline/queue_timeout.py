"""How long a request waits for a local model. Serve would keep it waiting for as long as no replica is free."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass

from deployments.cluster.replica_status import ReplicaStatus
from deployments.ingress.models.local import LocalModel
from gateway.access.keys import Key
from gateway.config.live import LiveConfig
from gateway.errors import GatewayError, unavailable

_EAGER_WATCH_S, _PATIENT_WATCH_S = 0.5, 3.0
_RETRY_AFTER_WAIT_S = 5


@dataclass(slots=True)
class QueueTimeout:
    model: LocalModel
    replicas: ReplicaStatus
    config: LiveConfig
    key: Key

    @property
    def contender(self) -> str | None:
        """The name under which it waits its turn, if there are other keys to be fair to."""
        return self.key.name if len(self.config.keys or ()) > 1 else None

    async def runs_out(self, has_fallback: bool, is_resumed: bool = False) -> GatewayError:
        """Cancel it when the model answers."""
        config, model = self.config, self.model
        limit_s = min(config.first_token_s, config.queue_timeout_s) if has_fallback else config.queue_timeout_s
        deadline, reason = time.monotonic() + limit_s, None
        while (left := deadline - time.monotonic()) > 0:
            await asyncio.sleep(min(left, _EAGER_WATCH_S if has_fallback else _PATIENT_WATCH_S))
            with suppress(GatewayError):
                replicas = (await self.replicas.read())[model.name]
                reason = None if replicas.ready else model.absence(replicas, self.key)
                # A model that scales needs the waiting call, which is what brings it a node.
                is_hopeless = model.shortfall(replicas) and not (replicas.scales or is_resumed)
                if reason and (has_fallback or is_hopeless):
                    model.wake()
                    return unavailable(reason, "model_unavailable")
        message = f"The request waited {limit_s:g} s for the model. {reason or 'It is overloaded.'}"
        return GatewayError(message, 503, "timeout", None, _RETRY_AFTER_WAIT_S)
