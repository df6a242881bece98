"""The audio routes and moderations go to an upstream, and its audio is counted by its length."""

import email
import json

from ray.exceptions import RayActorError

from tests.support.keys import bearer, key
from tests.support.scripted_speech import counting

EVENTS = {"content-type": "text/event-stream"}


def form_in(received):
    message = email.message_from_bytes(f"content-type: {received.headers['content-type']}\n\n".encode() + received.body)
    parts = message.get_payload()
    return [(part.get_param("name", header="content-disposition"), part.get_payload(decode=True)) for part in parts]


def logged(server, reply):
    return server.logged(reply.headers["request-id"])


def test_a_form_goes_up_whole_under_the_upstreams_name(server, sdk, mock):
    mock.answer("cloud", {"text": "Hi", "usage": {"type": "duration", "seconds": 4}})
    options = {"timestamp_granularities": ["word", "segment"], "temperature": 0.2, "prompt": "Zoë"}
    reply = sdk.audio.transcriptions.with_raw_response.create(model="cloud", file=("a.wav", counting(3)), **options)
    (received,) = mock.received["cloud"]
    assert received.path.endswith("/audio/transcriptions")
    assert set(form_in(received)) == {
        ("model", b"their-model"),
        ("timestamp_granularities[]", b"word"),
        ("timestamp_granularities[]", b"segment"),
        ("temperature", b"0.2"),
        ("prompt", "Zoë".encode()),
        ("file", counting(3)),
    }
    assert json.loads(reply.text)["text"] == "Hi"
    assert logged(server, reply)["audio_s"] == 4


def test_subtitles_come_back_as_they_are_and_the_recording_is_measured(server, sdk, mock):
    subtitles = "1\n00:00:00,000 --> 00:00:01,000\nHi\n\n"
    mock.answer("cloud", subtitles.encode(), headers={"content-type": "text/plain"})
    reply = sdk.audio.translations.with_raw_response.create(model="cloud", file=counting(3), response_format="srt")
    assert reply.parse() == subtitles
    assert logged(server, reply)["audio_s"] == 3


def test_a_stream_is_passed_on_and_its_early_end_is_an_error(server, post, mock):
    delta = b'data: {"type":"transcript.text.delta","delta":"Hi","model":"their-model"}\n\n'
    done = b'data: {"type":"transcript.text.done","text":"Hi","usage":{"input_tokens":7,"output_tokens":2}}\n\n'
    mock.answer("cloud", delta[:20], 0.01, delta[20:], done, headers=EVENTS)
    reply = post(counting(3), "cloud", stream="true")
    assert reply.content == delta.replace(b"their-model", b"cloud") + done
    assert logged(server, reply)["prompt_tokens"] == 7
    mock.answer("cloud", delta, headers=EVENTS)
    assert "upstream_cut_off" in post(counting(3), "cloud", stream="true").text


def test_a_refusal_costs_nothing_and_either_kind_of_model_stands_in(server, post, mock):
    mock.answer("cloud", {"error": {"message": "Too short"}}, status=400)
    assert "Too short" in post(counting(1), "cloud").text
    server.configure(fallbacks={"cloud": "whisper", "whisper": "cloud"}, max_failovers=0)
    mock.answer("cloud", {"error": {"message": "Down"}}, status=503)
    reply = post(counting(2), "cloud")
    assert reply.json()["text"] == "0 1"
    assert logged(server, reply)["audio_s"] == 2
    mock.answer("cloud", {"text": "Hi"})
    server.handles["whisper"].failures.append(RayActorError())
    assert post(counting(2)).json()["text"] == "Hi"


def test_speech_is_streamed_back_and_measured(server, sdk, mock):
    sound = counting(5)
    mock.answer("cloud", sound[:999], 0.01, sound[999:], headers={"content-type": "audio/wav"})
    reply = sdk.audio.speech.create(model="cloud", voice="alloy", input="Hello").response
    assert reply.content == sound
    assert reply.headers["content-type"] == "audio/wav"
    assert mock.received["cloud"][0].json == {"model": "their-model", "voice": "alloy", "input": "Hello"}
    assert logged(server, reply)["audio_s"] == 5


def test_moderations_are_relayed_and_a_local_model_says_what_it_serves(sdk, http, mock):
    mock.answer("cloud", {"id": "modr-1", "model": "their-model", "results": [{"flagged": True}]})
    reply = sdk.moderations.create(model="cloud", input="Hello")
    assert reply.model == "cloud"
    assert reply.results[0].flagged
    for path in ("/v1/moderations", "/v1/audio/speech"):
        assert http.post(path, json={"model": "whisper", "input": "Hi"}).json()["error"]["code"] == "unsupported_route"


def test_a_price_for_audio_alone_pays_for_no_tokens(server, http, post, mock):
    keys = [key("eve", models=["cloud"], budget={"cost": 0.01, "per": "day"})]
    server.configure(keys=keys, prices={"cloud": {"audio_minute": 0.06}})
    http.headers.update(bearer("eve"))
    mock.answer("cloud", {"text": "Hi"})
    assert post(counting(11), "cloud").status_code == 429
    assert post(counting(2), "cloud").status_code == 200
    chat = {"model": "cloud", "messages": [{"role": "user", "content": "Hi"}]}
    assert http.post("/v1/chat/completions", json=chat).status_code == 403
