"""This module lets a command import vLLM for a check, on a machine that may never run the model."""

import gc
import logging
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from multiprocessing import Pool
from typing import Any, TypeVar

from deployments.cli.variables import restored_environment
from gateway.errors import ConfigError
from gateway.vllm_versions import refusing_changed_vllm

Result = TypeVar("Result")


@contextmanager
def importing_vllm() -> Iterator[None]:
    """Prepare for an import of vLLM in the block. This machine may have no GPU, and vLLM needs some platform."""
    if find_spec("vllm") is None:
        raise ConfigError("vLLM is not installed: install raygate with the extra `gpu` or `cpu`")

    # Their warnings are about a machine on which the model may never run.
    logging.getLogger("torch.utils.cpp_extension").addFilter(_drop_record)
    logging.disable(logging.WARNING)
    try:
        with restored_environment(), refusing_changed_vllm("flags or parsers"):
            os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_LOGGING_LEVEL="ERROR")
            yield
    finally:
        logging.disable(logging.NOTSET)


def _drop_record(record: logging.LogRecord) -> bool:
    return False


def in_child(work: Callable[..., Result], *arguments: Any) -> Result:
    """Do the work in a child process, so that `serve` does not keep half a gigabyte of vLLM's modules."""
    with Pool(1, _prepare_child) as child:
        return child.apply(work, arguments)


def _prepare_child() -> None:
    gc.disable()  # it would slow the imports
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
