"""Recordings are decoded as devices save them, and cut where nobody speaks."""

import io
import math
import wave

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployments.speech.worker import decode
from gateway.speech.cuts import FRAME, clips_in, levels_of
from tests.support.speech import RATE, SAVED_AS, SENTENCES, as_wav, lecture, saved_as, spoken


@pytest.fixture
def decoded(tmp_path):
    def run(data, longest_s=3600):
        (tmp_path / "in").write_bytes(data)
        return decode(longest_s, str(tmp_path / "in"), str(tmp_path / "out"))

    return run


@pytest.mark.parametrize("name", SAVED_AS)
def test_each_kind_of_file_gives_the_same_sound_and_its_length_is_limited(name, decoded, tmp_path):
    said = spoken(SENTENCES[0])
    file = saved_as(name, as_wav(said))
    duration_s, clips = decoded(file)
    assert duration_s == pytest.approx(len(said) / RATE, abs=0.1)
    assert len(clips) == 1
    heard = numpy.fromfile(tmp_path / "out", "<i2")
    assert heard.std() == pytest.approx(said.std(), rel=0.35)
    assert decoded(file, longest_s=2) == (math.inf, [])


@pytest.mark.parametrize("name", ["memo.m4a", "archive.flac", "studio.wav", "call.wav", "podcast.mp3"])
def test_half_of_a_file_that_states_its_length_is_refused(name, decoded):
    file = saved_as(name, lecture(SENTENCES[:3])[0])
    assert "damaged" in decoded(file[: len(file) // 2])


@pytest.mark.parametrize("name", ["archive.flac", "call.wav", "podcast.mp3"])
def test_a_long_file_that_lacks_its_last_sentence_is_refused(name, decoded):
    file = saved_as(name, lecture(SENTENCES)[0])
    assert "damaged" in decoded(file[: len(file) * 97 // 100])


@pytest.mark.parametrize("stated", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_file_that_was_streamed_states_no_length(stated, decoded):
    file = as_wav(spoken(SENTENCES[0]))
    assert decoded(file[:40] + stated.to_bytes(4, "little") + file[44:]) == decoded(file)


def test_what_is_no_recording_is_refused(decoded, tmp_path):
    (tmp_path / "other.wav").write_bytes(as_wav(spoken("Hello")))
    for data in (
        b"",
        b"Dear Ann",
        numpy.random.default_rng(0).bytes(50_000),
        b"ffconcat version 1.0\nfile other.wav\n",
    ):
        assert "damaged" in decoded(data)
    assert "empty" in decoded(as_wav(numpy.zeros(0)))


@pytest.mark.parametrize(("right", "level"), [(1, 1), (0, 0.5), (-1, 1)])
def test_stereo_is_heard_even_if_its_channels_cancel_out(right, level, decoded, tmp_path):
    said = spoken(SENTENCES[0]) // 2
    saved = io.BytesIO()
    with wave.open(saved, "wb") as file:
        file.setparams((2, 2, RATE, 0, "NONE", ""))
        file.writeframes(numpy.stack([said, right * said], axis=1).tobytes())
    decoded(saved.getvalue())
    assert numpy.abs(numpy.fromfile(tmp_path / "out", "<i2") - level * said).max() <= 1


def test_joined_mp3s_are_read_whole(decoded):
    one = saved_as("podcast.mp3", as_wav(spoken(SENTENCES[0])))
    assert decoded(one + one)[0] == pytest.approx(2 * decoded(one)[0], abs=0.3)


@pytest.mark.parametrize(("gain", "noise"), [(1, 0), (0.01, 0), (1, 300), (1, 1500)])
def test_speech_is_kept_and_cut_between_sentences(gain, noise):
    file, times = lecture(SENTENCES)
    sound = numpy.frombuffer(file[44:], "<i2") * gain
    sound = sound + numpy.random.default_rng(0).normal(0, noise, len(sound))
    clips = [(start / 50, end / 50) for start, end in clips_in(levels_of(sound.clip(-32767, 32767).astype("<i2")))]
    assert len(clips) <= 6
    for start, end in times:
        pieces = [(first, last) for first, last in clips if first < end - 0.6 and last > start + 0.2]
        assert len(pieces) == 1 or (noise > 1000 and pieces)


@given(st.lists(st.tuples(st.integers(1, 2500), st.booleans()), min_size=1, max_size=12))
def test_clips_are_short_in_order_and_cover_every_sound(runs):
    random = numpy.random.default_rng(0)
    levels = numpy.concatenate([random.choice([50, 3000], length) * is_loud for length, is_loud in runs])
    covered = numpy.zeros(len(levels), int)
    for start, end in clips_in(levels.astype("float32")):
        assert 0 < (end - start) * FRAME <= 30 * RATE
        covered[start:end] += 1
    assert covered.max() <= 1
    assert covered[levels > 0].all()
