"""Silero's voice detector gives a second opinion on a clip, since Whisper scores a drum as it does a spoken word."""

import threading
from collections import deque
from functools import cache
from importlib.metadata import distribution
from typing import Any

import numpy
import torch

from gateway.speech.cuts import RATE
from gateway.speech.whisper import SURE_VOICE

_WINDOW = 512  # samples, which is the only size that the detector takes
_WINDOWS_OF_SYLLABLE = 5

_one_at_a_time = threading.Lock()  # the detector keeps its state between windows


def voice_in(samples: bytes) -> float:
    """Return the probability of a voice where it is highest for a syllable's length, or the first that is sure."""
    sound = numpy.frombuffer(samples, "<i2").astype(numpy.float32)
    sound /= max(numpy.abs(sound).max(), 1)  # so that a quiet recording counts as a loud one
    # The detector answers a little late.
    sound = numpy.pad(sound, (0, -len(sound) % _WINDOW + (_WINDOWS_OF_SYLLABLE - 1) * _WINDOW))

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


@cache
def _detector() -> Any:
    # An import of the package would leave all of this process's torch with one thread.
    file = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit")
    return torch.jit.load(str(file), map_location="cpu")
