"""This module defines every message that passes between our processes.

Fields travel by position, and a replica may run another release. So add a field to a replica's message only at the
end, and with a default. Any other change to such a message must raise FRAME_VERSION.
"""

from typing import Any

from msgspec import Struct

from gateway.captures.capture import Transcript
from gateway.conversation import Constraint, Image, ReplyPlan, Sampling, ThinkingBudget
from gateway.errors import Blame, GatewayError, Retry
from gateway.events import EngineChunk, Usage
from gateway.protocols.upstream.plan import RelayPlan

FRAME_VERSION = 1
# A call with this priority may use only spare capacity.
BATCH_PRIORITY = 2**53
# A replica is given more batch calls than it has slots for. The rest wait there, so that a free slot is filled at once.
BATCH_PLACES_PER_SLOT = 1.25


class _Plain(Struct, array_like=True, gc=False):
    """A message of this kind carries no type name, because its receiver knows what to expect."""


class _Tagged(_Plain, tag=True):
    """A message of this kind starts with its type's name, because it shares a channel with other types."""


class Fault(_Plain):
    """A fault carries a GatewayError from one process to another."""

    message: str
    status: int
    code: str | None
    param: str | None
    retry_after_s: int | None
    blame: Blame | None = None
    retry: Retry = Retry.NO
    own_fields: dict[str, Any] | None = None

    @classmethod
    def of(cls, error: GatewayError) -> "Fault":
        return cls(
            message=error.message,
            status=error.status,
            code=error.code,
            param=error.param,
            retry_after_s=error.retry_after_s,
            blame=error.blame,
            retry=error.retry,
            own_fields=error.own_fields or None,
        )

    def error(self) -> GatewayError:
        return GatewayError(
            message=self.message,
            status=self.status,
            code=self.code,
            param=self.param,
            retry_after_s=self.retry_after_s,
            blame=self.blame,
            retry=self.retry,
            own_fields=self.own_fields,
        )


# Ingress to replica, in the handle call


class AdapterAddress(Struct, array_like=True, frozen=True):
    """This tells a replica where to send its tokens, and the secret that it must greet with."""

    host: str
    port: int
    secret: str


class Job(_Plain):
    """A job asks a replica to generate the tokens of one stream."""

    adapter: AdapterAddress
    stream: int
    attempt: int
    prompts: list[list[int]]
    input_param: str
    n: int
    sampling: Sampling
    constraint: Constraint | None
    cache_salt: str | None
    reasoning_switches: dict[str, Any] | None = None  # given if the constraint must wait for the reasoning's end
    made: list[list[int] | None] | None = None  # each choice's tokens from earlier attempts; None if it has finished
    lora: str | None = None  # written as SOURCE@VERSION
    images: list[Image] = []  # a job with images has only one prompt
    priority: int = 0
    grammar_token_s: float = 0.02
    lark: str | None = None  # the constraint for llguidance, if that is its backend
    thinking_budget: ThinkingBudget | None = None
    returns_prompt: bool = False
    key: str | None = None  # the name under which it waits its turn, if there are other keys to be fair to


# Decoder to prefiller, in the handle call


class PrefillJob(_Plain):
    """A prefill job asks a replica of the prefill pool to read a prompt for the replica that will answer it."""

    id: str
    prompt: list[int]
    cache_salt: str | None
    lora: str | None


# Replica to adapter


class Hello(_Plain):
    """A replica sends this first on a new connection."""

    secret: str
    version: int
    model: str
    fingerprint: str  # a hash of the tokenizer's vocabulary


class Entry(_Plain):
    """An entry holds one choice's new tokens, or its stream's fault.

    An entry with neither says that the replica has taken the job.
    """

    stream: int
    attempt: int
    offset: int  # how many tokens of this choice came before
    chunk: EngineChunk | None
    fault: Fault | None = None
    prompt_length: int = 0  # the prompt's length once its images are tokens
    prompt: list[int] | None = None  # that same prompt, if the job asks for it


