"""A bill is one request's part in the usage and budgets of its key and its team."""

from deployments.usage.budgets import Budgets, Reservation
from gateway.access.keys import Key
from gateway.usage.claims import Claim
from gateway.usage.prices import Price
from gateway.usage.records import Sums, UsageRecord


class Bill:
    """A bill is settled once: when its request has ended, and any work that has put it off has decided."""

    def __init__(self, budgets: Budgets, key: Key) -> None:
        self._budgets = budgets
        self._reservations = [Reservation(holder) for holder in key.holders]
        self._records: list[UsageRecord] = []
        self._has_ended = False
        self._is_put_off = False
        self._is_waived = False
        self._is_settled = False

    async def reserve(self, claim: Claim, price: Price | None, used: Sums, is_batch: bool) -> int:
        """Return the output limit that the budgets allow. `used` is what the request's earlier model calls took."""
        for reservation in self._reservations:
            if reservation.holder.budget:
                limit = await self._budgets.reserve(reservation, claim, price or Price(), used, is_batch)
                if limit < claim.most:
                    claim = claim._replace(most=limit, has_limit=True)
        return claim.most

    def end(self, records: list[UsageRecord]) -> None:
        """Note that the request has ended. One that has run no model has no record."""
        self._records = records
        self._has_ended = True
        self._settle()

    def put_off(self) -> None:
        """Keep the bill open until `charge` or `waive`, since work that is done again must be billed only once."""
        self._is_put_off = True

    @property
    def is_put_off(self) -> bool:
        return self._is_put_off

    def free_reservation(self) -> None:
        """Give back what a request that has failed had reserved, while its bill stays open."""
        self._budgets.settle(self._reservations, [])

    def charge(self) -> None:
        self._is_put_off = False
        self._settle()

    def waive(self) -> None:
        self._is_put_off = False
        self._is_waived = True
        self._settle()

    def decide(self, is_due: bool) -> None:
        if is_due:
            self.charge()
        else:
            self.waive()

    def _settle(self) -> None:
        if self._is_settled or self._is_put_off or not self._has_ended:
            return
        self._is_settled = True
        records = [] if self._is_waived else self._records
        self._budgets.settle(self._reservations, records)
