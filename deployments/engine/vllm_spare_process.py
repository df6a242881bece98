"""A CPU engine's process, started early so that it imports vLLM while the replica does.

vLLM would start it only afterwards, and on a CPU those two imports are most of a start. This module imports no vLLM.
"""

import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

# A running process cannot take up a change to these.
_READ_AT_START = ("LD_PRELOAD", "OMP_", "GOMP_", "MALLOC_")


class SpareProcess:
    def __init__(self) -> None:
        _preload_openmp()
        self._context = multiprocessing.get_context("spawn")
        self._started_with = _fixed_variables()
        theirs, self._work = self._context.Pipe(duplex=False)
        self._process = self._context.Process(target=_import_and_wait, args=(theirs,), name="EngineCore")
        self._process.start()
        theirs.close()

    @contextmanager
    def offered(self) -> Iterator[None]:
        """In this block vLLM gets it for an engine, if a new process would be no different. Otherwise it ends."""
        try:
            with patch("vllm.v1.engine.utils.get_mp_context", lambda: SimpleNamespace(Process=self._process_for)):
                yield
        finally:
            self._work.close()

    def _process_for(self, target: Callable[..., None], name: str, kwargs: dict[str, Any]) -> Any:
        is_plain = kwargs["tensor_queue"] is None and not kwargs["vllm_config"].parallel_config.numa_bind
        if not (is_plain and name == self._process.name and _fixed_variables() == self._started_with):
            return self._context.Process(target=target, name=name, kwargs=kwargs)
        self._process.start = lambda: self._work.send((dict(os.environ), target, kwargs))  # type: ignore[method-assign]
        return self._process


def _preload_openmp() -> None:
    """As vLLM would, but too late for the spare process."""
    torch = find_spec("torch")
    libraries = sorted(Path(torch.origin).parent.glob("lib/libgomp*.so*")) if torch and torch.origin else []
    if libraries:
        os.environ.setdefault("LD_PRELOAD", str(libraries[0]))


def _fixed_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_START)}


def _import_and_wait(work: Connection) -> None:
    gc.disable()
    import vllm.v1.engine.core
    import vllm.v1.worker.cpu_worker  # noqa: F401

    gc.enable()
    try:
        environment, target, arguments = work.recv()
    except EOFError:
        return
    # Only those that differ, or vLLM would no longer find the memory in which it sets the process's title.
    os.environ.update(environment.items() - os.environ.items())
    target(**arguments)