# A replica sends one such frame after each engine step.
Step = list[Entry]


# Adapter to replica


class Welcome(_Plain):
    """The adapter answers a Hello with this. If it has a refusal, the adapter then closes the connection."""

    refusal: str | None = None


class Stop(_Plain):
    """This tells a replica to stop generating tokens that nobody wants."""

    stream: int
    attempt: int
    choice: int | None  # None for all of them


# Ingress to adapter


class Replay(_Plain):
    """A replay holds what a lost adapter had done with a stream.

    The same inputs give the same bytes, so another adapter can do it all again and then go on.
    """

    inputs: list[bytes]  # an upstream's bytes, or encoded Entries
    beats: list[int]  # for each heartbeat, how many inputs came before it
    sent_bytes: int  # how many bytes the client has already
    attempt: int
    moves: int = 0  # how many of the attempts were planned


class Open(_Tagged):
    """This starts a stream. With `relay`, its input is an upstream's bytes. Without, it is a replica's tokens."""

    stream: int
    model: str  # an upstream's name, or an AdapterModel's id
    plan: ReplyPlan
    heartbeat_s: float | None
    quiet_s: float = 0  # how long the client has heard nothing already
    holds_opening: bool = False  # keep the opening events back until there is output, since a fallback may take over
    relay: RelayPlan | None = None
    failovers: int = 0  # how many times the stream may move to another replica
    replay: Replay | None = None


class Feed(_Tagged):
    """A feed holds the bytes that upstreams have sent, each piece with its stream."""

    pieces: list[tuple[int, bytes]]


class CallEnded(_Tagged):
    """The ingress's call to the replica or the upstream has returned, or has failed with `fault`."""

    stream: int
    fault: Fault | None
    attempt: int = 0


class Abort(_Tagged):
    """This ends a stream now. If it has no fault, the client has left and wants nothing more."""

    stream: int
    fault: Fault | None = None
    only_if_waiting: int | None = None  # abort only if this attempt still waits for its first token


class Ping(_Tagged):
    """This asks the adapter for a frame, as a sign of life."""


Command = Open | Feed | CallEnded | Abort | Ping


# Adapter to ingress


class Ended(_Plain):
    """The stream is over, and `data` is the last of its bytes."""

    stream: int
    data: bytes
    fault: Fault | None
    had_output: bool = True  # whether it had more than opening events and heartbeats


class Resume(_Plain):
    """The stream has lost its replica. It waits for a new call with this `attempt` and `made` in its Job."""

    stream: int
    attempt: int
    made: list[list[int] | None]
    is_replayed: bool = False  # whether it lost its adapter, and not its replica
    is_planned: bool = False  # whether its replica has sent it away, which uses up none of its failovers
    cause: str = ""


class StreamStats(_Plain):
    """The adapter sends this once for every stream, however it ended. Times are on the node's monotonic clock."""

    stream: int
    usage: Usage | None = None
    started_at: float | None = None  # when the engine began on it
    first_token_at: float | None = None
    failovers: int = 0
    repairs: int = 0
    events: int = 0  # how many the upstream sent
    is_estimate: bool = False  # whether the usage is estimated, since the upstream gave none
    transcript: Transcript | None = None


class Progress(_Plain):
    """This says how far an open stream has come, for the status report."""

    tokens: int
    first_token_at: float | None


class Ready(_Plain):
    """The adapter sends the ingress only this message. The ingress reads its fields in the order below."""

    taken: list[tuple[int, bytes]] = []  # (stream, an encoded Entry), which the ingress keeps for a Replay
    beats: list[tuple[int, int]] = []  # (stream, how many inputs came before a heartbeat), also for a Replay
    output: list[tuple[int, bytes]] = []  # (stream, bytes for its client)
    ended: list[Ended] = []
    flowing: list[int] = []  # the streams whose attempt has just had its first token
    lost: list[Resume] = []
    stats: list[StreamStats] = []
    fed_bytes: int = 0  # how many bytes of Feeds the adapter has worked through since its last frame
