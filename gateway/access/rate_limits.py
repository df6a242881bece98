"""The rate limiter counts what each key has used in the last minute and is using now, over all ingress replicas."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

MINUTE_S = 60
SILENCE_S = 25  # an ingress that has not reported for this long has died, or has frozen and been killed
_NEWEST_WEIGHT = 0.2  # in a moving average
_CREDIT_S = 75  # how far ahead of its rate a key may get, through requests that were guessed too small
_BURST_FACTOR = 2  # a key's use and its reservations may together reach this many times its limit

# A higher output limit than this says nothing of the reply, since agents ask for the most that a model allows.
_BELIEVED_OUTPUT = 8192
# The output of such a request is guessed instead. These are the guess for a key with no history, and the lowest one.
_FIRST_GUESS = 1024
_LEAST_GUESS = 128


class Allowance(NamedTuple):
    """These are a key's limits, or a team's. They come with each request, so the limiter needs no config."""

    key: str
    requests: int | None  # in a minute
    tokens: int | None  # in a minute
    concurrent: int | None


class TokenDemand(NamedTuple):
    """This is what a request could use."""

    prompt_tokens: int
    choices: int
    least_output: int  # of one choice, as is the next
    most_output: int | None


class LimitRefusal(NamedTuple):
    """This says which of its limits a key has reached, and how long it should wait."""

    setting: str
    limit: int
    wait_s: int
    is_reserved: bool = False  # whether it is the reservations of the key's running requests that fill the limit


@dataclass(slots=True)
class _Charge:
    at: float
    amount: int


class _Minute:
    """This is a sliding window of charges. A token bucket would let twice the limit through in its first minute."""

    def __init__(self) -> None:
        self._charges: deque[_Charge] = deque()
        self._total = 0

    def charge(self, amount: int, now: float) -> _Charge:
        self._expire(now)
        charge = _Charge(now, amount)
        self._charges.append(charge)
        self._total += amount
        return charge

    def correct(self, charge: _Charge, amount: int, now: float) -> None:
        """Replace a guess with the true amount."""
        difference = amount - charge.amount
        if charge.at + MINUTE_S > now:
            self._total += difference
            charge.amount = amount
        else:
            # The guess has left the window, so the difference is a new charge. A credit is bounded, or a request that
            # never ran would raise the limit.
            self.charge(max(difference, -amount), now)

    def total(self, now: float) -> int:
        self._expire(now)
        return self._total

    def wait_s(self, at_most: float, now: float) -> float:
        """Return how long it takes until the total has fallen to `at_most`."""
        total = self.total(now)
        due_at = now
        for charge in self._charges:
            if total <= at_most:
                break
            total -= charge.amount
            due_at = charge.at + MINUTE_S
        return due_at - now

    def _expire(self, now: float) -> None:
        while self._charges and self._charges[0].at + MINUTE_S <= now:
            self._total -= self._charges.popleft().amount


@dataclass(slots=True)
class _Account:
    """This is all that the limiter knows of one key."""

    requests: _Minute = field(default_factory=_Minute)
    tokens: _Minute = field(default_factory=_Minute)
    open_requests: int = 0
    usual_tokens: float = 0  # of one request
    usual_output: float = 0  # of one choice
    reservations: int = 0
    reserved: int = 0  # the tokens in those
    paid_at: float = 0  # when its rate will have covered all tokens so far

    def output_to_reserve(self, demand: TokenDemand) -> int:
        """Return the output to reserve for each choice: the request's own limit if that is believable, or a guess."""
        limit = demand.most_output
        if limit is not None and limit <= _BELIEVED_OUTPUT:
            return max(limit, demand.least_output)

        guess = _FIRST_GUESS
        if self.usual_output:
            guess = max(round(2 * self.usual_output), _LEAST_GUESS)
        if limit is not None:
            guess = min(guess, limit)
        return max(guess, demand.least_output)

    def wait_for_tokens_s(self, limit: int, expected: int, now: float) -> float:
        room: float = limit - 1  # a lone request needs only some credit
        if self.open_requests:
            # If half of the request must fit, the key ends up as often under its limit as over it.
            room = min(limit - expected / 2, room)
        debt_s = self.paid_at - now - _CREDIT_S
        return max(self.tokens.wait_s(room, now), debt_s)


@dataclass(slots=True)
class _Ticket:
    """A ticket stands for one running request."""

    allowance: Allowance
    token_charge: _Charge
    request_charge: _Charge | None = None
    # The rest is set once it has a reservation.
    choices: int = 0
    reserved: int = 0  # beyond its charge
    most_output: int | None = None

    def tells_usual_output(self, output_tokens: int) -> bool:
        """Return whether the reply says how long others are. A probe that its small limit has cut does not."""
        if not output_tokens or not self.choices:
            return False
        limit = self.most_output or 0
        is_cut_short = limit < _FIRST_GUESS and output_tokens == self.choices * limit
        return not is_cut_short


