"""This module decides which version of a LoRA a request asks the replicas for."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path

from deployments.cluster.pins import lora_commit
from gateway.config.models import ModelSpec
from gateway.config.weights import folder_digest
from gateway.errors import unavailable

_FRESH_S = 5
_HEAD_RETRY_S = 60


@dataclass(slots=True)
class _Reading:
    commit: str | None
    fresh_until: float


class LoraVersions:
    """It serves one model. A folder is looked at for every request, and a repository stays at its pinned commit."""

    def __init__(self, model: ModelSpec, app: str) -> None:
        self._model = model
        self._app = app
        self._commits: dict[str, _Reading] = {}

    async def pinned(self, source: str) -> str:
        """Return `source@version`. The version is empty for a source that only the replicas' nodes can read."""
        version = await asyncio.to_thread(self._version_of, source)
        return f"{source}@{version or ''}"

    def _version_of(self, source: str) -> str | None:
        if Path(source).is_dir():
            return folder_digest(source)

        known = self._commits.get(source)
        if known and time.monotonic() < known.fresh_until:
            return known.commit
        if known:
            # Other requests go on with the last commit meanwhile, and for a time if the head does not answer.
            known.fresh_until = time.monotonic() + _HEAD_RETRY_S

        try:
            commit = lora_commit(source, self._model, self._app)
        except TimeoutError:
            if known:
                return known.commit
            raise unavailable(
                "The LoRA's version is not known, since Ray's head does not answer.", "head_lost"
            ) from None
        self._commits[source] = _Reading(commit, time.monotonic() + _FRESH_S)
        return commit
