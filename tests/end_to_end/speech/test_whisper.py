"""Whisper on two real replicas, through OpenAI's SDK and the Python clients."""

import asyncio
import wave
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy
import pytest
from ray import serve

from deployments.client import AsyncClient, Client
from gateway.speech.cuts import is_steady, levels_of
from tests.support.mock_upstream import RESET
from tests.support.server import Server, connected, eventually, example_models, short_config
from tests.support.speech import (
    RATE,
    SAVED_AS,
    SENTENCES,
    WHISPER,
    as_wav,
    lecture,
    saved_as,
    silence,
    spoken,
    word_error_rate,
    words_in,
)

SAID = SENTENCES[3]


@pytest.fixture(scope="module")
def server(tmp_path_factory, running_mock):
    spoken(SAID)  # which skips before the cluster starts, if it must
    (model,) = example_models("speech")
    cloud = {"protocol": "openai-chat", "base_url": running_mock.url("cloud")}
    config = short_config(model | {"replicas": 2}, upstreams={"cloud": cloud})
    with connected(Server(config, tmp_path_factory.mktemp("speech"))) as server:
        yield server


@pytest.fixture
def transcribe(sdk):
    return lambda file, **options: sdk.audio.transcriptions.create(model="whisper", file=file, **options)


def by_transformers(sentences):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained(WHISPER)
    sounds = [spoken(sentence) / 32768 for sentence in sentences]
    features = processor(sounds, sampling_rate=RATE, return_tensors="pt").input_features
    token_ids = WhisperForConditionalGeneration.from_pretrained(WHISPER).generate(features, language="en")
    return processor.batch_decode(token_ids, skip_special_tokens=True)


def test_it_makes_no_more_mistakes_than_transformers(transcribe):
    files = [as_wav(spoken(sentence)) for sentence in SENTENCES]
    with ThreadPoolExecutor(8) as threads:
        heard = list(threads.map(lambda file: transcribe(file, language="en").text, files))
    ours = word_error_rate(SENTENCES, heard)
    theirs = word_error_rate(SENTENCES, by_transformers(SENTENCES))
    print(f"Word error rate: {ours:.2%}, against transformers' {theirs:.2%}")
    assert theirs < 0.3
    assert abs(ours - theirs) <= 0.01


def test_every_kind_of_file_gives_the_words_and_the_language(transcribe):
    files = [(name, saved_as(name, as_wav(spoken(SAID)))) for name in SAVED_AS]
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda file: transcribe(file, response_format="verbose_json"), files))
    for name, reply in zip(SAVED_AS, replies, strict=True):
        assert word_error_rate([SAID], [reply.text]) <= 0.2, name
        assert reply.language == "english"
        assert reply.segments[0].no_speech_prob < 0.5


def test_another_language_is_detected_and_translated(sdk, transcribe):
    file = as_wav(spoken("Buenos días. Mi casa es muy grande, y tengo una familia muy feliz.", "es"))
    reply = transcribe(file, response_format="verbose_json")
    assert reply.language == "spanish"
    assert "casa" in words_in(reply.text)
    assert "family" in words_in(sdk.audio.translations.create(model="whisper", file=file).text)


def test_a_prompt_gives_a_name_its_spelling(transcribe):
    file = as_wav(spoken("I am going to visit Katherine in the morning."))
    for spelling in ("Kathryn", "Catherine"):
        assert (
            spelling in transcribe(file, language="en", prompt=f"My friend {spelling} called. {spelling} is here.").text
        )


def test_silence_and_noise_give_no_words(transcribe):
    noise = numpy.random.default_rng(0).normal(size=10 * RATE)
    seconds = numpy.arange(len(noise)) / RATE
    sounds = {
        "silence": silence(40),
        "hiss": 300 * noise,
        "hum": 2000 * numpy.sin(2 * numpy.pi * 50 * seconds) + 10 * noise,
        "wind": 400 * noise * (1.2 + numpy.sin(seconds)),
        "clicks": 20 * noise + 9000 * noise * (seconds % 3 < 0.01),
    }
    heard = {name: transcribe(as_wav(sound), language="en").text for name, sound in sounds.items()}
    assert heard == dict.fromkeys(sounds, "")
    assert transcribe(as_wav(sounds["wind"]), language="en", response_format="verbose_json").segments == []
    assert words_in(transcribe(as_wav(silence(40), spoken("Yes"), silence(40)), language="en").text) == ["yes"]


