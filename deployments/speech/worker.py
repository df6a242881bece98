"""This program is the sandbox's helper, which decodes recordings with FFmpeg."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import av
import numpy

from deployments.util.sandbox import serve
from gateway.speech.cuts import FRAME, RATE, SAMPLE_BYTES, Levels, Span, clips_in, is_steady, levels_of

# Other formats, such as playlists, could make FFmpeg open a file or a URL that the upload names.
_OPTIONS = {"format_whitelist": "wav,w64,mp3,mov,ogg,matroska,flac,aac,aiff,caf,amr,mpeg", "protocol_whitelist": "none"}
_STATES_ITS_LENGTH = ("mov", "flac", "matroska")  # for others, FFmpeg may guess it from the file's size
_BLOCK_BYTES = 1500 * FRAME * SAMPLE_BYTES
_LEAST_MISSING_S = 1  # less may be a codec's padding
_XING = re.compile(rb"(?s)(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)")  # with counts of frames and of bytes
_OPEN_ENDED_BYTES = 0x7F00_0000  # A program that streams a WAV file states more than this, or else nothing.
_OPPOSED_RATIO = 2  # it is 1 for channels that have nothing in common
_BAD_PACKETS = 2  # a tag at the end of an MP3 may count as one
_DAMAGED = "the recording is damaged or incomplete"
_UNKNOWN = "it is damaged, or is not a recording in one of the formats WAV, MP3, M4A, Ogg, WebM and FLAC"


class _Unusable(Exception):
    pass


def decode(longest_s: float, source: str, target: str = os.devnull) -> tuple[float, list[tuple[Span, bool]]] | str:
    """Write a recording's samples to `target`. Return its length and its clips, or why it cannot be used.

    Each clip comes with whether its loudness is steady. The length of a recording over `longest_s` is infinite.
    """
    try:
        levels = []
        count = 0
        with _sound_of(source) as sound, open(target, "wb") as output:
            stated_s = (sound.container.duration or math.inf) / av.time_base
            if stated_s > longest_s and _is_longer(source, longest_s):
                return math.inf, []
            if _lacks_its_end(source, sound):
                return _DAMAGED
            for block in _blocks_of(sound):
                count += len(block) // SAMPLE_BYTES
                if count > longest_s * RATE:
                    return math.inf, []
                output.write(block)
                levels.append(levels_of(numpy.frombuffer(block, "<i2")))
    except _Unusable as error:
        return str(error)
    except av.FFmpegError:
        return _DAMAGED
    if not count:
        return "the recording is empty"
    return count / RATE, _clips_of(numpy.concatenate(levels))


def _clips_of(levels: Levels) -> list[tuple[Span, bool]]:
    return [(clip, is_steady(levels[clip.start : clip.end])) for clip in clips_in(levels)]


@contextmanager
def _sound_of(source: str) -> Iterator[Any]:
    with open(source, "rb") as file:
        try:
            container = av.open(file, options=_OPTIONS, metadata_errors="ignore")
        except (av.FFmpegError, OSError):
            raise _Unusable(_UNKNOWN) from None
        with container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                raise _Unusable("the file has no sound")
            yield container.streams.audio[0]


def _is_longer(source: str, longest_s: float) -> bool:
    """Tell a long recording without decoding it. A browser's states no length, and an MP3's may be a guess."""
    with _sound_of(source) as sound:
        ticks = 0
        most_ticks = (longest_s + 1) / float(sound.time_base)
        for packet in sound.container.demux(sound):
            ticks += packet.duration or 0
            if ticks > most_ticks:
                return True
    return False


def _lacks_its_end(source: str, sound: Any) -> bool:
    """Tell whether a WAV or MP3 file is shorter than its header says. FFmpeg reads such a file without a word."""
    find_end = {"wav": _end_of_wav, "mp3": _end_of_mp3}.get(sound.container.format.name)
    if find_end is None:
        return False
    with open(source, "rb") as file:
        missing_bytes = find_end(file) - os.fstat(file.fileno()).st_size
    return bool(8 * missing_bytes > _LEAST_MISSING_S * (sound.bit_rate or 0))


def _end_of_wav(file: IO[bytes]) -> int:
    """Return where the samples are said to end, or 0."""
    if not file.read(12).startswith(b"RIFF"):
        return 0
    while header := file.read(8):
        size = int.from_bytes(header[4:], "little")
        if header.startswith(b"data"):
            return file.tell() + size if size < _OPEN_ENDED_BYTES else 0
        file.seek(size + size % 2, os.SEEK_CUR)
    return 0


def _end_of_mp3(file: IO[bytes]) -> int:
    """Return where the Xing header in the first frame says that the frames end, or 0."""
    start = 0
    tag = file.read(10)
    if tag.startswith(b"ID3"):
        start = len(tag) + sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:])))
    file.seek(start)
    found = _XING.search(file.read(64))
    if found is None:
        return 0
    return start + int.from_bytes(found[1])


def _blocks_of(sound: Any) -> Iterator[bytes]:
    """Give the samples in whole frames, but for the last block."""
    pending = bytearray()
    for frame in _resampled(_frames_of(sound)):
        pending += _as_mono(frame)
        while len(pending) >= _BLOCK_BYTES:
            yield bytes(pending[:_BLOCK_BYTES])
            del pending[:_BLOCK_BYTES]
    if pending:
        yield bytes(pending)


def _frames_of(sound: Any) -> Iterator[Any]:
    """Decode, and raise if so much is missing that a transcript would have a gap."""
    bad_packets = 0
    decoded_s = 0.0
    reached_s = 0.0
    for packet in sound.container.demux(sound):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            bad_packets += 1
            if bad_packets > _BAD_PACKETS + decoded_s / 60:
                raise _Unusable(_DAMAGED) from None
            continue
        for frame in frames:
            decoded_s += frame.samples / frame.sample_rate
            reached_s = max(reached_s, decoded_s, (frame.time or 0) + frame.samples / frame.sample_rate)
            yield frame
    # A recorder may leave small gaps, so the end is held to the stated length more closely than the sum is.
    stated_s = _stated_s(sound)
    if decoded_s < 0.95 * stated_s - 0.5 or reached_s < stated_s - _LEAST_MISSING_S:
        raise _Unusable(_DAMAGED)


def _stated_s(sound: Any) -> float:
    container = sound.container
    if not container.format.name.startswith(_STATES_ITS_LENGTH):
        return 0
    if sound.duration:
        return float(sound.duration * sound.time_base)
    if len(container.streams) == 1:  # a video may outlast its sound
        return float((container.duration or 0) - (container.start_time or 0)) / int(av.time_base)
    return 0


def _resampled(frames: Iterator[Any]) -> Iterator[Any]:
    """Give mono or stereo at Whisper's rate. In files that were joined, the rate may change on the way."""
    resampler = None
    kind = None
    for frame in frames:
        own_kind = (frame.format.name, frame.layout.name, frame.sample_rate)
        if resampler is None or own_kind != kind:
            if resampler:
                yield from resampler.resample(None)
            if frame.layout.nb_channels == 2:
                resampler = av.AudioResampler("s16", "stereo", RATE, frame_size=RATE)
            else:
                resampler = av.AudioResampler("s16", "mono", RATE)
            kind = own_kind
        frame.pts = None
        yield from resampler.resample(frame)
    if resampler:
        yield from resampler.resample(None)


def _as_mono(frame: Any) -> memoryview | bytes:
    """A microphone in the wrong kind of socket gives two channels of opposite sign, whose plain sum is silence."""
    channels = frame.layout.nb_channels
    samples = memoryview(frame.planes[0])[: frame.samples * channels * SAMPLE_BYTES]
    if channels == 1:
        return samples
    left, right = numpy.frombuffer(samples, "<i2").reshape(-1, 2).T.astype(numpy.float32)
    mixed = (left + right) / 2
    opposed = (left - right) / 2
    if numpy.abs(opposed).sum() > _OPPOSED_RATIO * numpy.abs(mixed).sum():
        mixed = opposed
    return bytes(mixed.astype("<i2"))


if __name__ == "__main__":
    _clips_of(numpy.full(2000, 9, numpy.float32))  # which loads the rest of numpy here, and not in every fork
    serve(decode)
