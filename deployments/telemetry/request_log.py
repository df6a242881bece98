"""One line of JSON for each request."""

import json
import logging
import time
from logging.handlers import RotatingFileHandler
from pathlib import Path

from deployments.ingress.request import RequestState

_FILE_BYTES, _OLD_FILES = 256 << 20, 5


class RequestLog:
    """A file of its own, since Serve starts each line of its logs with the client's request id, unescaped."""

    def __init__(self, path: Path) -> None:
        self._file = RotatingFileHandler(path, maxBytes=_FILE_BYTES, backupCount=_OLD_FILES, delay=True)

    def record(self, request: RequestState, now: float, trace_id: str | None) -> None:
        moments = {"queue_s": request.started_at, "first_token_s": request.first_token_at, "total_s": now}
        fields = {
            "time": round(time.time(), 3),
            "id": request.id,
            "key": request.key.name,
            "route": request.route,
            "asked": request.asked,
            "model": request.model,
            "outcome": request.outcome,
            "status": request.status,
            "code": request.code,
            "prompt_tokens": request.usage.prompt_tokens,
            "cached_tokens": request.usage.cached_tokens,
            "output_tokens": request.usage.output_tokens,
            "estimated": request.is_estimate,
            **{name: moment and round(moment - request.began_at, 4) for name, moment in moments.items()},
            "failovers": request.failovers,
            "fallbacks": request.fallbacks,
            "repairs": request.repairs,
            "trace_id": trace_id,
        }
        line = json.dumps(fields)  # in ASCII, so no text can break the line
        self._file.handle(logging.makeLogRecord({"msg": line}))
