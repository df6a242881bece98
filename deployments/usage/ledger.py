"""The ledger has an ingress's accounts of all budgets, and keeps them in step with the other ingresses' accounts.

Each ingress has a row in the store with its holds, and renews it twice a second in a *trade*. In that one transaction
it reads the others' holds and the usage so far, and writes its own new holds. `gateway/usage/accounts.py` has the rules
by which a hold grows and shrinks.

A row that has not been renewed for 15 seconds is deleted, and what it held comes free. An ingress that cannot reach the
store does not know whether the others can, so it stops spending before that.
"""

import asyncio
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, get_args

from sqlalchemy import Connection

from deployments.store import budget_holds, usage
from deployments.store.budget_holds import Holds
from deployments.store.store import Store
from deployments.usage.recorder import Recorder
from deployments.util.tasks import supervise
from gateway.errors import GatewayError
from gateway.usage.accounts import Account, Hold, fair_share, grown
from gateway.usage.budgets import Budget, Unit, amount_of
from gateway.usage.records import Sums, UsageRecord

ByDay = defaultdict[str, Sums]

_PERIOD_S = 0.5
_CONTENDED_PERIOD_S = 0.03
_CONTENDED_S = 5  # after an ingress has waited for a budget, none keeps credit of it in hand for this long
_STEADY_S = 3  # after an outage, other ingresses get this long to renew their holds
_TRUSTED_S = 12  # how long its holds can be counted on with no trade, which is less than a silent row lasts
_LAST_WRITE_S = 2
# Each trade writes a hold for every book. So beyond this many, a stored key has a book only while it is in use.
MOST_IDLE_BOOKS = 1000
_IDLE_S = 60


@dataclass(slots=True)
class Book:
    """A book has one key's or team's usage, and an account for each unit of its budget."""

    budget: Budget
    spent: ByDay = field(default_factory=lambda: defaultdict(Sums))  # all that this ingress knows of
    accounts: defaultdict[Unit, Account] = field(default_factory=lambda: defaultdict(Account))
    shortfalls: dict[object, Mapping[Unit, int]] = field(default_factory=dict)  # the credit that each waiter needs
    contended_until: float = 0
    used_at: float = 0

    @property
    def is_contended(self) -> bool:
        """Return whether a request waits for this budget here, or has lately waited at another ingress."""
        return bool(self.shortfalls) or self.contended_until > time.monotonic()

    @property
    def is_idle(self) -> bool:
        is_reserved = any(account.reserved for account in self.accounts.values())
        return not (is_reserved or self.is_contended) and time.monotonic() - self.used_at > _IDLE_S

    def left(self, unit: Unit) -> int:
        spent_in_period = self.budget.spent(self.spent, time.time())
        return self.budget.left(unit, spent_in_period)

    def shortfall(self, unit: Unit) -> int:
        """Return the least credit that would let a waiting request go on."""
        return min((amounts[unit] for amounts in self.shortfalls.values() if unit in amounts), default=0)

    def change_budget(self, budget: Budget) -> None:
        for unit, account in self.accounts.items():
            account.credit = 0
            if unit not in self.budget.units:  # the store has had no hold in this unit since the budget lost it
                account.owns_all = False
        self.budget = budget


class _Bid(NamedTuple):
    """This is what an ingress asks of the store for one key."""

    budget: Budget
    holds: dict[Unit, Hold]  # the least that the store must show
    shortfalls: dict[Unit, int]  # how much more a waiting request needs


class _Answer(NamedTuple):
    """This is the state of the store at the end of a trade."""

    spent: dict[str, ByDay]  # by key
    own: Holds
    others: dict[str, Holds]  # by ingress
    was_freed: bool  # whether this ingress had been taken for dead


