"""Serve's logger, which writes to each process's own file under the Ray session's `logs/serve`."""

import logging
from logging.handlers import MemoryHandler
from typing import Any


class _Unbuffered(logging.LoggerAdapter[logging.Logger]):
    """On the fast path Serve holds back a thousand records, which on a quiet system is for ever."""

    def log(self, *args: Any, **kwargs: Any) -> None:
        super().log(*args, **kwargs)
        for handler in self.logger.handlers:
            handler.flush()


logger = _Unbuffered(logging.getLogger("ray.serve"))


def keep_log_open() -> None:
    """Call it before vLLM is imported, which closes every handler of the process.

    A closed buffer drops its file. Serve's records would be lost, and a new controller would restart the replica.
    """
    for handler in logger.logger.handlers:
        if isinstance(handler, MemoryHandler):
            handler.close = handler.flush  # type: ignore[method-assign]
