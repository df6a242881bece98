"""The voice detector tells a spoken word from other sounds, however quiet the recording is."""

import numpy
import pytest

from deployments.engine.voice import voice_in
from gateway.speech.whisper import SURE_VOICE
from tests.support.speech import RATE, silence, spoken


@pytest.mark.parametrize("gain", [1, 0.01])
def test_one_word_is_a_voice(gain):
    sound = numpy.concatenate([silence(3), spoken("stop") * gain])
    assert voice_in(sound.astype("<i2").tobytes()) >= SURE_VOICE


def test_a_click_does_not_hide_a_quiet_word():
    sound = numpy.concatenate([[30_000, -30_000] * 20, silence(0.5), spoken("stop") / 100])
    assert voice_in(sound.astype("<i2").tobytes()) >= SURE_VOICE


@pytest.mark.parametrize("count", [1, 511, 3 * RATE])
@pytest.mark.parametrize("level", [0, 3000])
def test_noise_and_silence_are_none_even_after_a_voice(count, level):
    voice_in(spoken("stop").tobytes())
    noise = numpy.random.default_rng(0).normal(scale=level, size=count)
    assert voice_in(noise.astype("<i2").tobytes()) < 0.5
