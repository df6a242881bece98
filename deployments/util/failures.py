"""A client is told only of the gateway's own errors. Any other exception is a bug, whose details go to the log."""

from deployments.util.log import logger
from gateway.errors import GatewayError, internal


def expected_or_internal(error: Exception, subject: str) -> GatewayError:
    """Return the error to tell the client. `subject` names what has failed in the log, as in "A request"."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, GatewayError):
        return error
    logger.error("%s failed.", subject, exc_info=error)
    return internal()
