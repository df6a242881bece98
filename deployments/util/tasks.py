"""Work that its starter does not await."""

import asyncio
from collections.abc import Coroutine
from contextvars import Context
from typing import Any

# The event loop holds tasks only weakly.
_running: set[asyncio.Task[None]] = set()


def spawn(work: Coroutine[Any, Any, None], detached: bool = False) -> asyncio.Task[None]:
    """A `detached` task is outside the current request, so Serve does not cancel its calls with that request."""
    task = asyncio.create_task(work, context=Context() if detached else None)
    _running.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[None]) -> None:
    _running.discard(task)
    if task.cancelled():
        try:
            task.result()
        except asyncio.CancelledError as error:
            # Its frames lead back to the task's owner, and that cycle would hold a prompt until the next collection.
            error.__traceback__ = None
