"""Finding out why an engine did not start."""

import re

from deployments.cluster.ray_internals import worker_log_files

_LOGGED_ERROR = re.compile(r"ERROR .*?\] ((?:\w+\.)*\w*(?:Error|Exception): .+)")


def root_cause(error: Exception) -> str:
    """vLLM's child processes only log their errors, and its own then says to "see above"."""
    if "root cause above" in str(error):
        for log in worker_log_files():
            if logged := _LOGGED_ERROR.search(log.read_text(errors="replace")):
                return logged[1]
    return str(error) or type(error).__name__
