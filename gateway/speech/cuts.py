"""This module cuts a recording at its pauses into clips that Whisper can hear whole, and leaves out its silence."""

from typing import NamedTuple

import numpy
from numpy.typing import NDArray

RATE = 16_000  # samples in a second
SAMPLE_BYTES = 2
FRAME = 320  # samples, which is the step of Whisper's times
FRAMES_A_SECOND = RATE // FRAME

_LONGEST_CLIP = 30 * FRAMES_A_SECOND
_EARLIEST_CUT = 18 * FRAMES_A_SECOND
_PAUSE = 11  # frames, which is longer than the gap inside a word
_LONG_PAUSE = 31
_MARGIN = 15  # frames of silence that stay around the sound
_SILENT_LEVEL = 2.5  # in steps of a 16-bit sample, so that dither is below it
_STEADY_RATIO = 1.25  # hiss and hum vary less than this, and so may speech under much noise
_SHORTEST_STEADY = FRAMES_A_SECOND

Levels = NDArray[numpy.float32]


class Span(NamedTuple):
    """This is a part of a recording, in frames."""

    start: int
    end: int


def levels_of(samples: NDArray[numpy.int16]) -> Levels:
    """Return each frame's loudness. It is that of the steps between samples, in which rumble hardly counts."""
    padded = numpy.pad(samples, (0, -len(samples) % FRAME), mode="edge")
    steps = numpy.diff(padded.reshape(-1, FRAME).astype(numpy.float32))
    levels: Levels = numpy.sqrt(numpy.mean(steps**2, axis=1))
    return levels


def clips_in(levels: Levels) -> list[Span]:
    sounds = numpy.flatnonzero(levels > _SILENT_LEVEL)
    nearby = _nearby_sound(levels)
    clips = []
    start = 0
    while (first := int(numpy.searchsorted(sounds, start))) < len(sounds):
        start = max(start, int(sounds[first]) - _MARGIN)
        end = len(levels)
        if end - start > _LONGEST_CLIP:
            end = start + _EARLIEST_CUT + _last_pause(nearby[start + _EARLIEST_CUT : start + _LONGEST_CLIP])
        last_sound = int(sounds[numpy.searchsorted(sounds, end) - 1])
        clips.append(Span(start, min(end, last_sound + 1 + _MARGIN)))
        start = end
    return clips


def middle_pause(levels: Levels) -> int:
    """Return the frame at which to cut a clip in two."""
    third = len(levels) // 3
    return third + _last_pause(_nearby_sound(levels)[third : 2 * third])


def has_sound(levels: Levels, whole: Levels) -> bool:
    """Tell whether a part of a clip may hold a word, by how loud it gets beside the whole clip."""
    if len(levels) < _PAUSE:
        return False
    return bool(_smoothed(levels).max() > 0.2 * numpy.percentile(whole, 90))


def is_steady(levels: Levels) -> bool:
    if len(levels) < _SHORTEST_STEADY:
        return False
    smoothed = _smoothed(levels)
    usual, least = numpy.percentile(smoothed, [50, 2])
    return bool(smoothed.max() < min(_STEADY_RATIO * usual, _STEADY_RATIO**2 * least))


def _smoothed(levels: Levels, width: int = _PAUSE) -> Levels:
    padded = numpy.pad(levels, width // 2, mode="reflect")
    return numpy.convolve(padded, numpy.full(width, 1 / width), mode="valid").astype(numpy.float32)


def _nearby_sound(levels: Levels) -> Levels:
    """Return a measure that is lowest in a pause, and lower between two sentences than at a comma."""
    return _smoothed(levels) + _smoothed(levels, _LONG_PAUSE)


def _last_pause(smoothed: Levels) -> int:
    """Return the last frame that is about as quiet as the quietest. Longer clips are fewer, and so cost less."""
    lowest = smoothed.min()
    quiet_enough = lowest + 0.03 * (numpy.median(smoothed) - lowest)
    return int(numpy.flatnonzero(smoothed <= quiet_enough)[-1])
