"""An engine's process is started early here, so that it does not import vLLM after the replica has.

It either makes its imports while the replica does, or is a fork of a standby that has made them. So importing this
module must not import vLLM.
"""

import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

from deployments.util.patching import replaced

# A running process cannot take up a change to these.
_READ_AT_START = ("LD_PRELOAD", "OMP_", "GOMP_", "MALLOC_")
_THREADS = "OMP_NUM_THREADS"  # but torch can be told this one
_OUTPUTS = (1, 2)


class SpareProcess:
    """This process has vLLM imported, and waits to be told to run an engine. Make one only if `may_patch()`."""

    # In a replica that is a fork of a standby, this is a second fork.
    forked: ClassVar["SpareProcess | None"] = None

    def __init__(self, start_method: str) -> None:
        self._started_with = _fixed_variables()
        their_end, self._work = multiprocessing.Pipe()
        context: Any = multiprocessing.get_context(start_method)
        arguments = (their_end, self._work)
        self._process = context.Process(target=_import_and_wait, args=arguments, name="EngineCore")
        self._process.start()
        their_end.close()

    @classmethod
    def spawn(cls) -> "SpareProcess":
        for name, value in openmp_preload().items():
            os.environ.setdefault(name, value)
        return cls("spawn")

    @classmethod
    def fork_ahead(cls) -> None:
        cls.forked = cls("fork")

    @contextmanager
    def offered(self) -> Iterator[None]:
        """Give vLLM this process for an engine that starts in the block. If it goes unused, it ends with the block."""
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
            return multiprocessing.get_context("spawn").Process(target=target, name=name, kwargs=kwargs)

        def send_work() -> None:
            self._work.send((dict(os.environ), target, kwargs))
            # A fork was made before Ray had turned the replica's output to its log files.
            for output in _OUTPUTS:
                send_handle(self._work, output, self._process.pid)

        self._process.start = send_work
        return self._process


def openmp_preload() -> dict[str, str]:
    """Return the variable that preloads torch's OpenMP library. vLLM sets it too, but too late for a spare process."""
    torch = find_spec("torch")
    if not torch or not torch.origin:
        return {}
    libraries = sorted(Path(torch.origin).parent.glob("lib/libgomp*.so*"))
    if not libraries:
        return {}
    return {"LD_PRELOAD": str(libraries[0])}


def _fixed_variables() -> dict[str, str]:
    fixed = {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_START)}
    fixed.pop(_THREADS, None)
    return fixed


def _import_and_wait(work: Connection, replicas_end: Connection) -> None:
    replicas_end.close()  # so that this process notices when the replica has closed it
    gc.disable()
    import torch
    import vllm.v1.engine.core
    from vllm.platforms import current_platform
    from vllm.utils.system_utils import set_process_title

    # A first title can be set only while the variables are as the process got them.
    set_process_title("Spare")
    if current_platform.is_cpu():
        import vllm.v1.worker.cpu_worker  # noqa: F401
    gc.enable()

    try:
        environment, target, arguments = work.recv()
    except EOFError:
        return
    for output in _OUTPUTS:
        replicas_output = recv_handle(work)
        os.dup2(replicas_output, output)
        os.close(replicas_output)

    os.environ.update(environment)
    if environment.get(_THREADS, "").isdecimal():
        torch.set_num_threads(int(environment[_THREADS]))
    target(**arguments)
