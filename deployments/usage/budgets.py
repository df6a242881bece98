"""`Budgets` keeps keys and teams to their budgets.

A request reserves the most that it may use, and returns the rest at its end. One that cannot reserve enough waits until
another request ends, or until the ledger has got more credit from the store.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from deployments.store.store import STORE_UNAVAILABLE
from deployments.usage.ledger import MOST_IDLE_BOOKS, Book, Ledger
from deployments.usage.recorder import Recorder
from gateway.access.keys import Holder, Key
from gateway.errors import Blame, GatewayError, unavailable
from gateway.usage.accounts import AMPLE_OUTPUT, Need
from gateway.usage.budgets import Budget, Unit, amount_of
from gateway.usage.claims import Claim
from gateway.usage.prices import Price
from gateway.usage.records import Sums, UsageRecord

_WAIT_S = 20  # longer than a dead ingress's holds last


@dataclass(slots=True, eq=False)
class Reservation:
    """This is what one request has taken of its key's budget, or of its team's."""

    holder: Holder
    amounts: defaultdict[Unit, int] = field(default_factory=lambda: defaultdict(int))
    has_ended: bool = False


@dataclass(slots=True, eq=False)
class _Waiter:
    """This is a request that has asked for its output limit, and has no answer yet."""

    reservation: Reservation
    claim: Claim
    price: Price
    is_batch: bool
    limit: asyncio.Future[int]

    def needs(self, budget: Budget) -> dict[Unit, Need]:
        """Return what the request needs in each unit of the budget, which may change while it waits."""
        needs = {}
        for unit in budget.units:
            need = self.claim.need(unit, self.price, self.is_batch)
            if need is not None:
                needs[unit] = need
        return needs


class Budgets:
    """Each ingress replica has one of these, and every request's Bill calls it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._ledger = Ledger(recorder, on_change=self._serve_all)
        self._waiters: dict[str, list[_Waiter]] = {}  # by key, the oldest first

    def configure(self, holders: Iterable[Holder]) -> None:
        self._ledger.configure({holder.id: holder.budget for holder in holders if holder.budget})

    def expect(self, key: Key) -> None:
        """Get credit for a stored key ahead of its first request, by which time the store may be down."""
        if key.budget and len(self._ledger.books) < MOST_IDLE_BOOKS:
            self._ledger.book_of(key.id, key.budget)

    async def stop(self) -> None:
        await self._ledger.stop()

    def admit(self, key: Key) -> None:
        """Refuse a key that has no tokens left. A spent `cost` is noticed later, since some models cost nothing."""
        for holder in key.holders:
            if holder.budget:
                book = self._ledger.book_of(holder.id, holder.budget)
                if book.budget.tokens is not None and book.left("tokens") <= 0:
                    raise book.budget.refusal(holder.label, "tokens", 0, time.time())

    async def reserve(self, reservation: Reservation, claim: Claim, price: Price, used: Sums, is_batch: bool) -> int:
        """Reserve for one call of a model, and return the output limit that the budget allows.

        This takes the place of what the request has reserved before, except for what it has `used` of that.
        """
        holder = reservation.holder
        assert holder.budget, "only a budget is reserved from"
        book = self._ledger.book_of(holder.id, holder.budget)
        self._resize(reservation, {unit: amount_of(used, unit) for unit in book.budget.units})

        waiter = _Waiter(reservation, claim, price, is_batch, asyncio.get_running_loop().create_future())
        # While the store is down, asking it would bring no more credit.
        self._try(book, waiter, has_asked_store=self._ledger.is_cut_off)
        if not waiter.limit.done():
            await self._wait(book, waiter)
        return waiter.limit.result()

    def settle(self, reservations: list[Reservation], records: list[UsageRecord]) -> None:
        """End a request's reservations. With no `records`, it is not billed."""
        used = Sums()
        for record in records:
            used += record.sums
            self._recorder.add(record, is_urgent=any(name in self._ledger.books for name in record.group.payers))
            self._ledger.add(record)
        for reservation in reservations:
            self._release(reservation, used)

    def _release(self, reservation: Reservation, used: Sums) -> None:
        reservation.has_ended = True
        book = self._ledger.books.get(reservation.holder.id)
        if book is None:
            return
        # The budget's units may have changed since the request reserved.
        for unit in {*book.budget.units, *reservation.amounts}:
            reserved = reservation.amounts.pop(unit, 0)
            book.accounts[unit].release(reserved, amount_of(used, unit))
        self._serve(reservation.holder.id)

    def accounts_in_use(self) -> int:
        """Count the accounts that have a reservation."""
        count = 0
        for book in self._ledger.books.values():
            count += len([account for account in book.accounts.values() if account.reserved])
        return count

    def _resize(self, reservation: Reservation, amounts: dict[Unit, int]) -> None:
        accounts = self._ledger.books[reservation.holder.id].accounts
        for unit, amount in amounts.items():
            accounts[unit].reserve(amount - reservation.amounts[unit])
            reservation.amounts[unit] = amount

    async def _wait(self, book: Book, waiter: _Waiter) -> None:
        """Wait until `_serve` has answered the request, or raise an error that SDKs retry."""
        name = waiter.reservation.holder.id
        self._waiters.setdefault(name, []).append(waiter)
        self._ledger.sync_soon(name)
        try:
            await asyncio.wait([waiter.limit], timeout=_WAIT_S)
        finally:
            book.shortfalls.pop(waiter, None)
            self._waiters[name].remove(waiter)
            if not self._waiters[name]:
                del self._waiters[name]

        if not waiter.limit.done():
            message = (
                f"The rest of the budget of the {waiter.reservation.holder.label} is reserved by its running requests."
            )
            raise GatewayError(f"{message} Try again when one has ended.", 429, "rate_limit_exceeded", retry_after_s=5)

    def _serve_all(self, asked_for: set[str]) -> None:
        for name in self._waiters:
            self._serve(name, has_asked_store=name in asked_for)

    def _serve(self, name: str, has_asked_store: bool = False) -> None:
        """Try again for each of a key's waiting requests."""
        for waiter in self._waiters.get(name, ()):
            if not waiter.limit.done() and not waiter.reservation.has_ended:
                self._try(self._ledger.books[name], waiter, has_asked_store)

    def _try(self, book: Book, waiter: _Waiter, has_asked_store: bool) -> None:
        """Give the request its limit or its error, or else note how much credit it lacks."""
        book.shortfalls.pop(waiter, None)
        needs = waiter.needs(book.budget)
        if not needs:  # the request is free
            waiter.limit.set_result(waiter.claim.most)
            return

        try:
            limit = self._limit_for(book, waiter, needs, has_asked_store)
        except GatewayError as error:
            waiter.limit.set_exception(error)
            return
        if limit is None:
            return

        reserved = waiter.reservation.amounts
        self._resize(waiter.reservation, {unit: reserved[unit] + need.amount(limit) for unit, need in needs.items()})
        waiter.limit.set_result(limit)

    def _limit_for(self, book: Book, waiter: _Waiter, needs: dict[Unit, Need], has_asked_store: bool) -> int | None:
        """Return the request's output limit, or else note its shortfall and return None.

        A reply is not cut short only because others have reserved more than they will use. It waits for them.
        """
        wanted = _wanted_limit(book, waiter.reservation, needs)
        if self._ledger.may_have_been_freed:
            raise _cannot_be_checked(waiter.reservation.holder)
        possible = min(book.accounts[unit].limit_now(need, book.left(unit)) for unit, need in needs.items())
        if possible >= wanted:
            return wanted

        # An ample limit is good enough, once the store can give no more.
        least = max(need.least for need in needs.values())
        enough = min(wanted, max(AMPLE_OUTPUT, least))
        owns_all = all(book.accounts[unit].owns_all for unit in needs)
        if possible >= enough and (has_asked_store or owns_all):
            return possible

        if has_asked_store and self._ledger.is_cut_off and not owns_all:
            raise _cannot_be_checked(waiter.reservation.holder)
        book.shortfalls[waiter] = {unit: need.amount(enough) + 1 for unit, need in needs.items()}
        return None


def _cannot_be_checked(holder: Holder) -> GatewayError:
    message = f"The budget of the {holder.label} cannot be checked, since the store is down."
    return unavailable(message, STORE_UNAVAILABLE, Blame.GATEWAY)


def _wanted_limit(book: Book, reservation: Reservation, needs: dict[Unit, Need]) -> int:
    """Return the output limit that a request should get, or raise if the budget is too small for it."""
    limits = []
    for unit, need in needs.items():
        left = book.left(unit) - reservation.amounts[unit]
        limit = need.wanted_limit(left, book.accounts[unit].reserved - reservation.amounts[unit])
        if limit < need.least:
            raise book.budget.refusal(reservation.holder.label, unit, left, time.time())
        limits.append(limit)
    return min(limits)
