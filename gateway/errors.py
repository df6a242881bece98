"""The errors that a client or an operator may be shown."""

from typing import Any


class GatewayError(Exception):
    """A request's failure. A 4xx `status` blames the caller, a 5xx the gateway.

    The message may be logged, so it never quotes a prompt.
    """

    def __init__(
        self,
        message: str,
        status: int = 400,
        code: str | None = None,
        param: str | None = None,
        retry_after_s: int | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.param = param
        self.retry_after_s = retry_after_s

    def __reduce__(self) -> tuple[Any, ...]:
        return GatewayError, (self.message, self.status, self.code, self.param, self.retry_after_s)


class ConfigError(ValueError):
    """A configuration that cannot be served. The message names the setting."""


def invalid(param: str, problem: str) -> GatewayError:
    return GatewayError(f"Invalid '{param}': {problem}.", code="invalid_value", param=param)


def unsupported(param: str, detail: str = "") -> GatewayError:
    message = f"'{param}' is not supported. {detail}".rstrip()
    return GatewayError(message, code="unsupported_parameter", param=param)


def unavailable(message: str, code: str) -> GatewayError:
    """A failure that another try may not meet."""
    return GatewayError(message, 503, code, retry_after_s=1)


def internal() -> GatewayError:
    return GatewayError("The gateway failed on this request. Its log has the cause.", 500, "internal_error")
