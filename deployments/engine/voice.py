"""Silero's voice detector gives a second opinion on a clip, since Whisper scores a drum as it does a spoken word."""

import threading
from collections import deque
from functools import cache
from importlib.metadata import distribution
from typing import Any

import numpy
import torch
from numpy.typing import NDArray

from gateway.speech.cuts import RATE
from gateway.speech.whisper import SURE_VOICE

_WINDOW = 512  # samples, which is the only size that the detector takes
_WINDOWS_OF_SYLLABLE = 5
_WINDOWS_OF_CLICK = 2

_one_at_a_time = threading.Lock()  # the detector keeps its state between windows


def voice_in(samples: bytes) -> float:
    """Return the probability of a voice where it is highest for a syllable's length, or the first that is sure."""
    sound = numpy.frombuffer(samples, "<i2").astype(numpy.float32)
    # The detector answers a little late.
    sound = numpy.pad(sound, (0, -len(sound) % _WINDOW + (_WINDOWS_OF_SYLLABLE - 1) * _WINDOW))
    sound = _at_full_scale(sound)

    highest = 0.0
    latest: deque[float] = deque(maxlen=_WINDOWS_OF_SYLLABLE)
    with _one_at_a_time, torch.no_grad():
        detector = _detector()
        detector.reset_states()
        for window in torch.from_numpy(sound).split(_WINDOW):
            latest.append(float(detector(window, RATE)))
            highest = max(highest, sum(latest) / _WINDOWS_OF_SYLLABLE)
            if highest >= SURE_VOICE:
                break
    return highest


def _at_full_scale(sound: NDArray[numpy.float32]) -> NDArray[numpy.float32]:
    """Make a quiet recording count as a loud one. A click is too short to set the level."""
    peaks = numpy.sort(numpy.abs(sound).reshape(-1, _WINDOW).max(axis=1))
    scaled: NDArray[numpy.float32] = numpy.clip(sound / max(peaks[-_WINDOWS_OF_CLICK - 1], 1), -1, 1)
    return scaled


@cache
def _detector() -> Any:
    # An import of the package would leave all of this process's torch with one thread.
    file = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit")
    return torch.jit.load(str(file), map_location="cpu")
