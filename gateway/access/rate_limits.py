"""What each key has used in the last minute and is using now, over all ingress replicas."""

import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

MINUTE_S = 60
SILENCE_S = 25  # an ingress that has not reported for this long has died, or has frozen and been killed
_NEWEST_WEIGHT = 0.2
_CREDIT_S = 75  # how far ahead of its rate a key may get, through requests that were guessed too small
_BURST_FACTOR = 2  # of its limit, which a key's use and its reservations may reach together
# An output limit above the first says nothing of the reply: agents ask for the most that a model allows.
_BELIEVED_OUTPUT, _FIRST_GUESS, _LEAST_GUESS = 8192, 1024, 128


class Allowance(NamedTuple):
    key: str
    requests: int | None
    tokens: int | None
    concurrent: int | None


class Demand(NamedTuple):
    """What a request could use."""

    prompt_tokens: int
    choices: int
    least_output: int  # of one choice
    most_output: int | None


class Refusal(NamedTuple):
    setting: str
    limit: int
    wait_s: int
    is_reserved: bool = False  # by the key's running requests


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

    def total(self, now: float) -> int:
        self._expire(now)
        return self._total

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
    usual_output: float = 0  # of one choice
    reservations: int = 0
    reserved: int = 0
    paid_at: float = 0  # when its rate will have covered all tokens so far


@dataclass(slots=True)
class _Ticket:
    allowance: Allowance
    charge: _Charge
    request_charge: _Charge | None = None
    choices: int = 0  # once it has a reservation
    reserved: int = 0  # beyond its charge
    most_output: int | None = None


class RateLimiter:
    """A request's tokens are known only at its end. Until then it is charged a guess or the key's mean.

    The charge keeps a key near its limit. Once its body is read, a request also reserves the most that it may use,
    which bounds a burst.
    """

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
        charges = account.tokens.charge(expected, now), account.requests.charge(1, now)
        self._hold(ingress, ticket, _Ticket(allowance, *charges))
        return None

    def reserve(self, ingress: str, ticket: int, demand: Demand, now: float) -> Refusal | None:
        """A request is never refused for its size while the key has no other reservation."""
        held = self._tickets[ingress].get(ticket)
        if held is None or held.choices or not (limit := held.allowance.tokens):
            return None
        account = self._accounts[held.allowance.key]
        output = demand.most_output
        if output is None or output > _BELIEVED_OUTPUT:
            guess = max(round(2 * account.usual_output), _LEAST_GUESS) if account.usual_output else _FIRST_GUESS
            output = min(guess, output or guess)
        more = max(demand.prompt_tokens + demand.choices * max(output, demand.least_output) - held.charge.amount, 0)
        if account.reservations and account.tokens.total(now) + account.reserved + more > _BURST_FACTOR * limit:
            if held.request_charge:
                account.requests.correct(held.request_charge, 0, now)
            self.settle(ingress, ticket, 0, now)
            return Refusal("tokens_per_minute", limit, 1, is_reserved=True)
        held.choices, held.reserved, held.most_output = demand.choices, more, demand.most_output
        account.reservations, account.reserved = account.reservations + 1, account.reserved + more
        return None

    def settle(self, ingress: str, ticket: int, tokens: int, now: float, output_tokens: int = 0) -> None:
        if (held := self._tickets[ingress].pop(ticket, None)) is None:
            return
        allowance, account = held.allowance, self._accounts[held.allowance.key]
        self._release(held)
        # A reply that a small limit has cut, such as a client's probe, says nothing of how long others are.
        is_cut_short = (
            output_tokens == held.choices * (held.most_output or 0) and (held.most_output or 0) < _FIRST_GUESS
        )
        if output_tokens and held.choices and not is_cut_short:
            usual = account.usual_output or output_tokens / held.choices
            account.usual_output = usual + _NEWEST_WEIGHT * (output_tokens / held.choices - usual)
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
            # With half, it errs as often under the limit as over it. A lone request needs only some credit.
            room = min(tokens - expected / 2, tokens - 1) if self._open[key] else tokens - 1
            waits.append(
                ("tokens_per_minute", tokens, max(account.tokens.wait_s(room, now), account.paid_at - now - _CREDIT_S))
            )
        if concurrent:
            waits.append(("concurrent_requests", concurrent, 1.0 if self._open[key] >= concurrent else 0.0))
        return [Refusal(setting, limit, math.ceil(wait_s)) for setting, limit, wait_s in waits if wait_s > 0]

    def _hold(self, ingress: str, ticket: int, held: _Ticket) -> None:
        self._tickets[ingress][ticket] = held
        self._open[held.allowance.key] += 1

    def _release(self, held: _Ticket) -> None:
        self._open[held.allowance.key] -= 1
        if held.choices:
            account = self._accounts[held.allowance.key]
            account.reservations, account.reserved = account.reservations - 1, account.reserved - held.reserved

    def _hear(self, ingress: str, now: float) -> None:
        self._heard_at[ingress] = now
        for dead in [each for each, heard_at in self._heard_at.items() if now - heard_at > SILENCE_S]:
            del self._heard_at[dead]
            for held in self._tickets.pop(dead, {}).values():
                self._release(held)
