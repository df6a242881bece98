"""A write takes a receipt, so that its writer can find out later whether it has committed. Every call blocks.

The answer to a commit can be lost. A receipt that is *void* says that its write has not happened, and never will.
"""

import uuid
from collections.abc import Callable
from typing import Generic, TypeVar

import sqlalchemy as sql

from deployments.store.clock import now
from deployments.store.tables import delete_some_expired, insert_new, receipts

Result = TypeVar("Result")

KEPT_S = 86400


def new_id() -> str:
    return uuid.uuid4().hex


def take(connection: sql.Connection, id: str) -> bool:
    """Take a receipt. Return False if it is taken or void already, in which case its work must not be done."""
    return _insert(connection, id, is_void=False)


def was_taken(connection: sql.Connection, id: str) -> bool:
    """Tell whether the receipt's write has committed. The answer is final, since a missing receipt is made void."""
    _insert(connection, id, is_void=True)
    return not connection.scalar(sql.select(receipts.c.is_void).where(receipts.c.id == id))


def delete_expired(connection: sql.Connection) -> bool:
    return delete_some_expired(connection, receipts.c.id, now(connection))


class Once(Generic[Result]):
    """This is a write that takes effect once however often it is run, and that can be taken back."""

    _result: Result

    def __init__(
        self, work: Callable[[sql.Connection], Result], undo: Callable[[sql.Connection, Result], object]
    ) -> None:
        self._work = work
        self._undo = undo
        self._id = new_id()
        self.may_have_committed = False

    def run(self, connection: sql.Connection) -> Result:
        if take(connection, self._id):
            self._result = self._work(connection)
            self.may_have_committed = True
        return self._result

    def take_back(self, connection: sql.Connection) -> None:
        """Undo the write if it has committed, and see that it never does if it has not. This is safe to repeat."""
        if was_taken(connection, self._id):
            connection.execute(receipts.update().where(receipts.c.id == self._id).values(is_void=True))
            self._undo(connection, self._result)


def _insert(connection: sql.Connection, id: str, is_void: bool) -> bool:
    """Insert a row unless it is there. If another transaction is inserting it, this waits for that one's end."""
    statement = insert_new(connection, receipts).values(id=id, expires_at=now(connection) + KEPT_S, is_void=is_void)
    return connection.scalar(statement.returning(receipts.c.id)) is not None
