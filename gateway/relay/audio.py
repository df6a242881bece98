"""An upstream's reply on an audio route may be text, subtitles or sound, so it is passed on with little change."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from gateway.conversation import Json
from gateway.errors import GatewayError
from gateway.events import Usage
from gateway.protocols.upstream.errors import cut_off, error_in, is_error
from gateway.protocols.upstream.plan import RelayPlan
from gateway.relay.usage import UsageCounter
from gateway.speech.transcript import usage_of
from gateway.sse.framing import Frame, Framer
from gateway.sse.payloads import dump, load, object_at, text_at

_CHARACTERS_A_SECOND = 14  # of speech at its usual pace
_BYTES_A_SECOND = 4000  # of a recording at the low rate of a voice message
_ENDINGS = {b"WAVE": "wav", b"fLaC": "flac", b"OggS": "ogg", b"ftyp": "m4a", b"\x1aE\xdf\xa3": "webm"}
PCM_BYTES_A_SECOND = 48_000  # in OpenAI's format `pcm`, which has no header


def file_name_for(content: bytes) -> str:
    """Name a recording that has come with no name, since OpenAI tells its format by the ending."""
    for mark, ending in _ENDINGS.items():
        if mark in content[:12]:
            return f"audio.{ending}"
    return "audio.mp3"


def guessed_length_of(size: int) -> float:
    return size / _BYTES_A_SECOND


def guessed_speech_s(fields: Json) -> float:
    speed = fields.get("speed")
    if not isinstance(speed, int | float) or not 0.1 <= speed <= 10:
        speed = 1
    return len(text_at(fields, "input")) / _CHARACTERS_A_SECOND / speed


class AudioReply:
    """This reads a relayed reply's usage and errors, and keeps the upstream's name for its model out of it."""

    def __init__(self, plan: RelayPlan) -> None:
        self._plan = plan
        self._framer = Framer(plan.max_bytes)
        self._counter = UsageCounter()
        self._is_whole = False
        self.reported_s: float | None = None

    def usage(self, seconds: float) -> Usage:
        """Return the usage for audio of this length, with the upstream's own count of tokens if it has one."""
        by_length = usage_of(seconds)
        reported = self._counter.reported
        if reported is None:
            return by_length
        return replace(reported, audio_ms=by_length.audio_ms)

    def events(self, data: bytes) -> bytes:
        """Take more of a stream of events, and return those that are whole."""
        events = b"".join(self._event(Frame(event)) for event in self._framer.cut(data))
        if self._framer.overflow:
            raise self._framer.overflow
        return events

    def end_of_events(self) -> bytes:
        last = self.events(b"\n\n")
        if not self._is_whole:
            raise cut_off()
        return last.lstrip()

    def body(self, data: bytes) -> bytes:
        """Take a reply that has come whole. One that is not JSON is a transcript as it is."""
        value = None
        with suppress(GatewayError):
            value = load(data)
        if isinstance(value, dict):
            return self._read(value, data)
        return data

    def _event(self, frame: Frame) -> bytes:
        data = (frame.data or b"").strip()
        if data == b"[DONE]":
            self._is_whole = True
        if not data.startswith(b"{"):
            return frame.raw
        value = load(data)
        if text_at(value, "type").endswith(".done"):
            self._is_whole = True
        return frame.with_data(self._read(value, data))

    def _read(self, value: Json, data: bytes) -> bytes:
        if is_error(value):
            raise error_in(value)
        self._counter.read(value)
        seconds = _seconds_in(object_at(value, "usage").get("seconds")) or _seconds_in(value.get("duration"))
        self.reported_s = seconds or self.reported_s
        if "model" in value:
            return dump(value | {"model": self._plan.reply.model})
        return data


def _seconds_in(value: Any) -> float | None:
    """Read a length, which vLLM gives as a string."""
    with suppress(TypeError, ValueError, OverflowError):
        if 0 < float(value) < 1e6:
            return float(value)
    return None
