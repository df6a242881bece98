"""Work that its starter does not await."""

import asyncio
import types
from collections.abc import Awaitable, Coroutine, Generator
from contextlib import closing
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


def begin(work: Coroutine[Any, Any, None]) -> Awaitable[None] | None:
    """Runs `work` here and now. If it waits or fails, the rest of it is returned. Python 3.11 has no eager tasks.

    If its first wait fails or is cancelled, `work` is closed, and the error goes to whoever awaits the rest.
    """
    try:
        return _rest_of(work, work.send(None))
    except StopIteration:
        return None
    except Exception as error:
        failure = asyncio.get_running_loop().create_future()
        failure.set_exception(error)
        return failure


@types.coroutine
def _rest_of(work: Coroutine[Any, Any, None], awaited: Any) -> Generator[Any, None, None]:
    with closing(work):
        yield awaited
        yield from work.__await__()