def test_a_voice_under_steady_hiss_is_heard(transcribe):
    said = numpy.pad(spoken("Please call me tomorrow morning."), RATE // 2) / 3
    noisy = (said + numpy.random.default_rng(0).normal(0, 0.6 * said.std(), len(said))).astype("<i2")
    assert is_steady(levels_of(noisy))
    assert len(words_in(transcribe(as_wav(noisy)).text)) >= 4  # which so small a model mishears


def test_drums_and_whistles_give_no_words(transcribe):
    seconds = numpy.arange(4 * RATE) / RATE
    beat = seconds % 0.4
    sounds = {
        "drums": numpy.sin(2 * numpy.pi * 180 * beat) * numpy.exp(-18 * beat),
        "bird": numpy.sin(2 * numpy.pi * (2500 * beat + 4000 * beat**2)) * (beat < 0.15),
        "siren": numpy.tanh(3 * numpy.sin(2 * numpy.pi * 700 * seconds + 90 * numpy.sin(9 * seconds))) * beat,
    }
    for name, sound in sounds.items():
        assert transcribe(as_wav(12000 * sound)).text == "", name
        assert transcribe(as_wav(12000 * sound), response_format="verbose_json").segments == [], name


def test_a_long_file_keeps_its_words_and_times(transcribe):
    file, times = lecture(SENTENCES)
    reply = transcribe(file, language="en", response_format="verbose_json")
    rate = word_error_rate([" ".join(SENTENCES)], [reply.text])
    assert len({segment.seek for segment in reply.segments}) >= 4
    gaps = []
    for sentence, (start, end) in zip(SENTENCES, times, strict=True):
        middle = (start + end) / 2
        segment = min(reply.segments, key=lambda segment: max(segment.start - middle, middle - segment.end))
        assert len(set(words_in(sentence)) & set(words_in(segment.text))) >= 3, (sentence, segment)
    for segment in reply.segments:
        gaps.append(min(abs(segment.start - start) for start, _ in times))
    print(f"{reply.duration:.0f} s: {rate:.2%} wrong, starts off by {numpy.median(gaps):.2f} to {max(gaps):.2f} s")
    assert rate < 0.12
    assert max(segment.end - segment.start for segment in reply.segments) < 12
    assert numpy.median(gaps) < 0.6


def test_two_hours_take_little_memory(server, transcribe, tmp_path):
    sentences = SENTENCES[:6]
    with wave.open(str(tmp_path / "long.wav"), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        for sentence in sentences:
            file.writeframes(spoken(sentence).tobytes() + silence(1200)[len(spoken(sentence)) :].tobytes())
    (ingress,) = [process for process in server.tree() if "ServeReplica:raygate:" in " ".join(process.cmdline())]
    sizes = [ingress.memory_info().rss]
    with ThreadPoolExecutor(1) as thread, (tmp_path / "long.wav").open("rb") as file:
        reply = thread.submit(transcribe, file, language="en", response_format="verbose_json")
        eventually(lambda: sizes.append(ingress.memory_info().rss) or reply.done(), timeout=300, period=0.01)
    growth = max(sizes) - sizes[0]
    print(f"Two hours: the ingress grew by {growth >> 20} MiB")
    assert growth < 64 << 20
    assert reply.result().duration == 7200
    assert {round(segment.start / 10) * 10 for segment in reply.result().segments} == set(range(0, 7200, 1200))
    assert word_error_rate([" ".join(sentences)], [reply.result().text]) < 0.3


def test_the_clients_and_the_handle(server, tmp_path):
    path = tmp_path / "a.wav"
    path.write_bytes(as_wav(spoken(SAID)))
    asked = {"model": "whisper", "language": "en"}
    text = Client().transcribe(file=path, **asked)["text"]
    assert "information" in text
    with path.open("rb") as file:
        assert text in asyncio.run(AsyncClient().transcribe(file=file, response_format="srt", **asked))["text"]
    assert serve.get_app_handle("raygate").transcribe.remote(file=path.read_bytes(), **asked).result()["text"] == text


def test_relayed_speech_that_breaks_off_does_not_pass_for_whole(http, mock):
    mock.answer("cloud", b"ID3", 0.2, RESET, headers={"content-type": "audio/mpeg"})
    with pytest.raises(httpx.RemoteProtocolError):
        http.post("/v1/audio/speech", json={"model": "cloud", "input": "Hello"}, timeout=10)


def test_a_stream_loses_nothing_when_a_replica_dies(server, transcribe):
    file, _ = lecture(SENTENCES * 2)
    whole = transcribe(file, language="en").text
    replicas = [process for process in server.tree() if "ServeReplica:raygate-whisper" in " ".join(process.cmdline())]
    assert len(replicas) == 2, [process.cmdline()[:1] for process in server.tree()]
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(lambda: list(transcribe(file, language="en", stream=True)))
        engines = [replica.children() for replica in replicas]
        used = lambda: [sum(child.cpu_times().user for child in children) for children in engines]  # noqa: E731
        before = used()
        server.wait_for(lambda: all(now > then + 0.5 for now, then in zip(used(), before, strict=True)), timeout=60)
        assert not reply.done(), "both replicas are at work on the one recording"
        replicas[0].kill()
        *deltas, done = reply.result()
    assert len(deltas) >= 7
    assert "".join(delta.delta for delta in deltas) == done.text == whole