class Ledger:
    """`Budgets` spends from the ledger's books, while a task trades with the store in the background.

    After each trade, whether it succeeded or not, `on_change` gets the names of the keys that it was for. That is
    before any credit is given back, so waiting requests have the first pick.
    """

    def __init__(self, recorder: Recorder, on_change: Callable[[set[str]], None]) -> None:
        self._recorder = recorder
        self._on_change = on_change
        self._id = uuid.uuid4().hex
        self.books: dict[str, Book] = {}  # by the id of a key or a team
        self._configured: set[str] = set()  # the books that the config has

        self._store: Store | None = None
        self.is_cut_off = False  # whether the last trade failed
        self._steady_since: float | None = None  # since when no trade has failed
        self._traded_at = 0.0  # when the last trade that succeeded began
        self._written: Holds = {}  # this ingress's holds, as of the last trade
        self._others: dict[str, Holds] = {}  # every other ingress's

        self._stale: set[str] = set()  # the keys that the next trade is for
        self._is_urgent = asyncio.Event()
        self._syncing: asyncio.Task[None] | None = None

    @property
    def may_have_been_freed(self) -> bool:
        """Tell whether other ingresses may have taken this one for dead, and be spending what it held."""
        return bool(self._others) and time.monotonic() - self._traded_at > _TRUSTED_S

    def configure(self, budgets: Mapping[str, Budget]) -> None:
        store = self._recorder.store()
        if store is not self._store:
            self._store = store
            self._forget_holds()

        # The book of a key that has lost its budget stays, since its running requests still settle there.
        for name, budget in budgets.items():
            book = self.books.setdefault(name, Book(budget))
            if book.budget != budget:
                book.change_budget(budget)

        self._configured = set(budgets)
        if self.books:
            self._start(*self.books)

    def book_of(self, name: str, budget: Budget) -> Book:
        """Return a book that is about to be used. A stored key's is opened here, and its budget never changes."""
        if name not in self.books:
            self.books[name] = Book(budget)
            self._start(name)
        book = self.books[name]
        book.used_at = time.monotonic()
        return book

    async def stop(self) -> None:
        """Free this ingress's holds, unless they stand for usage that could not be written."""
        if self._syncing is None or self._syncing.done():
            return
        with suppress(GatewayError, TimeoutError):
            async with asyncio.timeout(_LAST_WRITE_S), self._recorder.writing:  # no trade is under way in this lock
                self._syncing.cancel()
                self._forget_holds()
                has_unwritten_usage = len(self._recorder) > 0
                if self._store and not has_unwritten_usage:
                    await self._store.write(partial(budget_holds.delete, holder=self._id))
        self._syncing.cancel()  # in case the lock never came

    def add(self, record: UsageRecord) -> None:
        """Count a request that has just ended here."""
        for name in record.group.payers:
            book = self.books.get(name)
            if book:
                book.spent[record.group.day] += record.sums
                self._stale.add(name)

    def sync_soon(self, *names: str) -> None:
        self._stale.update(names)
        self._is_urgent.set()

    def _start(self, *names: str) -> None:
        self.sync_soon(*names)
        if self._syncing is None:
            self._syncing = supervise(self._keep_in_step(), "the ledger of budgets")

    def _close_idle_books(self) -> None:
        """Close books until few enough are left. The next trade frees their holds."""
        surplus = len(self.books) - len(self._configured) - MOST_IDLE_BOOKS
        if surplus <= 0 or self.is_cut_off:
            return
        in_use = self._configured | self._stale | self._recorder.unwritten().keys()
        idle = [name for name, book in self.books.items() if name not in in_use and book.is_idle]
        for name in idle[:surplus]:
            del self.books[name]
            for unit in get_args(Unit):
                self._written.pop(_account_name(name, unit), None)

    async def _keep_in_step(self) -> None:
        while True:
            self._is_urgent.clear()
            await self._sync()
            self._close_idle_books()
            await asyncio.sleep(_CONTENDED_PERIOD_S)
            if self.is_cut_off or not self._contended():
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PERIOD_S):
                        await self._is_urgent.wait()

    def _contended(self) -> set[str]:
        return {name for name, book in self.books.items() if book.is_contended}

    async def _sync(self) -> None:
        """Trade for the keys that need it, serve their waiting requests, and give back what is then to spare."""
        names = self._stale | self._contended()
        self._stale = set()
        try:
            if self._recorder.is_in_doubt:
                await self._recorder.flush()
            # With this lock, each record is counted once: as written, or as unwritten.
            async with self._recorder.writing:
                await self._trade(names)
        except GatewayError:
            self.is_cut_off = True
            self._steady_since = None
            self._stale |= names
        else:
            self.is_cut_off = False
            if self._steady_since is None:
                self._steady_since = time.monotonic()

        self._on_change(names)
        if self._others and not self.is_cut_off:
            for name in names:
                self._give_back(name)

    async def _trade(self, names: set[str]) -> None:
        store = self._store
        if store is None or self._recorder.is_in_doubt:
            raise GatewayError("The store does not have all of this ingress's usage.", 503)

        unwritten = self._recorder.unwritten()
        bids = {name: _bid_for(self.books[name], unwritten[name]) for name in names}
        is_steady = self._steady_since is not None and time.monotonic() - self._steady_since > _STEADY_S
        began_at = time.monotonic()
        answer = await store.write(partial(self._trade_in_store, bids=bids, frees_silent=is_steady))
        if store is not self._store:  # the config has named another store meanwhile
            return

        self._traded_at = began_at
        if answer.was_freed:
            # Other ingresses may have taken all that this one held, so it starts again from nothing.
            self._forget_holds()
            self._written = dict.fromkeys(answer.own, Hold())
            return

        self._written = answer.own
        self._note_others(answer.others)
        unwritten = self._recorder.unwritten()  # more requests may have ended during the transaction
        for name, bid in bids.items():
            self._update_book(name, bid, answer, unwritten[name])

    def _trade_in_store(self, connection: Connection, bids: dict[str, _Bid], frees_silent: bool) -> _Answer:
        """Run a trade's transaction. This runs in one of the store's threads."""
        others = budget_holds.of_others(connection, self._id, frees_silent)
        was_freed = bool(self._written) and not budget_holds.exists(connection, self._id)
        now = time.time()
        spent = {}
        if bids:
            spent = usage.recent_days(connection, bids.keys(), now)

        own = dict(self._written)
        for name, bid in bids.items():
            spent_in_period = bid.budget.spent(spent[name], now)
            for unit in get_args(Unit):
                account = _account_name(name, unit)
                if unit not in bid.holds:
                    # A hold in a unit that the budget has lost might be marked as waiting for ever.
                    own.pop(account, None)
                    continue
                unspent = bid.budget.left(unit, spent_in_period)
                own[account] = grown(bid.holds[unit], _holds_on(account, others), unspent, bid.shortfalls[unit])

        budget_holds.put(connection, self._id, own)
        return _Answer(spent, own, others, was_freed)

    def _update_book(self, name: str, bid: _Bid, answer: _Answer, unwritten: ByDay) -> None:
        book = self.books[name]
        book.spent = answer.spent[name]
        for day, sums in unwritten.items():
            book.spent[day] += sums

        for unit, before in bid.holds.items():
            if before.is_waiting:  # the store must also learn when it no longer waits
                self._stale.add(name)
            account = _account_name(name, unit)
            held_by_others = sum(hold.amount for hold in _holds_on(account, answer.others))
            book.accounts[unit].take(before, after=answer.own[account], free=book.left(unit) - held_by_others)

    def _note_others(self, others: dict[str, Holds]) -> None:
        """Note the keys that other ingresses have made stale or contended.

        An idle key's hold is looked at again only when another ingress has come, gone, or changed its own.
        """
        if others.keys() != self._others.keys():
            self.sync_soon(*self.books)
        for ingress, holds in others.items():
            holds_before = self._others.get(ingress, {})
            for account, hold in holds.items():
                name = _key_of(account)
                if name not in self.books:
                    continue
                if hold.is_waiting:
                    self.books[name].contended_until = time.monotonic() + _CONTENDED_S
                elif hold != holds_before.get(account):
                    self._stale.add(name)
        self._others = others

    def _give_back(self, name: str) -> None:
        """Give back the credit that other ingresses may need. The store learns of it in the next trade."""
        book = self.books[name]
        is_contended = book.is_contended
        for unit in book.budget.units:
            left = book.left(unit)
            kept = 0 if is_contended else fair_share(left, ingresses=len(self._others) + 1)
            has_shrunk = book.accounts[unit].give_back(left, kept)
            if has_shrunk:
                self._stale.add(name)

        if book.contended_until and not is_contended:
            # The contention is over, so the next trade takes a fair share again.
            book.contended_until = 0
            self._stale.add(name)

    def _forget_holds(self) -> None:
        self._written = {}
        self._others = {}
        for book in self.books.values():
            book.spent.clear()
            for account in book.accounts.values():
                account.credit = 0
                account.owns_all = False
        self.sync_soon(*self.books)


def _bid_for(book: Book, unwritten: ByDay) -> _Bid:
    all_unwritten = sum(unwritten.values(), Sums())
    holds = {}
    shortfalls = {}
    for unit in book.budget.units:
        account = book.accounts[unit]
        holds[unit] = account.hold(amount_of(all_unwritten, unit), is_waiting=bool(book.shortfalls))
        shortfalls[unit] = book.shortfall(unit) - max(account.credit, 0)
    return _Bid(book.budget, holds, shortfalls)


def _account_name(key: str, unit: Unit) -> str:
    return f"{key} {unit}"


def _key_of(account: str) -> str:
    return account.rpartition(" ")[0]


def _holds_on(account: str, others: Mapping[str, Holds]) -> list[Hold]:
    """Return each other ingress's hold on an account."""
    return [holds.get(account, Hold()) for holds in others.values()]
