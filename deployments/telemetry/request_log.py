"""One line of JSON for each request."""

import json
import logging
import time
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

from platformdirs import user_data_path

from deployments.ingress.request import RequestState
from deployments.util.log import logger
from gateway.config.live import RequestLogConfig

_FILE_BYTES, _OLD_FILES = 256 << 20, 5


class RequestLog:
    """A file of its own, since Serve starts each line of its logs with the client's request id, unescaped."""

    def __init__(self, replica_id: str, serve_logs: Path) -> None:
        self._among_serves = serve_logs / f"requests_{replica_id}.jsonl"
        self._config: RequestLogConfig | None = None
        self._file: logging.Handler = logging.NullHandler()

    def configure(self, config: RequestLogConfig) -> None:
        """The file is outside Ray's logs, which start anew with each cluster. Those get a link to it."""
        if config == self._config:
            return
        self._config, link = config, self._among_serves
        self._file.close()
        link.unlink(missing_ok=True)
        folder = Path(config.folder).expanduser() if config.folder else user_data_path("raygate") / "requests"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _delete_older_than(config.ttl_s, folder)
            self._file = _opened(path := folder.resolve() / link.name)
        except OSError as error:
            logger.warning("The request log will not outlive this cluster, since %s is not writable: %s", folder, error)
            self._file = _opened(link)
        else:
            with suppress(FileExistsError):
                link.symlink_to(path)

    def record(self, request: RequestState, now: float, trace_id: str | None) -> None:
        moments = {"queue_s": request.started_at, "first_token_s": request.first_token_at, "total_s": now}
        fields = {
            "time": round(time.time(), 3),
            "id": request.id,
            "key": request.key.name,
            "route": request.route,
            "asked": request.asked,
            "model": request.model,
            "replica": request.destination and request.destination.replica,
            "outcome": request.outcome,
            "status": request.status,
            "code": request.code,
            "cause": request.cause,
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


def _opened(path: Path) -> logging.Handler:
    return RotatingFileHandler(path, maxBytes=_FILE_BYTES, backupCount=_OLD_FILES)


def _delete_older_than(age_s: float, folder: Path) -> None:
    for file in folder.glob("requests_*.jsonl*"):
        with suppress(FileNotFoundError):  # another replica was sooner
            if time.time() - file.stat().st_mtime > age_s:
                file.unlink()
