"""The actor that holds the ledger. It is not async, so each ingress's calls run in the order they were made."""

import time

from gateway.access.ledger import Allowance, Ledger, Refusal


class LedgerActor:
    def __init__(self) -> None:
        self._ledger = Ledger()

    def admit(self, ingress: str, ticket: int, allowance: Allowance, guess: int) -> Refusal | None:
        return self._ledger.admit(ingress, ticket, allowance, guess, time.monotonic())

    def settle(self, ingress: str, ticket: int, tokens: int) -> None:
        self._ledger.settle(ingress, ticket, tokens, time.monotonic())

    def report(self, ingress: str, held: dict[int, Allowance | None]) -> None:
        self._ledger.report(ingress, held, time.monotonic())

    def open_requests(self) -> int:
        return self._ledger.open_requests()
