"""This module defines teams."""

from typing import Annotated

from pydantic import Field

from gateway.usage.budgets import Budget
from gateway.usage.records import team_id
from gateway.validation import ONE_OR_MANY, Section

Rate = Annotated[int, Field(ge=1, lt=2**63)]
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.@+-]*$"


class Team(Section):
    """All of a team's keys share its limits, its budget and its prefix cache. A key's own limits apply as well."""

    name: str = Field(pattern=NAME_PATTERN, max_length=64)
    """The name stands for the team in usage, and in a key's `team`."""
    models: Annotated[list[str] | None, ONE_OR_MANY] = None
    """The team may use only these local models, LoRAs and upstreams. By default it may use all."""
    requests_per_minute: Rate | None = None
    """The team may send this many requests a minute."""
    tokens_per_minute: Rate | None = None
    """The team may use this many tokens a minute."""
    concurrent_requests: Rate | None = None
    """The team may have this many requests open at once."""
    budget: Budget | None = None
    """This limits the team's tokens or cost."""
    capture: bool | None = None
    """If true, the prompts and replies of the team's keys are stored. The default is the gateway's setting."""
    groups: Annotated[list[str] | None, ONE_OR_MANY] = None
    """A JWT belongs to the team if its `team_claim` has one of these values. The default is the team's name."""

    @property
    def id(self) -> str:
        return team_id(self.name)

    @property
    def label(self) -> str:
        return f"team '{self.name}'"

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models
