"""The request log has one line of JSON for each request."""

import asyncio
import json
import time
from contextlib import suppress
from pathlib import Path

from platformdirs import user_data_path

from deployments.telemetry.log_files import LogFile
from deployments.util.log import logger
from gateway.config.live import RequestLogConfig
from gateway.conversation import Json
from gateway.usage.outcome import RequestOutcome

_EXPIRY_PERIOD_S = 60


class RequestLog:
    """It has a file of its own, since Serve starts each of its lines with the client's request id, unescaped."""

    def __init__(self, replica_id: str, serve_logs: Path) -> None:
        self._among_serves = serve_logs / f"requests_{replica_id}.jsonl"
        self._config: RequestLogConfig | None = None
        self._file: LogFile | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._has_own_ttl = False
        self._has_failed = False

    def configure(self, config: RequestLogConfig) -> None:
        """Open the file outside Ray's logs, which start anew with each cluster, and link to it from there."""
        has_own_ttl = "ttl_s" in config.model_fields_set
        if config == self._config and has_own_ttl == self._has_own_ttl:
            return
        self._has_own_ttl = has_own_ttl
        self._config = config
        link = self._among_serves
        if self._file:
            self._file.close()
            self._file = None
        link.unlink(missing_ok=True)
        folder = Path(config.folder or user_data_path("raygate") / "requests").expanduser()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            path = folder.resolve() / link.name
            self._file = LogFile(path)
        except OSError as error:
            logger.warning("The request log will not outlive this cluster, since %s is not writable: %s", folder, error)
            self._file = LogFile(link)
        else:
            with suppress(FileExistsError):
                link.symlink_to(path)
        self._expire(self._file, config.ttl_s)

    def _expire(self, file: LogFile, ttl_s: float) -> None:
        if self._expiry:
            self._expiry.cancel()
        period_s = min(_EXPIRY_PERIOD_S, max(ttl_s, 1))
        self._expiry = asyncio.get_running_loop().call_later(period_s, self._expire, file, ttl_s)
        try:
            file.expire(file.folders_ttl_s(ttl_s, self._has_own_ttl))
        except (OSError, ValueError) as error:  # ValueError if the folder's note of its `ttl_s` is damaged
            logger.warning("Old request logs cannot be deleted: %s", error)

    def record(self, outcome: RequestOutcome, trace_id: str | None) -> None:
        if self._file is None:
            return
        line = json.dumps(_fields_of(outcome, trace_id))  # in ASCII, so no text can break the line
        try:
            self._file.write(f"{line}\n".encode())
        except OSError as error:  # a full disk must fail no request
            if not self._has_failed:
                logger.error("The request log cannot be written: %s", error)
            self._has_failed = True
        else:
            self._has_failed = False


def _fields_of(outcome: RequestOutcome, trace_id: str | None) -> Json:
    return {
        "time": round(time.time(), 3),
        "id": outcome.caller.request_id,
        "key": outcome.caller.key.name,
        "route": outcome.route,
        "asked": outcome.asked,
        "model": outcome.model,
        "replica": outcome.replica,
        "outcome": outcome.label,
        "status": outcome.status,
        "code": outcome.code,
        "cause": outcome.cause,
        "prompt_tokens": outcome.usage.prompt_tokens,
        "cached_tokens": outcome.usage.cached_tokens,
        "output_tokens": outcome.usage.output_tokens,
        "audio_s": outcome.usage.audio_ms / 1000 or None,
        "estimated": outcome.is_estimate,
        "queue_s": _rounded(outcome.since_arrival(outcome.started_at)),
        "first_token_s": _rounded(outcome.since_arrival(outcome.first_token_at)),
        "total_s": _rounded(outcome.since_arrival(outcome.ended_at)),
        "failovers": outcome.failovers,
        "fallbacks": outcome.fallbacks,
        "repairs": outcome.repairs,
        "trace_id": trace_id,
    }


def _rounded(seconds: float | None) -> float | None:
    if seconds is None:
        return None
    return round(seconds, 4)
