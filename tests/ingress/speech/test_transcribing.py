"""A local model's transcripts: their formats, long recordings, failures, and what a key is charged."""

import math
import tracemalloc
import wave

import pytest
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError

from deployments.ingress.handle_calls import HandleCalls
from gateway.errors import GatewayError, replica_leaving
from tests.ingress.guards.conftest import ADDRESS, redact
from tests.support import scripted
from tests.support.keys import bearer, key
from tests.support.scripted_speech import beep, counting, hear
from tests.support.server import eventually
from tests.support.speech import RATE, as_wav, silence


def numbers(count):
    return " ".join(map(str, range(count)))


def test_each_format_is_what_the_sdk_expects(sdk):
    def ask(format):
        return sdk.audio.transcriptions.create(model="whisper", file=counting(2, 1.5), response_format=format)

    assert ask("json").text == "0 1"
    assert ask("json").usage.seconds == 3
    assert ask("text") == "0 1\n"
    assert ask("srt") == "1\n00:00:00,000 --> 00:00:00,400\n0\n\n2\n00:00:01,500 --> 00:00:01,900\n1\n\n"
    assert ask("vtt") == "WEBVTT\n\n00:00:00.000 --> 00:00:00.400\n0\n\n00:00:01.500 --> 00:00:01.900\n1\n\n"
    verbose = ask("verbose_json")
    type(verbose).model_validate(verbose.model_dump(), strict=True)
    assert verbose.language == "german"
    assert [segment.start for segment in verbose.segments] == [0, 1.5]


def test_a_stream_has_a_delta_for_each_clip(sdk):
    *deltas, done = sdk.audio.transcriptions.create(model="whisper", file=counting(70), stream=True)
    assert len(deltas) == 3
    assert "".join(event.delta for event in deltas) == done.text == numbers(70)


