"""All that the relay must know of a request."""

from msgspec import Struct

from gateway.conversation import ReplyPlan, Tool
from gateway.relay.disguise import Disguise

DEFAULT_MAX_BYTES = 64 << 20


class RelayPlan(Struct, frozen=True):
    reply: ReplyPlan  # the client's side
    dialect: str  # what the upstream sends
    disguise: Disguise
    translates: bool = False
    max_bytes: int = DEFAULT_MAX_BYTES  # of an event or a body
    tools: list[Tool] = []  # without their schemas
    used_call_ids: list[str] = []
    encoding_format: str = "float"
    previous_response_id: str | None = None  # if the gateway's store has stood in for the upstream's
