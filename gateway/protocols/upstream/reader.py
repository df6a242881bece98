"""Reads an upstream's events into the events that are common to all protocols."""

from abc import ABC, abstractmethod

from gateway.conversation import Json
from gateway.errors import Blame, GatewayError
from gateway.protocols.upstream.ordering import OrderedReply


class Reader(ABC):
    def __init__(self, reply: OrderedReply) -> None:
        self._reply = reply

    @abstractmethod
    def take(self, event: Json) -> None:
        """Tells `self._reply` what one repaired event of the upstream says."""


def ended_badly(reason: str) -> GatewayError:
    message = f"The upstream ended its reply with the reason {reason[:64]!a}."
    return GatewayError(message, 502, "upstream_bad_finish", blame=Blame.OUTPUT)
