"""A claim is what one attempt at a request may use, before a budget has had its say."""

import math
from typing import NamedTuple

from gateway.usage.accounts import UNLIMITED_OUTPUT, Need
from gateway.usage.budgets import COST_UNITS, Unit
from gateway.usage.prices import Price

GENERATED_IMAGE = 8192  # the output tokens that one image counts as, until its upstream has said otherwise


class Claim(NamedTuple):
    """The pipeline makes a claim for each call of a model. Its counts are of tokens."""

    prompt: int  # the most that its prompts take
    other_prompts: int = 0  # the part of that in all of its prompts but the longest
    choices: int = 0  # 0 for a request that generates nothing
    least: int = 0  # the smallest output limit that its model takes
    most: int = UNLIMITED_OUTPUT  # the most output of one choice
    has_limit: bool = True  # whether `most` is the client's or the operator's choice
    audio_s: float | None = None  # the length of its audio, on a route that has any

    def need(self, unit: Unit, price: Price, is_batch: bool) -> Need | None:
        """Return the claim in a budget's unit, or None if the request is free in that unit."""
        if unit == "tokens":
            audio_cost = 0.0
            input_rate = 1.0
            output_rate = 1.0
        else:
            audio_cost = (self.audio_s or 0) / 60 * price.audio_minute * COST_UNITS
            input_rate = price.highest_input * COST_UNITS / 1e6
            output_rate = price.output * COST_UNITS / 1e6

        rate = self.choices * output_rate
        if not input_rate and not rate and not audio_cost:
            return None
        return Need(
            prompt=math.ceil(self.prompt * input_rate + audio_cost),
            other_prompts=math.ceil(self.other_prompts * input_rate + audio_cost),
            rate=rate,
            least=min(self.least, self.most),
            most=self.most,
            has_limit=self.has_limit,
            is_batch=is_batch,
        )
