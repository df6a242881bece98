"""One line of JSON for each request."""

import json
import logging
import time
from functools import cache
from logging.handlers import RotatingFileHandler

from ray import serve
from ray.serve._private.logging_utils import get_serve_logs_dir

from deployments.ingress.request import RequestState

_FILE_BYTES, _OLD_FILES = 256 << 20, 5


@cache
def _file() -> logging.Handler:
    """Its own, since Serve starts each line of its logs with the client's request id, unescaped."""
    path = f"{get_serve_logs_dir()}/requests_{serve.get_replica_context().replica_id.unique_id}.jsonl"
    return RotatingFileHandler(path, maxBytes=_FILE_BYTES, backupCount=_OLD_FILES)


def log_request(visit: RequestState, now: float, trace_id: str | None) -> None:
    moments = {"queue_s": visit.started_at, "first_token_s": visit.first_token_at, "total_s": now}
    fields = {
        "time": round(time.time(), 3),
        "id": visit.id,
        "key": visit.key.name,
        "route": visit.route,
        "asked": visit.asked,
        "model": visit.model,
        "outcome": visit.outcome,
        "status": visit.status,
        "code": visit.code,
        "prompt_tokens": visit.usage.prompt_tokens,
        "cached_tokens": visit.usage.cached_tokens,
        "output_tokens": visit.usage.output_tokens,
        "estimated": visit.is_estimate,
        **{name: moment and round(moment - visit.began_at, 4) for name, moment in moments.items()},
        "failovers": visit.failovers,
        "fallbacks": visit.fallbacks,
        "repairs": visit.repairs,
        "trace_id": trace_id,
    }
    _file().handle(logging.makeLogRecord({"msg": json.dumps(fields)}))  # in ASCII, so no text can break the line
