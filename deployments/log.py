"""Serve's logger, which writes to each process's own file under the Ray session's `logs/serve`."""

import logging

logger = logging.getLogger("ray.serve")
