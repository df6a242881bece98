"""This module ends a command whose head goes away while it runs."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from deployments.cluster.head import HeadGone, greet

_PERIOD_S = 1
_PATIENCE_S = 8


@contextmanager
def exiting_without(head: str) -> Iterator[None]:
    """Exit with an error if the head is lost during the block. No signal gets a thread out of Ray's calls to it."""
    has_ended = threading.Event()
    threading.Thread(target=_watch, args=[head, has_ended], name="head", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def _watch(head: str, has_ended: threading.Event) -> None:
    answered_at = time.monotonic()
    while not has_ended.wait(_PERIOD_S):
        try:
            greet(head)
            answered_at = time.monotonic()
        except HeadGone as error:
            if time.monotonic() - answered_at > _PATIENCE_S and not has_ended.is_set():
                advice = "When it is back, `raygate status` says whether a change is half applied."
                print(f"error: {error}. {advice}", file=sys.stderr, flush=True)
                os._exit(1)
