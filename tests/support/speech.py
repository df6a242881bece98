"""Speech of a known text, the files that devices save it in, and the share of words that a transcript gets wrong."""

import io
import re
import shutil
import subprocess
import tempfile
import wave
from functools import cache
from pathlib import Path

import numpy
import pytest

RATE = 16_000
WHISPER = "openai/whisper-tiny"
SENTENCES = [
    "The morning train leaves the station before the shops are open.",
    "Please bring a warm coat, because the evening will be cold.",
    "My sister works at the hospital on the other side of the river.",
    "We need more information before we can make a decision.",
    "The children played in the garden until it started to rain.",
    "He opened the window and looked at the mountains.",
    "The meeting has been moved to the beginning of next week.",
    "She bought apples, bread and coffee at the market.",
    "Our teacher told us a long story about the history of the city.",
    "The computer stopped working in the middle of the night.",
    "They walked along the beach and talked about the future.",
    "I would like to order a glass of water and a small salad.",
    "The library is closed on Sunday, but it opens again on Monday.",
    "A good friend will always tell you the truth.",
    "The government announced a new plan for public transport.",
    "You should turn left at the church and follow the road.",
    "The doctor said that I should drink more water every day.",
    "This restaurant is famous for its fish and its friendly people.",
    "We watched the stars from the top of the hill.",
    "The company will open another office in the summer.",
    "Nobody knows the answer to this difficult question.",
    "Thank you for your letter, which arrived this morning.",
    "The old bridge was built a very long time ago.",
    "It is important to listen to other people before you speak.",
]
# FFmpeg's arguments for what phones, browsers and recorders save, by the file's name.
SAVED_AS = {
    "studio.wav": "-ar 96000 -ac 2 -c:a pcm_s24le",
    "call.wav": "-ar 8000 -c:a pcm_mulaw",
    "podcast.mp3": "-ar 44100 -ac 2 -q:a 4",
    "memo.m4a": "-ar 48000 -c:a aac",
    "safari.mp4": "-ar 48000 -c:a aac -movflags frag_keyframe+empty_moov",
    "message.ogg": "-c:a libopus -b:a 24k",
    "song.ogg": "-ar 44100 -ac 2 -c:a libvorbis",
    "chrome.webm": "-ar 48000 -c:a libopus -live 1",
    "archive.flac": "-ar 22050 -ac 2",
}


def _run(program, *words, data=None):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed, so no recording of its making was tested")
    return subprocess.run([program, *words], input=data, check=True, capture_output=True).stdout


@cache
def spoken(text, voice="en-us"):
    sound = _run("espeak-ng", "-v", voice, "-s", "150", "--stdout", text)
    return numpy.frombuffer(_run("ffmpeg", "-i", "-", "-ar", str(RATE), "-f", "s16le", "-", data=sound), "<i2")


def silence(seconds):
    return numpy.zeros(round(seconds * RATE), "<i2")


def as_wav(*pieces):
    saved = io.BytesIO()
    with wave.open(saved, "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(numpy.concatenate(pieces).astype("<i2").tobytes())
    return saved.getvalue()


def saved_as(name, wav):
    with tempfile.TemporaryDirectory() as folder:
        _run("ffmpeg", "-i", "-", *SAVED_AS[name].split(), f"{folder}/{name}", data=wav)
        return Path(folder, name).read_bytes()


def lecture(sentences, pause_s=0.5):
    """Return a WAV file, and when each sentence begins and ends in it."""
    pieces = []
    times = []
    for sentence in sentences:
        start = sum(map(len, pieces)) / RATE
        times.append((start, start + len(spoken(sentence)) / RATE))
        pieces += [spoken(sentence), silence(pause_s)]
    return as_wav(*pieces), times


def words_in(text):
    return re.findall(r"[a-z']+", text.lower())


def word_error_rate(truths, transcripts):
    errors = sum(_distance(words_in(truth), words_in(heard)) for truth, heard in zip(truths, transcripts, strict=True))
    return errors / sum(len(words_in(truth)) for truth in truths)


def _distance(truth, heard):
    row = list(range(len(heard) + 1))
    for number, word in enumerate(truth, 1):
        above = row
        row = [number]
        for place, other in enumerate(heard):
            row.append(min(row[-1] + 1, above[place + 1] + 1, above[place] + (word != other)))
    return row[-1]
