"""An `Upload` is a request's recording as it came, and a `Recording` is its sound, ready for a model."""

import os
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.util import find_spec
from tempfile import TemporaryFile
from typing import IO

from deployments.util.sandbox import OverLimit
from deployments.util.sandbox_queue import SandboxQueue
from gateway.access.caller import Caller
from gateway.errors import GatewayError, invalid, unavailable
from gateway.speech.cuts import FRAME, SAMPLE_BYTES, Span

TOO_LONG = "audio_too_long"
_LEAST_CPU_S = 10
_CPU_S_A_MIB = 5  # the densest formats hold ten minutes in that
_LONGEST_AT_ONCE = 8  # of one key, in recordings of `limits.audio_s`


@dataclass(frozen=True, slots=True)
class Recording:
    duration_s: float
    clips: list[Span]
    steady: set[Span]  # the clips whose loudness hardly varies
    file: IO[bytes]

    def samples(self, span: Span) -> bytes:
        frame_bytes = FRAME * SAMPLE_BYTES
        return os.pread(self.file.fileno(), (span.end - span.start) * frame_bytes, span.start * frame_bytes)


@dataclass(slots=True)
class Upload:
    """Whoever makes one closes `held` when the request has ended."""

    file: IO[bytes]
    name: str
    media_type: str
    held: ExitStack
    recording: Recording | None = field(default=None, init=False)

    def put_on_disk(self) -> None:
        """Make the file readable for another process. A small upload is in memory until it is asked for its number."""
        self.file.fileno()
        self.file.flush()

    @property
    def size(self) -> int:
        return os.fstat(self.file.fileno()).st_size


def can_decode() -> bool:
    return find_spec("av") is not None


def check_can_transcribe() -> None:
    if not can_decode() or find_spec("silero_vad") is None:
        raise ValueError("a speech model needs raygate's extra `audio`, as in `pip install 'raygate[audio]'`")


class Recordings:
    def __init__(self) -> None:
        self._sandbox = SandboxQueue("deployments.speech.worker")
        self._held_s: Counter[str] = Counter()  # by key

    async def of(self, upload: Upload, caller: Caller) -> Recording:
        """Decode the upload, once for all of its request's attempts."""
        if upload.recording is None:
            samples = upload.held.enter_context(TemporaryFile())  # noqa: SIM115 - the stack closes it
            duration_s, clips = await self._decode(upload.file, samples, caller)
            self._hold(upload, caller, round(duration_s))
            steady = {clip for clip, is_steady in clips.items() if is_steady}
            upload.recording = Recording(duration_s, list(clips), steady, samples)
        return upload.recording

    async def length_of(self, file: IO[bytes], caller: Caller) -> float:
        duration_s, _ = await self._decode(file, None, caller)
        return duration_s

    async def _decode(
        self, source: IO[bytes], target: IO[bytes] | None, caller: Caller
    ) -> tuple[float, dict[Span, bool]]:
        cpu_s = _LEAST_CPU_S + _CPU_S_A_MIB * os.fstat(source.fileno()).st_size / (1 << 20)
        longest_s = caller.config.limits.audio_s
        files = [file for file in (source, target) if file]
        try:
            answer = await self._sandbox.run(caller.key.id, cpu_s, longest_s, files=files)
        except OverLimit:
            raise invalid("file", "the recording is damaged, or takes too long to decode") from None
        if isinstance(answer, str):
            raise invalid("file", answer)
        duration_s, clips = answer
        if duration_s > longest_s:
            message = f"The recording is longer than the {longest_s:g} s of the gateway's `limits.audio_s`."
            raise GatewayError(message, 400, TOO_LONG, "file")
        return duration_s, {Span(*clip): is_steady for clip, is_steady in clips}

    def _hold(self, upload: Upload, caller: Caller, seconds: int) -> None:
        """Count the samples against the key's share of the disk, since a small file may hold hours."""
        name = caller.key.id
        if self._held_s[name] + seconds > _LONGEST_AT_ONCE * max(caller.config.limits.audio_s, 3600):
            raise unavailable("This API key is sending too many long recordings at once.", "overloaded")
        self._held_s[name] += seconds
        upload.held.callback(self._held_s.subtract, {name: seconds})
