"""A CPU engine's process is started early here, so that it imports vLLM while the replica does.

vLLM would start it only afterwards, and on a CPU those two imports are most of a start. So importing this module must
not import vLLM.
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

from deployments.util.patching import replaced
from gateway.vllm_versions import may_patch

# A running process cannot take up a change to these.
_READ_AT_START = ("LD_PRELOAD", "OMP_", "GOMP_", "MALLOC_")


class SpareProcess:
    """This process imports vLLM, and then waits to be told to run an engine. An untested release gets none."""

    def __init__(self) -> None:
        if not may_patch():
            return
        _preload_openmp()
        self._context = multiprocessing.get_context("spawn")
        self._started_with = _fixed_variables()
        their_end, self._work = self._context.Pipe(duplex=False)
        self._process = self._context.Process(target=_import_and_wait, args=(their_end,), name="EngineCore")
        self._process.start()
        their_end.close()

    @contextmanager
    def offered(self) -> Iterator[None]:
        """Give vLLM this process for an engine that starts in the block. If it goes unused, it ends with the block."""
        if not may_patch():
            yield
            return
        from vllm.v1.engine import utils

        context = SimpleNamespace(Process=self._process_for)
        try:
            with replaced(utils, "get_mp_context", lambda: context):
                yield
        finally:
            self._work.close()

    def _process_for(self, target: Callable[..., None], name: str, kwargs: dict[str, Any]) -> Any:
        """Return the spare process if a new one would be no different, and otherwise a new one."""
        is_plain = kwargs["tensor_queue"] is None and not kwargs["vllm_config"].parallel_config.numa_bind
        is_alike = name == self._process.name and _fixed_variables() == self._started_with
        if not (is_plain and is_alike):
            return self._context.Process(target=target, name=name, kwargs=kwargs)

        def send_work() -> None:
            self._work.send((dict(os.environ), target, kwargs))

        self._process.start = send_work  # type: ignore[method-assign]
        return self._process


def _preload_openmp() -> None:
    """Preload torch's OpenMP library. vLLM does the same, but too late for the spare process."""
    torch = find_spec("torch")
    if not torch or not torch.origin:
        return
    libraries = sorted(Path(torch.origin).parent.glob("lib/libgomp*.so*"))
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

    # Only the variables that differ are set. Otherwise vLLM would lose the memory that holds the process's title.
    os.environ.update(environment.items() - os.environ.items())
    target(**arguments)
