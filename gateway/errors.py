"""This module defines the errors that a client or an operator may be shown."""

import copy
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import partial
from typing import Any, Literal, Self

CLIENT_LEFT = 499  # nginx's status for it
REPLICA_LOST = "replica_lost"
REPLICA_LEAVING = "replica_leaving"
MODEL_CHANGED = "model_changed"
GUARD_BLOCKED = "guard_blocked"
GUARD_FAILED = "guard_failed"
NO_QUOTA = "insufficient_quota"  # a 429 that no quick retry can mend
UPSTREAM_CREDENTIALS = "upstream_credentials"  # a 502: the operator's key, credit or access was refused

Steps = tuple[int | str, ...]  # the keys and indexes that lead to a value in nested data


class Blame(StrEnum):
    """A blame says whose fault a failure is, which decides whether a fallback is tried."""

    CALLER = auto()  # the request is wrong, so the caller is told
    MODEL = auto()  # the model or its upstream is down or refuses us, so another model may answer
    OUTPUT = auto()  # like MODEL, but only this one reply went wrong, so the upstream stays in use
    GATEWAY = auto()  # another model would fail in the same way


class Retry(StrEnum):
    """A retry says whether the gateway's same call to the same model could succeed."""

    NO = auto()
    LATER = auto()
    WHEN_FREE = auto()  # as soon as its queue has room
    ON_ANOTHER_REPLICA = auto()


def _usual_blame(status: int) -> Blame:
    if status >= 500:
        return Blame.MODEL
    return Blame.CALLER


class GatewayError(Exception):
    """A request fails with this error, which has the HTTP `status`, `code` and `param` that its client gets.

    The message may be logged, so it never quotes a prompt.
    """

    def __init__(
        self,
        message: str,
        status: int = 400,
        code: str | None = None,
        param: str | None = None,
        retry_after_s: int | None = None,
        *,
        blame: Blame | None = None,
        retry: Retry = Retry.NO,
        own_fields: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.param = param
        self.retry_after_s = retry_after_s
        self.blame = blame or _usual_blame(status)
        self.retry = retry
        self.own_fields = own_fields or {}  # an upstream's, for a client of its protocol. They may quote the reply.

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(GatewayError, blame=self.blame, retry=self.retry, own_fields=self.own_fields)
        return make, (self.message, self.status, self.code, self.param, self.retry_after_s)


def dotted(steps: Steps) -> str:
    """Return the steps as a message shows them, as in `models[0].engine`."""
    text = ""
    for step in steps:
        if isinstance(step, int):
            text += f"[{step}]"
        else:
            text += f".{step}"
    return text.lstrip(".")


@dataclass(frozen=True)
class Place:
    """A place says where a setting stands in a config, as in `model 'chat': engine.dtype`.

    Its steps start at the entry that has its kind and name. If it has no kind, they start at the top.
    """

    steps: Steps = ()
    kind: str = ""  # such as "model", "key" or "application"
    name: str = ""

    def at(self, *steps: int | str) -> Self:
        """Return a place further down."""
        return replace(self, steps=(*self.steps, *steps))

    def __str__(self) -> str:
        if not self.kind:
            return dotted(self.steps)
        entry = f"{self.kind} '{self.name}'"
        if not self.steps:
            return entry
        return f"{entry}: {dotted(self.steps)}"


NOWHERE = Place()


def at_setting(*steps: int | str) -> Place:
    return Place(steps)


def at_model(name: str, *steps: int | str) -> Place:
    return Place(steps, "model", name)


class ConfigError(ValueError):
    """A config that cannot be served raises this error. Its message is the place, and then the problem.

    The commands use the other fields to find the line in the user's file, and to add advice:

    - `about` is a name or a value below the place, if the problem is with that one.
    - `code` marks the problems that get advice.
    - `suggestion` is the valid name that is nearest to an unknown one.
    """

    def __init__(
        self,
        problem: str,
        place: Place = NOWHERE,
        *,
        about: str | None = None,
        code: Literal["unknown_setting", "unset_variable"] | None = None,
        suggestion: str | None = None,
    ) -> None:
        super().__init__(problem)
        self.problem = problem
        self.place = place
        self.about = about
        self.code = code
        self.suggestion = suggestion
        self.remarks: list[str] = []

    def __str__(self) -> str:
        message = self.problem
        if self.place != NOWHERE:
            message = f"{self.place}: {message}"
        if self.suggestion:
            message += f" (did you mean {self.suggestion}?)"
        return "\n".join([message, *self.remarks])

    def followed_by(self, remark: str) -> Self:
        """Return the error with one more line, such as one that says what became of the change."""
        longer = copy.copy(self)
        longer.remarks = [*self.remarks, remark]
        return longer

    def moved_to(self, place: Place) -> Self:
        moved = copy.copy(self)
        moved.place = place
        return moved

    def within(self, outer: Place) -> Self:
        """Return the error of a part of the config, as seen from the whole. `outer` is where that part stands."""
        if self.place.kind:
            return self
        return self.moved_to(outer.at(*self.place.steps))


class UnusableSchema(Exception):
    """A schema or grammar that cannot be enforced raises this error. The message names the keyword."""


def invalid(param: str, problem: str) -> GatewayError:
    return GatewayError(f"Invalid '{param}': {problem}.", code="invalid_value", param=param)


def unsupported(param: str, detail: str = "") -> GatewayError:
    message = f"'{param}' is not supported. {detail}".rstrip()
    return GatewayError(message, code="unsupported_parameter", param=param)


def too_complex(message: str) -> GatewayError:
    """Return the error for a request that is over a limit that protects other requests."""
    return GatewayError(message, 400, "request_too_complex")


def unavailable(message: str, code: str, blame: Blame = Blame.MODEL, retry: Retry = Retry.LATER) -> GatewayError:
    """Return the error for a failure that may pass, so the client is told to try again."""
    return GatewayError(message, 503, code, retry_after_s=1, blame=blame, retry=retry)


def overloaded(message: str = "The model is overloaded: its queue is full.") -> GatewayError:
    return unavailable(message, "overloaded", retry=Retry.WHEN_FREE)


def replica_lost() -> GatewayError:
    return unavailable("The model's replica was lost.", REPLICA_LOST, retry=Retry.ON_ANOTHER_REPLICA)


def replica_unreachable() -> GatewayError:
    return unavailable(
        "The host of the model's replica does not answer.", "link_failed", retry=Retry.ON_ANOTHER_REPLICA
    )


def replica_leaving() -> GatewayError:
    """Return the error with which a replica sends a call elsewhere on purpose. No client sees it."""
    return unavailable("The node of the model's replica is drained.", REPLICA_LEAVING, retry=Retry.ON_ANOTHER_REPLICA)


def model_changed() -> GatewayError:
    """Return the error for a request that was built for another version of the model than the replica has."""
    return unavailable("The model was replaced while this request was on its way.", MODEL_CHANGED)


def shutting_down() -> GatewayError:
    return unavailable("The gateway is shutting down.", "shutting_down", Blame.GATEWAY)


def link_failed(message: str) -> GatewayError:
    """Return the error for a replica whose tokens do not reach the stream adapter."""
    return unavailable(message, "link_failed", retry=Retry.ON_ANOTHER_REPLICA)


def malformed_call(status: int = 500) -> GatewayError:
    message = "The model wrote a tool call that cannot be read."
    return GatewayError(message, status, "malformed_tool_call", blame=Blame.OUTPUT)


def internal() -> GatewayError:
    return GatewayError("The gateway failed on this request. Its log has the cause.", 500, "internal_error")
