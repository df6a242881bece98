"""This module counts the tokens of a captured reply on which a new model agrees with the old one.

The new model reads the captured reply, and scores each token given those before it. So one difference does not spoil
all that follows, as it would between two replies.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct


class Score(NamedTuple):
    logprob: float
    rank: int  # 1 for the likeliest token


class Agreement(Struct):
    """`+` adds two. The counts of agreeing tokens have fractions where the reply was sampled."""

    text_tokens: int = 0
    text_agreeing: float = 0
    call_tokens: int = 0
    calls_agreeing: float = 0

    def __add__(self, other: "Agreement") -> "Agreement":
        return Agreement(
            self.text_tokens + other.text_tokens,
            self.text_agreeing + other.text_agreeing,
            self.call_tokens + other.call_tokens,
            self.calls_agreeing + other.calls_agreeing,
        )

    @property
    def tokens(self) -> int:
        return self.text_tokens + self.call_tokens

    @property
    def overall(self) -> float | None:
        return _share(self.text_agreeing + self.calls_agreeing, self.tokens)

    @property
    def of_text(self) -> float | None:
        return _share(self.text_agreeing, self.text_tokens)

    @property
    def of_calls(self) -> float | None:
        return _share(self.calls_agreeing, self.call_tokens)


def greedy_agreement(new: Sequence[Score], calls_from: int | None) -> Agreement:
    """The old model's likeliest token is the captured one, so the two agree where it is the new one's too."""
    return _summed([float(score.rank == 1) for score in new], calls_from)


def sampled_agreement(new: Sequence[Score], old_logprobs: Sequence[float], calls_from: int | None) -> Agreement:
    """A sampled token is often not the likeliest, so it counts by the chance that the new model would keep it.

    That is the ratio of its two probabilities, up to 1, as in speculative decoding. Its mean is the most often that two
    models can draw the same token: 1 for equal ones, whatever was drawn.
    """
    chances = [math.exp(min(score.logprob - old, 0)) for score, old in zip(new, old_logprobs, strict=True)]
    return _summed(chances, calls_from)


def _summed(agreeing: list[float], calls_from: int | None) -> Agreement:
    if calls_from is None:
        calls_from = len(agreeing)
    text = agreeing[:calls_from]
    calls = agreeing[calls_from:]
    return Agreement(len(text), sum(text), len(calls), sum(calls))


def _share(part: float, whole: int) -> float | None:
    if not whole:
        return None
    return part / whole
