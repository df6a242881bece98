"""What each key has used in the last minute and is using now, over all ingress replicas."""

import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

MINUTE_S = 60
SILENCE_S = 10  # an ingress that has not reported for this long has died, and its requests with it
_NEWEST_WEIGHT = 0.2
_CREDIT_S = 75  # how far ahead of its rate a key may get, through requests that were guessed too small


class Allowance(NamedTuple):
    key: str
    requests: int | None
    tokens: int | None
    concurrent: int | None


class Refusal(NamedTuple):
    setting: str
    limit: int
    wait_s: int


@dataclass(slots=True)
class _Charge:
    at: float
    amount: int


class _Minute:
    """A sliding window. A token bucket would let twice the limit through in its first minute."""

    def __init__(self) -> None:
        self._charges: deque[_Charge] = deque()
        self._total = 0

    def charge(self, amount: int, now: float) -> _Charge:
        self._expire(now)
        self._charges.append(charge := _Charge(now, amount))
        self._total += amount
        return charge

    def correct(self, charge: _Charge, amount: int, now: float) -> None:
        if charge.at + MINUTE_S > now:
            self._total += amount - charge.amount
            charge.amount = amount
        else:  # a credit is bounded, or a request that never ran would raise the limit
            self.charge(max(amount - charge.amount, -amount), now)

    def wait_s(self, at_most: float, now: float) -> float:
        self._expire(now)
        total, due = self._total, now
        for charge in self._charges:
            if total <= at_most:
                break
            total, due = total - charge.amount, charge.at + MINUTE_S
        return due - now

    def _expire(self, now: float) -> None:
        while self._charges and self._charges[0].at + MINUTE_S <= now:
            self._total -= self._charges.popleft().amount


@dataclass(slots=True)
class _Account:
    requests: _Minute = field(default_factory=_Minute)
    tokens: _Minute = field(default_factory=_Minute)
    usual_tokens: float | None = None  # of one request
    paid_at: float = 0  # when its rate will have covered all tokens so far


class _Ticket(NamedTuple):
    allowance: Allowance
    charge: _Charge


class RateLimiter:
    """A request's tokens are known only at its end. Until then it is charged a guess or the key's mean."""

    def __init__(self) -> None:
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)
        self._tickets: defaultdict[str, dict[int, _Ticket]] = defaultdict(dict)  # by ingress
        self._heard_at: dict[str, float] = {}
        self._open: Counter[str] = Counter()

    def admit(self, ingress: str, ticket: int, allowance: Allowance, guess: int, now: float) -> Refusal | None:
        self._hear(ingress, now)
        if ticket in self._tickets[ingress]:  # the call was repeated
            return None
        account = self._accounts[allowance.key]
        expected = min(max(round(account.usual_tokens or 0), guess), allowance.tokens or 0)
        if refusal := max(self._refusals(allowance, expected, now), key=lambda each: each.wait_s, default=None):
            return refusal
        account.requests.charge(1, now)
        self._hold(ingress, ticket, _Ticket(allowance, account.tokens.charge(expected, now)))
        return None

    def settle(self, ingress: str, ticket: int, tokens: int, now: float) -> None:
        if (held := self._tickets[ingress].pop(ticket, None)) is None:
            return
        allowance, account = held.allowance, self._accounts[held.allowance.key]
        self._open[allowance.key] -= 1
        account.tokens.correct(held.charge, tokens, now)
        if tokens:
            usual = account.usual_tokens or tokens
            account.usual_tokens = usual + _NEWEST_WEIGHT * (tokens - usual)
        if allowance.tokens:
            account.paid_at = max(account.paid_at, now) + MINUTE_S * tokens / allowance.tokens

    def report(self, ingress: str, held: dict[int, Allowance | None], now: float) -> None:
        """A sign of life, which also repairs what lost calls left. A ticket is None while it awaits its answer."""
        self._hear(ingress, now)
        known = self._tickets[ingress]
        for ticket in known.keys() - held.keys():
            self.settle(ingress, ticket, known[ticket].charge.amount, now)
        for ticket, allowance in held.items():
            if allowance and ticket not in known:
                self._hold(ingress, ticket, _Ticket(allowance, self._accounts[allowance.key].tokens.charge(0, now)))

    def open_requests(self) -> int:
        return self._open.total()

    def _refusals(self, allowance: Allowance, expected: int, now: float) -> list[Refusal]:
        key, requests, tokens, concurrent = allowance
        account, waits = self._accounts[key], []
        if requests:
            waits.append(("requests_per_minute", requests, account.requests.wait_s(requests - 1, now)))
        if tokens:
            room = min(tokens - expected / 2, tokens - 1)  # so that it errs as often under the limit as over it
            waits.append(
                ("tokens_per_minute", tokens, max(account.tokens.wait_s(room, now), account.paid_at - now - _CREDIT_S))
            )
        if concurrent:
            waits.append(("concurrent_requests", concurrent, 1.0 if self._open[key] >= concurrent else 0.0))
        return [Refusal(setting, limit, math.ceil(wait_s)) for setting, limit, wait_s in waits if wait_s > 0]

    def _hold(self, ingress: str, ticket: int, held: _Ticket) -> None:
        self._tickets[ingress][ticket] = held
        self._open[held.allowance.key] += 1

    def _hear(self, ingress: str, now: float) -> None:
        self._heard_at[ingress] = now
        for dead in [each for each, heard_at in self._heard_at.items() if now - heard_at > SILENCE_S]:
            del self._heard_at[dead]
            self._open.subtract(held.allowance.key for held in self._tickets.pop(dead, {}).values())
