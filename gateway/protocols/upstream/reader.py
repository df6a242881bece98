"""What every reader is."""

from abc import ABC, abstractmethod

from gateway.conversation import Json
from gateway.errors import GatewayError
from gateway.protocols.upstream.ordering import OrderedReply

BAD_FINISH = "upstream_bad_finish"  # one reply went wrong, which says nothing of the upstream's health


class Reader(ABC):
    def __init__(self, reply: OrderedReply) -> None:
        self._reply = reply

    @abstractmethod
    def take(self, event: Json) -> None: ...


def ended_badly(reason: str) -> GatewayError:
    return GatewayError(f"The upstream ended its reply with the reason {reason[:64]!a}.", 502, BAD_FINISH)
