"""Serve's logger, which writes to each process's own file under the Ray session's `logs/serve`."""

import logging
from typing import Any


class _Unbuffered(logging.LoggerAdapter[logging.Logger]):
    """On the fast path Serve holds back a thousand records, which on a quiet system is for ever."""

    def log(self, *args: Any, **kwargs: Any) -> None:
        super().log(*args, **kwargs)
        for handler in self.logger.handlers:
            handler.flush()


logger = _Unbuffered(logging.getLogger("ray.serve"))
