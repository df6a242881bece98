"""This module tells an outage of the database from the failure of one statement."""

from enum import Enum, auto

from sqlalchemy.exc import DataError, DBAPIError, IntegrityError, StatementError

# These are PostgreSQL's SQLSTATE codes, or their first characters.
_LOCKED = ("55P03", "40001", "40P01")  # a lock's timeout, a conflict and a deadlock
_LOST = ("08", "57P")  # a connection that has failed, and a server that stops
_TOO_SLOW = "57014"
_PAST_A_LIMIT = "54"
_SQLITE_LIMITS = ("too many SQL variables", "Expression tree is too large")


class Failure(Enum):
    """This is what an error says about the database, and about the transaction that met it."""

    LOCKED = auto()  # another transaction was in its way, so it may succeed if it is run again
    SLOW = auto()  # the database works, but this statement took too long
    REFUSED = auto()  # the database works, but this statement is wrong
    SILENT = auto()  # the connection was lost, so a commit may or may not have gone through
    UNREACHABLE = auto()  # no connection could be made
    BROKEN = auto()  # the database is there, but can take no such statement, as with a full disk


def failure_of(error: Exception) -> Failure:
    if isinstance(error, DBAPIError):
        return _of_driver(error)
    if isinstance(error, StatementError):  # a value could not be bound
        return Failure.REFUSED
    if isinstance(error, TimeoutError):
        return Failure.SILENT
    return Failure.UNREACHABLE


def cause_in(error: Exception) -> str:
    """Return the first line of the driver's message, since later ones can quote a row."""
    drivers_error = getattr(error, "orig", None) or error
    first_line = str(drivers_error).partition("\n")[0]
    return first_line or "it does not answer"


def _of_driver(error: DBAPIError) -> Failure:
    code = getattr(error.orig, "sqlstate", None) or ""
    if error.connection_invalidated or code.startswith(_LOST):
        return Failure.SILENT
    if code in _LOCKED:
        return Failure.LOCKED
    if code == _TOO_SLOW:
        return Failure.SLOW
    if isinstance(error, DataError | IntegrityError) or code.startswith(_PAST_A_LIMIT):
        return Failure.REFUSED

    is_from_psycopg = hasattr(error.orig, "sqlstate")
    if is_from_psycopg and not code:
        # A statement that fails with no code, and on a whole connection, was never sent.
        return Failure.REFUSED if error.statement else Failure.UNREACHABLE
    if cause_in(error).startswith(_SQLITE_LIMITS):
        return Failure.REFUSED
    return Failure.BROKEN
