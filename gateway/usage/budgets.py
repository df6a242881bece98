"""This module defines the budget of a key or a team, and works out what is left of it."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from gateway.errors import NO_QUOTA, GatewayError
from gateway.results import BudgetUse
from gateway.usage.days import as_text, period_around, start_of
from gateway.usage.records import Sums
from gateway.validation import Section

Unit = Literal["tokens", "cost"]
COST_UNITS = 10**9  # in one of the currency. Accounts count in whole numbers, so that no sum drifts.

_PERIODS = {"daily": "day", "weekly": "week", "monthly": "month"}


class Budget(Section):
    """A budget says how much a key or a team may use in a period. With both amounts, the first to run out applies."""

    tokens: int | None = Field(None, ge=0, lt=2**63)
    """It allows this many input and output tokens, cached or not."""
    cost: float | None = Field(None, ge=0, allow_inf_nan=False)
    """It allows this much cost. Every model that its holder may use then needs a price that has `input` and
    `output`. A local model whose `task` is set to `embed` or `rerank` needs only `input`."""
    per: Literal["day", "week", "month"]
    """The budget renews after this period. A period starts at midnight UTC, and a week on Monday."""

    @field_validator("per", mode="before")
    @classmethod
    def _read_period(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        word = given.strip().lower()
        return _PERIODS.get(word, word)

    @model_validator(mode="after")
    def _check_amount(self) -> Self:
        if self.tokens is None and self.cost is None:
            raise ValueError("it needs `tokens` or `cost`, as in {cost: 200, per: month}")
        return self

    @property
    def units(self) -> list[Unit]:
        """Return the units that the budget limits."""
        amounts: dict[Unit, float | None] = {"tokens": self.tokens, "cost": self.cost}
        return [unit for unit, amount in amounts.items() if amount is not None]

    def spent(self, by_day: Mapping[str, Sums], now: float) -> Sums:
        first_day = period_around(now, self.per)[0].isoformat()
        return sum((sums for day, sums in by_day.items() if day >= first_day), Sums())

    def left(self, unit: Unit, spent: Sums) -> int:
        whole = Sums(input_tokens=self.tokens or 0, cost=self.cost or 0)
        return amount_of(whole, unit) - amount_of(spent, unit)

    def use(self, key: str | None, team: str | None, by_day: Mapping[str, Sums], now: float) -> BudgetUse:
        spent = self.spent(by_day, now)
        renewal = period_around(now, self.per)[1]
        left_tokens = None
        if self.tokens is not None:
            left_tokens = max(self.left("tokens", spent), 0)
        left_cost = None
        if self.cost is not None:
            left_cost = max(self.left("cost", spent), 0) / COST_UNITS
        return BudgetUse(
            key=key,
            team=team,
            per=self.per,
            tokens=self.tokens,
            cost=self.cost,
            used_tokens=spent.input_tokens + spent.output_tokens,
            used_cost=round(spent.cost, 9),
            left_tokens=left_tokens,
            left_cost=left_cost,
            renews_at=int(start_of(renewal)),
        )

    def refusal(self, holder: str, unit: Unit, left: int, now: float) -> GatewayError:
        """Return the error for a request that needs more than is `left`. `holder` is a label, such as `key 'ada'`."""
        if unit == "tokens":
            amount = f"{self.tokens:,} tokens"
        else:
            amount = f"{self.cost:,.10g} in cost"
        if left > 0:
            message = f"The {holder} has too little left for this request, of its budget of {amount} a {self.per}."
        else:
            message = f"The {holder} has spent its budget of {amount} a {self.per}."

        renews_at = start_of(period_around(now, self.per)[1])
        wait_s = math.ceil(renews_at - now)
        return GatewayError(f"{message} It renews at {as_text(renews_at)}.", 429, NO_QUOTA, retry_after_s=wait_s)


def amount_of(sums: Sums, unit: Unit) -> int:
    if unit == "tokens":
        return sums.input_tokens + sums.output_tokens
    return round(sums.cost * COST_UNITS)
