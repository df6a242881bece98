"""This module defines a model's price, and works out what a request costs."""

from typing import Annotated

from pydantic import Field

from gateway.events import Usage
from gateway.validation import Section

Amount = Annotated[float, Field(ge=0, le=1e12)]


class Price(Section):
    """A price gives the cost of a million tokens of each kind, in a currency of your choice."""

    input: Amount = 0
    """This is the price of prompt tokens."""
    cached_input: Amount | None = None
    """This is the price of prompt tokens that were read from the cache. The default is `input`."""
    cache_write: Amount | None = None
    """This is the price of prompt tokens that were added to the cache. The default is `input`."""
    cache_write_1h: Amount | None = None
    """This is the price of writes to Claude's one-hour cache. The default is `cache_write`."""
    output: Amount = 0
    """This is the price of output tokens."""
    audio_minute: Amount = 0
    """This is the price of one minute of audio, and not of a million."""

    @property
    def highest_input(self) -> float:
        """Return the most that an input token can cost, whatever the cache does."""
        return max(self.input, self.cached_input or 0, self.cache_write or 0, self.cache_write_1h or 0)

    def cost_of(self, usage: Usage) -> float:
        cached = min(usage.cached_tokens, usage.prompt_tokens)
        written = min(usage.cache_writes, usage.prompt_tokens - cached)
        written_1h = min(usage.cache_writes_1h, written)

        cached_price = _given_or(self.cached_input, self.input)
        write_price = _given_or(self.cache_write, self.input)
        write_1h_price = _given_or(self.cache_write_1h, write_price)
        audio_cost = usage.audio_ms / 60_000 * self.audio_minute
        return (
            audio_cost
            + (
                (usage.prompt_tokens - cached - written) * self.input
                + cached * cached_price
                + (written - written_1h) * write_price
                + written_1h * write_1h_price
                + usage.output_tokens * self.output
            )
            / 1e6
        )


def _given_or(price: float | None, default: float) -> float:
    """Return the price unless it is missing. A price of zero counts as given."""
    if price is None:
        return default
    return price