class RateLimiter:
    """A request's tokens are known only at its end. Until then it is charged a guess or the key's mean.

    The charge keeps a key near its limit. Once its body is read, a request also reserves the most that it may use,
    which bounds a burst.
    """

    def __init__(self) -> None:
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)
        self._tickets: defaultdict[str, dict[int, _Ticket]] = defaultdict(dict)  # by ingress
        self._heard_at: dict[str, float] = {}

    def admit(self, ingress: str, ticket: int, allowance: Allowance, guess: int, now: float) -> LimitRefusal | None:
        """Charge a request as it arrives, or refuse it by the limit that needs the longest wait."""
        self._hear(ingress, now)
        if ticket in self._tickets[ingress]:  # the call was repeated
            return None

        account = self._accounts[allowance.key]
        expected = max(round(account.usual_tokens), guess)
        expected = min(expected, allowance.tokens or 0)
        refusals = self._refusals(allowance, expected, now)
        if refusals:
            return max(refusals, key=lambda refusal: refusal.wait_s)

        token_charge = account.tokens.charge(expected, now)
        request_charge = account.requests.charge(1, now)
        self._hold(ingress, ticket, _Ticket(allowance, token_charge, request_charge))
        return None

    def reserve(self, ingress: str, ticket: int, demand: TokenDemand, now: float) -> LimitRefusal | None:
        """Reserve what a request may use. It is never refused for its size while the key has no other reservation."""
        held = self._tickets[ingress].get(ticket)
        if held is None or held.choices:  # it has ended, or has reserved already
            return None
        limit = held.allowance.tokens
        if not limit:
            return None

        account = self._accounts[held.allowance.key]
        most_tokens = demand.prompt_tokens + demand.choices * account.output_to_reserve(demand)
        beyond_charge = max(most_tokens - held.token_charge.amount, 0)
        burst = account.tokens.total(now) + account.reserved + beyond_charge
        if account.reservations and burst > _BURST_FACTOR * limit:
            self.withdraw(ingress, ticket, now)
            return LimitRefusal("tokens_per_minute", limit, wait_s=1, is_reserved=True)

        held.choices = demand.choices
        held.reserved = beyond_charge
        held.most_output = demand.most_output
        account.reservations += 1
        account.reserved += beyond_charge
        return None

    def withdraw(self, ingress: str, ticket: int, now: float) -> None:
        """End a request that a limit has refused after all, so that it costs nothing."""
        held = self._tickets[ingress].get(ticket)
        if held and held.request_charge:
            self._accounts[held.allowance.key].requests.correct(held.request_charge, 0, now)
        self.settle(ingress, ticket, 0, now)

    def settle(self, ingress: str, ticket: int, tokens: int, now: float, output_tokens: int = 0) -> None:
        """End a request, and charge what it has really used."""
        held = self._tickets[ingress].pop(ticket, None)
        if held is None:
            return
        self._release(held)

        account = self._accounts[held.allowance.key]
        account.tokens.correct(held.token_charge, tokens, now)
        if held.allowance.tokens:
            account.paid_at = max(account.paid_at, now) + MINUTE_S * tokens / held.allowance.tokens

        if tokens:
            account.usual_tokens = _moving_average(account.usual_tokens, tokens)
        if held.tells_usual_output(output_tokens):
            account.usual_output = _moving_average(account.usual_output, output_tokens / held.choices)

    def report(self, ingress: str, held: dict[int, Allowance | None], now: float) -> None:
        """Take an ingress's sign of life, and repair what lost calls have left.

        `held` has its running requests by ticket. One that still awaits its answer has None.
        """
        self._hear(ingress, now)
        known = self._tickets[ingress]
        for ticket in known.keys() - held.keys():
            self.settle(ingress, ticket, known[ticket].token_charge.amount, now)
        for ticket, allowance in held.items():
            if allowance and ticket not in known:
                charge = self._accounts[allowance.key].tokens.charge(0, now)
                self._hold(ingress, ticket, _Ticket(allowance, charge))

    def open_requests(self) -> int:
        return sum(account.open_requests for account in self._accounts.values())

    def _refusals(self, allowance: Allowance, expected: int, now: float) -> list[LimitRefusal]:
        """Return a refusal for each limit that has no room for one more request."""
        account = self._accounts[allowance.key]
        refusals = []
        if allowance.requests:
            wait_s = account.requests.wait_s(allowance.requests - 1, now)
            refusals.append(LimitRefusal("requests_per_minute", allowance.requests, math.ceil(wait_s)))
        if allowance.tokens:
            wait_s = account.wait_for_tokens_s(allowance.tokens, expected, now)
            refusals.append(LimitRefusal("tokens_per_minute", allowance.tokens, math.ceil(wait_s)))
        if allowance.concurrent and account.open_requests >= allowance.concurrent:
            refusals.append(LimitRefusal("concurrent_requests", allowance.concurrent, wait_s=1))
        return [refusal for refusal in refusals if refusal.wait_s > 0]

    def _hold(self, ingress: str, ticket: int, held: _Ticket) -> None:
        self._tickets[ingress][ticket] = held
        self._accounts[held.allowance.key].open_requests += 1

    def _release(self, held: _Ticket) -> None:
        account = self._accounts[held.allowance.key]
        account.open_requests -= 1
        if held.choices:
            account.reservations -= 1
            account.reserved -= held.reserved

    def _hear(self, ingress: str, now: float) -> None:
        """Note that an ingress is alive, and release the requests of any that has fallen silent."""
        self._heard_at[ingress] = now
        silent = [other for other, heard_at in self._heard_at.items() if now - heard_at > SILENCE_S]
        for dead in silent:
            del self._heard_at[dead]
            for held in self._tickets.pop(dead, {}).values():
                self._release(held)


def _moving_average(average: float, newest: float) -> float:
    """Return the average with one more value in it. An average of 0 has had none yet."""
    if not average:
        return newest
    return average + _NEWEST_WEIGHT * (newest - average)
