"""How far an engine's start has come, and why it failed. vLLM's child processes tell both only to their log."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants as hub

from deployments.cluster.ray_internals import worker_log_files
from gateway.config.models import ModelSpec

_LOGGED_ERROR = re.compile(r"ERROR .*?\] ((?:\w+\.)*\w*(?:Error|Exception): .+)")
_IMPORTED, _LOADING = "vLLM is imported", "loading weights"
# In order. A pattern's group is a percentage.
_STAGES = [
    ("importing vLLM", re.compile("")),
    ("starting the engine", re.compile(_IMPORTED)),
    (_LOADING, re.compile(r"Starting to load model|Loading model from scratch|Loading .* shards: +(\d+)%")),
    ("warming up", re.compile("Loading weights took|Model loading took|Warming up")),
    ("warming up: capturing CUDA graphs", re.compile(r"Capturing .*CUDA graphs[^%\r\n]*?(\d+)%")),
]
_PERCENT_STEP = 20
_PERIOD_S = 0.5


def root_cause(error: Exception) -> str:
    """vLLM's own error says to "see above"."""
    if "root cause above" in str(error):
        for log in worker_log_files():
            if logged := _LOGGED_ERROR.search(log.read_text(errors="replace")):
                return logged[1]
    return str(error) or type(error).__name__


def stages_in(log: str, downloaded_bytes: int | None = None) -> list[str]:
    """Those that have been reached. The last has its percentage, if it has one."""
    reached = [(name, found) for name, pattern in _STAGES if (found := pattern.findall(log))]
    *passed, (name, found) = reached
    stages = [name for name, _ in passed]
    if name == _LOADING and downloaded_bytes is not None:
        return [*stages, f"downloading weights: {downloaded_bytes >> 30} GiB so far"]
    percent = int(found[-1]) // _PERCENT_STEP * _PERCENT_STEP if found[-1].isdecimal() else 0
    return [*stages, name, f"{name}: {percent}%"] if percent else [*stages, name]


@contextmanager
def reporting_progress(model: ModelSpec, report: Callable[[list[str] | None], None]) -> Iterator[Callable[[], None]]:
    """Call what it gives when vLLM is imported. The engine's process logs nothing until its own imports are done."""
    logs, has_imported, has_ended = worker_log_files(), threading.Event(), threading.Event()

    def watch() -> None:
        last: list[str] = []
        while not has_ended.wait(_PERIOD_S):
            text = "".join(log.read_text(errors="replace") for log in logs)
            text += _IMPORTED if has_imported.is_set() else ""
            if (stages := stages_in(text, _downloaded_bytes(model))) != last:
                report(last := stages)
        report(None)

    threading.Thread(target=watch, name="progress", daemon=True).start()
    try:
        yield has_imported.set
    finally:
        has_ended.set()


def _downloaded_bytes(model: ModelSpec) -> int | None:
    """None unless a download is under way."""
    blobs = Path(model.hub_options["cache_dir"] or hub.HF_HUB_CACHE, f"models--{model.source.replace('/', '--')}/blobs")
    with suppress(OSError):
        if any(blobs.glob("*.incomplete")):
            return sum(file.stat().st_size for file in blobs.iterdir())
    return None
