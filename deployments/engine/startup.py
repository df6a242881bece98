"""Finding out why an engine did not start."""

import re
from pathlib import Path

import ray._private.worker

_LOGGED_ERROR = re.compile(r"ERROR .*?\] ((?:\w+\.)*\w*(?:Error|Exception): .+)")


def root_cause(error: Exception) -> str:
    """vLLM's child processes only log their errors, and its own then says to "see above"."""
    if "root cause above" in str(error):
        worker = ray._private.worker.global_worker
        for log in filter(None, [worker.get_out_file_path(), worker.get_err_file_path()]):
            if logged := _LOGGED_ERROR.search(Path(log).read_text(errors="replace")):
                return logged[1]
    return str(error) or type(error).__name__
