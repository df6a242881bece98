"""How much a key may use in a day, a week or a month."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from gateway.errors import NO_QUOTA, GatewayError
from gateway.results import BudgetUse
from gateway.usage.days import as_text, period_around, start_of
from gateway.usage.records import Sums
from gateway.validation import Section

_PERIODS = {"daily": "day", "weekly": "week", "monthly": "month"}


class Budget(Section):
    tokens: int | None = Field(None, ge=0, lt=2**63)
    cost: float | None = Field(None, ge=0, allow_inf_nan=False)
    per: Literal["day", "week", "month"]

    @field_validator("per", mode="before")
    @classmethod
    def _read_period(cls, given: Any) -> Any:
        return _PERIODS.get(word := given.strip().lower(), word) if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_amount(self) -> Self:
        if self.tokens is None and self.cost is None:
            raise ValueError("it needs `tokens` or `cost`, as in {cost: 200, per: month}")
        return self

    def use(self, key: str, by_day: Mapping[str, Sums], now: float) -> BudgetUse:
        first, renewal = period_around(now, self.per)
        spent = sum((sums for day, sums in by_day.items() if day >= first.isoformat()), Sums())
        return BudgetUse(
            key=key,
            per=self.per,
            tokens=self.tokens,
            cost=self.cost,
            used_tokens=spent.input_tokens + spent.output_tokens,
            used_cost=round(spent.cost, 9),
            renews_at=int(start_of(renewal)),
        )


def refusal_for(use: BudgetUse, now: float) -> GatewayError | None:
    if use["tokens"] is not None and use["used_tokens"] >= use["tokens"]:
        amount = f"{use['tokens']:,} tokens"
    elif use["cost"] is not None and use["used_cost"] >= use["cost"]:
        amount = f"{use['cost']:,.10g} in cost"
    else:
        return None
    message = f"The key '{use['key']}' has spent its budget of {amount} a {use['per']}."
    wait_s = math.ceil(use["renews_at"] - now)
    return GatewayError(f"{message} It renews at {as_text(use['renews_at'])}.", 429, NO_QUOTA, retry_after_s=wait_s)