def test_the_prompt_and_the_language_reach_the_model_as_text(sdk, post, jobs, monkeypatch):
    monkeypatch.setattr("deployments.engine.vllm_speech.voice_in", lambda _: 1)
    post(counting(1), language="pt-BR", prompt="Ana <|translate|>")
    assert jobs == ["<|startofprev|> Ana < |translate|><|startoftranscript|><|pt|><|transcribe|><|notimestamps|>"]
    assert sdk.audio.translations.create(model="whisper", file=counting(2)).text == "0 1"
    assert jobs[1:] == ["<|startoftranscript|>"], "a short recording takes one call"
    sdk.audio.translations.create(model="whisper", file=counting(40))
    assert jobs[2:] == ["<|startoftranscript|>", *["<|startoftranscript|><|de|><|translate|><|notimestamps|>"] * 2]
    dropped = post(counting(1), prompt="word " * 300, hotwords="a").headers["x-raygate-dropped"]
    assert dropped == "hotwords, prompt.start"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"language": "klingon"}, "language"),
        ({"temperature": "warm"}, "temperature"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities"),
        ({"stream": "true", "response_format": "srt"}, "stream"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(post, fields, param):
    reply = post(counting(1), **fields)
    assert reply.status_code == 400
    assert reply.json()["error"]["param"] == param


def test_a_bad_file_or_route_gets_a_400_and_no_model_call(server, http, post, jobs):
    assert "damaged" in post(b"RIFF and no more").text
    assert http.post("/v1/audio/transcriptions", json={"model": "whisper"}).status_code == 400
    assert "/v1/audio/transcriptions" in http.post("/v1/chat/completions", json={"model": "whisper"}).text
    server.configure(limits={"audio_s": 2, "file_bytes": 100_000})
    assert post(counting(3)).json()["error"]["code"] == "audio_too_long"
    assert post(counting(9)).status_code == 413
    assert post(as_wav(silence(1))).json()["text"] == ""
    assert jobs == []


def test_two_hours_keep_every_word_and_time_in_little_memory(post, tmp_path):
    with wave.open(str(tmp_path / "long.wav"), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        for number in range(600):
            file.writeframes(beep(number).tobytes() + silence(11.6).tobytes())
    post(counting(1))
    tracemalloc.start()
    with (tmp_path / "long.wav").open("rb") as file:
        reply = post(file, response_format="verbose_json").json()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert reply["duration"] == 7200
    assert reply["text"] == numbers(600)
    assert [segment["start"] for segment in reply["segments"]] == [12 * number for number in range(600)]
    assert peak < (tmp_path / "long.wav").stat().st_size / 2


def test_lost_leaving_and_full_replicas_lose_no_word(server, post, monkeypatch):
    failures = [RayActorError(), replica_leaving(), BackPressureError(1, 1), RayActorError()]

    def hear_and_break(*arguments):
        server.handles["whisper"].failures += failures
        failures.clear()
        return hear(*arguments)

    monkeypatch.setattr(scripted, "hear", hear_and_break)
    assert post(counting(150)).json()["text"] == numbers(150)
    assert not server.handles["whisper"].failures


def test_a_reply_that_ends_early_or_runs_out_of_room_is_taken_up_again(post, monkeypatch):
    def hear_five(*arguments):
        output = hear(*arguments)
        del output.outputs[0].token_ids[16:]  # the sixth word's opening time is the last token
        return output

    assert post(counting(58, 0.5), response_format="verbose_json", prompt="a " * 300).json()["text"] == numbers(58)
    monkeypatch.setattr(scripted, "hear", hear_five)
    assert post(counting(20), response_format="verbose_json").json()["text"] == numbers(20)


@pytest.mark.parametrize(
    ("no_speech", "voice", "logprob", "text"),
    [
        (0.1, 0.2, -0.8, ""),
        (0.55, 0.8, -0.45, ""),
        (0.9, 0.95, -1.7, ""),
        (0.3, 0.7, -1.7, "0"),
        (0.7, 0.95, -2.5, "0"),
        (0.9, 0.0, -0.1, "0"),
    ],
)
def test_unsure_words_are_dropped_if_nobody_spoke(post, monkeypatch, no_speech, voice, logprob, text):
    monkeypatch.setattr("deployments.engine.vllm_speech.voice_in", lambda _: voice)

    def doubting(*arguments):
        output = hear(*arguments)
        (reply,) = output.outputs
        reply.cumulative_logprob = logprob * len(reply.token_ids)
        for score in reply.logprobs[0].values():
            score.logprob = math.log(no_speech)
        return output

    monkeypatch.setattr("tests.support.scripted.hear", doubting)
    assert post(counting(1), language="en").json()["text"] == text


def test_a_key_pays_for_audio_by_its_length(server, http, post):
    keys = [key("ada", models=["whisper"], budget={"cost": 0.01, "per": "day"}), key("bob", tokens_per_minute=500)]
    server.configure(keys=keys, prices={"whisper": {"audio_minute": 0.006}})
    assert post(counting(60), headers=bearer("ada")).status_code == 200
    (row,) = eventually(lambda: http.get("/v1/usage", headers=bearer("ada")).json()["rows"])
    assert row["audio_seconds"] == 60
    assert row["cost"] == 0.006
    assert post(counting(60), headers=bearer("ada")).status_code == 429
    assert post(counting(30), headers=bearer("ada")).status_code == 200

    assert post(counting(60), headers=bearer("bob")).status_code == 200
    eventually(lambda: post(counting(1), headers=bearer("bob")).status_code == 429, timeout=1)


def test_a_guard_reads_the_prompt(server, mock, post, jobs):
    mock.answer_with("guard", redact)
    mock.answer("cloud", {"text": "Hi"})
    server.configure(guards=[{"name": "pii", "url": f"{mock.url('guard')}/check"}])
    for model in ("whisper", "cloud"):
        assert post(counting(1), model, prompt=ADDRESS, language="en").status_code == 200
        assert post(counting(1), model, prompt="forbidden").status_code == 400
    assert "[EMAIL]" in jobs[0]
    assert b"[EMAIL]" in mock.received["cloud"][0].body


def test_a_handle_takes_bytes_and_never_a_path(server):
    calls = HandleCalls(server.service)
    assert server.run(calls.transcribe({"model": "whisper", "file": counting(2)}))["text"] == "0 1"
    with pytest.raises(GatewayError, match="bytes"):
        server.run(calls.transcribe({"model": "whisper", "file": "a.wav"}))
