"""This module offers renaming and repair as plain calls on bytes, for programs that bring their own upstream."""

import time
import uuid
from typing import Literal, get_args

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
    named = get_args(RelayProtocol)
    formats = {
        operation.name: operation.relay for operation in operations() if operation.relay and operation.name in named
    }
    if protocol not in formats:
        raise ValueError(f"`protocol` should be one of {', '.join(formats)}.")
    return formats[protocol]


class AliasRewriter:
    """A rewriter renames the model in one stream or JSON body. All else passes, even what is broken."""

    def __init__(self, protocol: RelayProtocol, alias: str, *, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self._framer = Framer(max_bytes)
        self._renamer = Renamer(_format_of(protocol).model_paths, alias)

    def push(self, data: bytes) -> bytes:
        """Take the reply's next bytes, and return what to send on. Raise GatewayError past `max_bytes`."""
        self._check_size()
        frames = self._framer.push(data)
        self._check_size()
        return b"".join(map(self._renamed_event, frames))

    def finish(self) -> bytes:
        """Return what is still held back. Call this when the reply has ended."""
        rest = self._framer.rest()
        if self._framer.is_body:
            return self._renamed_json(rest)
        return self._renamed_event(Frame(rest))

    def _check_size(self) -> None:
        if self._framer.overflow:
            raise self._framer.overflow

    def _renamed_event(self, frame: Frame) -> bytes:
        if frame.data is None:
            return frame.raw
        data = self._renamed_json(frame.data)
        if data is frame.data:
            return frame.raw
        return frame.with_data(data)

    def _renamed_json(self, data: bytes) -> bytes:
        try:
            return self._renamer.in_text(data, load(data))
        except GatewayError:
            return data


class Relay:
    """A relay renames and repairs one reply. A failure comes out as the protocol's error, and sets `error`."""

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
        if created is None:
            created = int(time.time())
        reply = ReplyPlan(
            operation=protocol,
            id=id or uuid.uuid4().hex,
            created=created,
            model=alias,
            prompt_lengths=[0],
            delivery=Delivery(stream=_format_of(protocol).can_stream and stream),
        )
        plan = RelayPlan(reply, protocol, Redactor(alias), max_bytes=max_bytes, encoding_format=encoding_format)
        self._reply = RelayedReply(plan)

    @property
    def done(self) -> bool:
        """Return whether the reply is whole or has failed."""
        return self._reply.done

    @property
    def error(self) -> GatewayError | None:
        """Return why the reply failed, if it did."""
        return self._reply.error

    def push(self, data: bytes) -> bytes:
        """Take the upstream's next bytes, cut anywhere, and return what to send to the client."""
        if self.done:
            return b""
        output = self._reply.push(data)
        return output + self._reply.failure

    def finish(self) -> bytes:
        """Call this when the upstream's reply has ended. If that was cut off, it returns the protocol's error."""
        if self.done:
            return b""
        output = self._reply.finish()
        return output + self._reply.failure

    def heartbeat(self) -> bytes:
        """Return bytes that can go out between any two calls."""
        return self._reply.heartbeat()
