"""This module reads how far a start has come, and why it failed. vLLM's child processes tell only their log."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants as hub

from deployments.cluster.ray_internals import worker_log_files
from gateway.config.models import ModelSpec

_LOGGED_ERROR = re.compile(r"ERROR .*?\] ((?:\w+\.)*\w*(?:Error|Exception): .+)")
_IMPORTED = "vLLM is imported"
_LOADING = "loading weights"
# These are the stages in order, with the text that shows each in the log. A pattern's group is a percentage.
_STAGES = [
    ("importing vLLM", re.compile("")),
    ("starting the engine", re.compile(_IMPORTED)),
    (_LOADING, re.compile(r"Starting to load model|Loading model from scratch|Loading .* shards: +(\d+)%")),
    ("warming up", re.compile("Loading weights took|Model loading took|Warming up")),
    ("warming up: capturing CUDA graphs", re.compile(r"Capturing .*CUDA graphs[^%\r\n]*?(\d+)%")),
]
_PERCENT_STEP = 20
_PERIOD_S = 0.5


class LogTail:
    """This reads what this process and its children have logged since it was made."""

    def __init__(self) -> None:
        self._starts = {log: log.stat().st_size for log in worker_log_files() if log.exists()}

    def read(self) -> str:
        return "".join(log.read_bytes()[start:].decode(errors="replace") for log, start in self._starts.items())


def root_cause(error: Exception, log: LogTail) -> str:
    """Return why a start failed. vLLM's own error often only points to an earlier line of the log."""
    if "root cause above" in str(error):
        logged = _LOGGED_ERROR.search(log.read())
        if logged:
            return logged[1]
    return str(error) or type(error).__name__


def stages_in(log: str, downloaded_bytes: int | None = None) -> list[str]:
    """Return the stages that have been reached, and then the last one's percentage, if it has one."""
    stages = []
    last_match = ""
    for name, pattern in _STAGES:
        matches = pattern.findall(log)
        if matches:
            stages.append(name)
            last_match = matches[-1]

    current = stages[-1]
    if current == _LOADING and downloaded_bytes is not None:
        stages[-1] = f"downloading weights: {downloaded_bytes >> 30} GiB so far"
    elif last_match.isdecimal():
        percent = int(last_match) // _PERCENT_STEP * _PERCENT_STEP
        if percent:
            stages.append(f"{current}: {percent}%")
    return stages


@contextmanager
def reporting_progress(model: ModelSpec, report: Callable[[list[str] | None], None]) -> Iterator[Callable[[], None]]:
    """Report each new stage of the start in the block, and then None.

    Call the function that this gives once vLLM is imported, since nothing is logged at that point.
    """
    logs = worker_log_files()
    has_imported = threading.Event()
    has_ended = threading.Event()

    def watch() -> None:
        reported: list[str] = []
        while not has_ended.wait(_PERIOD_S):
            text = "".join(log.read_text(errors="replace") for log in logs)
            if has_imported.is_set():
                text += _IMPORTED
            stages = stages_in(text, _downloaded_bytes(model))
            if stages != reported:
                report(stages)
                reported = stages
        report(None)

    threading.Thread(target=watch, name="progress", daemon=True).start()
    try:
        yield has_imported.set
    finally:
        has_ended.set()


def _downloaded_bytes(model: ModelSpec) -> int | None:
    """Return how much of the model is on disk, or None if no download is under way."""
    cache = model.hub_options["cache_dir"] or hub.HF_HUB_CACHE
    blobs = Path(cache, f"models--{model.source.replace('/', '--')}", "blobs")
    with suppress(OSError):
        if any(blobs.glob("*.incomplete")):
            return sum(file.stat().st_size for file in blobs.iterdir())
    return None
