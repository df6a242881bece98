"""A filter says which requests an operator asks for."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field

from gateway.errors import ConfigError, dotted, invalid
from gateway.explain.story import MissReason
from gateway.usage.query import Query
from gateway.usage.records import printable
from gateway.validation import Section

Outcome = Literal["ok", "error", "refused", "rate_limited", "overloaded", "cancelled", "unauthorized"]
_NAMES = ("key", "team", "model", "request")


class Selection(Section):
    """Requests and captures are both chosen by these fields."""

    key: str | None = None
    team: str | None = None
    model: str | None = None
    since: float = 0
    until: float | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any], now: float) -> Self:
        """Read a request's parameters, or raise a 400. An empty one counts as not given."""
        fields = {name: value for name, value in given.items() if value not in (None, "")}
        for name in fields.keys() & _NAMES:
            fields[name] = printable(str(fields[name]))  # as they are stored
        span = Query.read({"since": fields.get("since"), "until": fields.get("until")}, now, widens_days=False)
        fields["since"] = span.since
        fields["until"] = span.end
        try:
            return cls.read(fields, "")
        except ConfigError as error:
            raise invalid(dotted(error.place.steps), error.problem) from None


class Filter(Selection):
    outcome: Outcome | None = None
    slower_than: float | None = Field(None, ge=0, allow_inf_nan=False)  # in seconds, from arrival to end
    first_token_slower_than: float | None = Field(None, ge=0, allow_inf_nan=False)
    cache_miss: MissReason | None = None
    limit: int = Field(50, ge=1, le=1000)
    before: float | None = Field(None, allow_inf_nan=False)  # the `next` of the page before
