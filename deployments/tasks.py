"""Tasks that nobody awaits."""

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
    task.add_done_callback(_running.discard)
    return task
