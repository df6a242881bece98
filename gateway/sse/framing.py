"""Cuts an upstream's bytes into server-sent events, and keeps every byte of them."""

import codecs
import re

from gateway.errors import GatewayError

# A blank line. Only after CRLF does a CR wait to see whether an LF follows.
_EVENT_END = re.compile(rb"\n\n|\r\r|(?<!\r)\n\r|\r\n\r(?:\n|(?=[^\n]))")
_LINE_END = re.compile(rb"\r\n|\n|\r")
_FIRST_BYTE = re.compile(rb"\S")


def too_large(what: str, limit: int) -> GatewayError:
    return GatewayError(f"The upstream sent {what} of more than {limit} bytes.", 502, "upstream_too_large")


class Frame:
    """One event, with the blank line that ends it. `data` is None if it has no such field."""

    __slots__ = ("data", "name", "raw")

    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        self.name = b""
        values = []
        for line in raw.splitlines():
            if line.startswith(b"data:"):
                values.append(line[5:].removeprefix(b" "))
            elif line.startswith(b"event:"):
                self.name = line[6:].strip()
            elif line == b"data":
                values.append(b"")
        self.data = b"\n".join(values) if values else None

    @property
    def line_end(self) -> bytes:
        found = _LINE_END.search(self.raw.lstrip(b"\r\n"))
        return found[0] if found else b"\n"

    def with_data(self, data: bytes) -> bytes:
        """`data` has no more lines than the frame's own. Each goes where its old one was."""
        if self.data and self.raw.count(self.data) == 1 and b"\n" not in self.data:
            return self.raw.replace(self.data, data)
        values, lines = data.split(b"\n")[::-1], []
        for line in self.raw.splitlines(keepends=True):
            bare = line.rstrip(b"\r\n")
            if not (bare.startswith(b"data:") or bare == b"data"):
                lines.append(line)
            elif values:
                lead = b"data: " if bare.startswith(b"data: ") else b"data:" if bare != b"data" or values[-1] else bare
                lines.append(lead + values.pop() + line[len(bare) :])
        return b"".join(lines)

    def terminated(self) -> "Frame":
        """Clients drop a last event that has no blank line."""
        return Frame(self.raw.rstrip(b"\r\n") + 2 * self.line_end)


class Framer:
    """Upstreams mislabel their replies, so the first byte tells a JSON body from a stream."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._buffer = bytearray()
        self._is_at_start = True
        self.is_body: bool | None = None
        self.overflow: GatewayError | None = None  # set after the frames that came before it

    def push(self, data: bytes) -> list[Frame]:
        return [*map(Frame, self.cut(data))]

    def cut(self, data: bytes) -> list[bytes]:
        """The events that are now whole, unparsed."""
        if self.is_body is False and not self._buffer and b"\r" not in data and len(data) <= self._max_bytes:
            *events, rest = data.split(b"\n\n")
            self._buffer += rest
            return [event + b"\n\n" for event in events]
        searched = max(len(self._buffer) - 3, 0)
        self._buffer += data
        if self.is_body is None:
            self._sniff(searched)
            searched = 0
        events = self._cut_buffer(searched) if self.is_body is False else []
        if len(self._buffer) > self._max_bytes:
            self.overflow = too_large("a body" if self.is_body else "an event", self._max_bytes)
            self._buffer.clear()
        return events

    def rest(self) -> bytes:
        """At the end: the whole body, or a last event that had no blank line."""
        rest, self._buffer = bytes(self._buffer), bytearray()
        return rest

    def _sniff(self, start: int) -> None:
        if self._is_at_start and codecs.BOM_UTF8.startswith(self._buffer[:3]):
            if len(self._buffer) < 3:
                return
            del self._buffer[:3]
        self._is_at_start = False
        if first := _FIRST_BYTE.search(self._buffer, start):
            self.is_body = first[0] in b"{[<"

    def _cut_buffer(self, searched: int) -> list[bytes]:
        events, start = [], 0
        for end in [found.end() for found in _EVENT_END.finditer(self._buffer, searched)]:
            if end - start > self._max_bytes:
                break
            events.append(bytes(self._buffer[start:end]))
            start = end
        del self._buffer[:start]
        return events


def frames_of(stream: bytes) -> list[Frame]:
    """For whole events that are already in memory."""
    return Framer(len(stream)).push(stream)
