"""Rewriting and repair as plain calls on bytes."""

import time
import uuid
from typing import Literal

from gateway.conversation import Delivery, ReplyPlan
from gateway.errors import GatewayError
from gateway.protocols import operations
from gateway.protocols.upstream.format import RelayFormat
from gateway.protocols.upstream.plan import DEFAULT_MAX_BYTES, RelayPlan
from gateway.protocols.upstream.redaction import Redactor
from gateway.relay.renaming import Renamer
from gateway.relay.reply import RelayedReply
from gateway.sse.framing import Frame, Framer
from gateway.sse.payloads import load

RelayProtocol = Literal[
    "chat", "completions", "responses", "anthropic", "gemini", "images", "image_edits", "embeddings", "rerank"
]


def _format_of(protocol: str) -> RelayFormat:
    formats = {each.name: each.relay for each in operations() if each.relay}
    if protocol not in formats:
        raise ValueError(f"`protocol` should be one of {', '.join(formats)}.")
    return formats[protocol]


class AliasRewriter:
    """Renames the model in one reply, a stream or a JSON body. All else passes, even what is broken."""

    def __init__(self, protocol: RelayProtocol, alias: str, *, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self._framer = Framer(max_bytes)
        self._renamer = Renamer(_format_of(protocol).model_paths, alias)

    def push(self, data: bytes) -> bytes:
        """Raises GatewayError past `max_bytes`."""
        frames = [] if self._framer.overflow else self._framer.push(data)
        if self._framer.overflow:
            raise self._framer.overflow
        return b"".join(map(self._event, frames))

    def finish(self) -> bytes:
        """Call it when the reply has ended. Returns what was still held back."""
        rest = self._framer.rest()
        return self._json(rest) if self._framer.is_body else self._event(Frame(rest))

    def _event(self, frame: Frame) -> bytes:
        if frame.data is None or (data := self._json(frame.data)) is frame.data:
            return frame.raw
        return frame.with_data(data)

    def _json(self, data: bytes) -> bytes:
        try:
            return self._renamer.in_text(data, load(data))
        except GatewayError:
            return data


class Relay:
    """Renames and repairs one reply. A failure comes out as the protocol's error, and sets `error`."""

    def __init__(
        self,
        protocol: RelayProtocol,
        alias: str,
        *,
        stream: bool = True,
        encoding_format: Literal["float", "base64"] = "float",
        max_bytes: int = DEFAULT_MAX_BYTES,
        id: str | None = None,
        created: int | None = None,
    ) -> None:
        reply = ReplyPlan(
            operation=protocol,
            id=id or uuid.uuid4().hex,
            created=int(time.time()) if created is None else created,
            model=alias,
            prompt_lengths=[0],
            delivery=Delivery(stream=_format_of(protocol).can_stream and stream),
        )
        self._reply = RelayedReply(
            RelayPlan(reply, protocol, Redactor(alias), max_bytes=max_bytes, encoding_format=encoding_format)
        )

    @property
    def done(self) -> bool:
        """True once the reply is whole or has failed."""
        return self._reply.done

    @property
    def error(self) -> GatewayError | None:
        """Why the reply failed, if it did."""
        return self._reply.error

    def push(self, data: bytes) -> bytes:
        """Takes the upstream's next bytes, cut anywhere, and returns what to send to the client."""
        return b"" if self.done else self._reply.push(data) + self._reply.failure

    def finish(self) -> bytes:
        """Call it when the upstream's reply has ended. If that was cut off, it returns the protocol's error."""
        return b"" if self.done else self._reply.finish() + self._reply.failure

    def heartbeat(self) -> bytes:
        """Bytes that can go out between any two calls."""
        return self._reply.heartbeat()
