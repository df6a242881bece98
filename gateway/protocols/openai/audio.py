"""This module reads the requests and writes the replies of `/v1/audio/transcriptions` and `/v1/audio/translations`."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import orjson
from pydantic import Field

from gateway.conversation import Json
from gateway.errors import invalid, unsupported
from gateway.events import Usage
from gateway.protocols.common.dropped import reading
from gateway.protocols.common.fields import ModelName
from gateway.protocols.common.unread import Unread
from gateway.protocols.common.wire import WireModel
from gateway.speech.transcript import Dictation, Segment

JSON = "application/json"
_CONTENT_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


class TranscriptionRequest(WireModel):
    unread = Unread(no_effect=["user", "safety_identifier"], usual={"chunking_strategy": ("auto",)})

    model: ModelName
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    language: str = Field("", max_length=64)
    prompt: str = Field("", max_length=100_000)
    temperature: float = Field(0, ge=0, le=2)
    stream: bool = False
    timestamp_granularities: list[Literal["segment", "word"]] = []


def fields_in(form: Iterable[tuple[str, str]]) -> Json:
    """Return a form's text fields as a JSON body would have them. A name that ends in `[]` makes a list."""
    fields: Json = {}
    lists: dict[str, list[str]] = {}
    for name, value in form:
        if name.endswith("[]") or name == "timestamp_granularities":
            lists.setdefault(name.removesuffix("[]"), []).append(value)
        elif value:
            fields[name] = _typed(name, value)
    return fields | lists


def _typed(name: str, value: str) -> Any:
    if name == "stream" and value.lower() in ("true", "1", "false", "0"):
        return value.lower() in ("true", "1")
    if name == "temperature":
        try:
            number = float(value)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise invalid(name, "it should be a number")
        return number
    return value


def read(fields: Json, translates: bool) -> Dictation:
    with reading() as left_out:
        request = TranscriptionRequest.read(fields)
        request.account_for("")
    if "word" in request.timestamp_granularities:
        raise unsupported("timestamp_granularities", "A local model gives the times of segments, and not of words.")
    if request.stream and request.response_format not in ("json", "text"):
        raise invalid("stream", "a stream has only text, so `response_format` must be json or text")
    language = request.language
    if language.lower() == "auto":  # as other servers' clients say it
        language = ""
    return Dictation(
        request.response_format,
        language,
        request.prompt,
        request.temperature,
        translates,
        request.stream,
        frozenset(left_out.dropped),
    )


def content_type_of(dictation: Dictation) -> str:
    if dictation.format not in _CONTENT_TYPES:
        return JSON
    return f"{_CONTENT_TYPES[dictation.format]}; charset=utf-8"


def text_of(segments: Iterable[Segment]) -> str:
    return "".join(segment.text for segment in segments).strip()


def whole_body(dictation: Dictation, segments: Sequence[Segment], language: str, duration_s: float) -> bytes:
    if dictation.format == "text":
        return f"{text_of(segments)}\n".encode()
    if dictation.format == "srt":
        cues = [f"{number}\n{_cue(segment, ',')}" for number, segment in enumerate(segments, 1)]
        return "".join(cues).encode()
    if dictation.format == "vtt":
        return "".join(["WEBVTT\n\n", *(_cue(segment, ".", escapes=True) for segment in segments)]).encode()

    body: Json = {"text": text_of(segments), "usage": {"type": "duration", "seconds": math.ceil(duration_s)}}
    if dictation.format == "verbose_json":
        body["task"] = "translate" if dictation.translates else "transcribe"
        body["language"] = "english" if dictation.translates else language
        body["duration"] = duration_s
        body["segments"] = [_segment_body(number, segment) for number, segment in enumerate(segments)]
    return orjson.dumps(body)


def delta_event(text: str) -> bytes:
    return _event({"type": "transcript.text.delta", "delta": text})


def done_events(text: str, used: Usage) -> bytes:
    usage = {"type": "tokens", "input_tokens": used.prompt_tokens, "output_tokens": 0}
    usage["total_tokens"] = used.prompt_tokens
    return _event({"type": "transcript.text.done", "text": text, "usage": usage}) + b"data: [DONE]\n\n"


def _event(body: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(body)


def _segment_body(number: int, segment: Segment) -> Json:
    return {
        "id": number,
        "seek": 2 * segment.clip_start,  # in hundredths of a second
        "start": segment.start_s,
        "end": segment.end_s,
        "text": segment.text,
        "tokens": segment.token_ids,
        "temperature": segment.temperature,
        "avg_logprob": segment.mean_logprob,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech,
    }


def _cue(segment: Segment, decimal_mark: str, escapes: bool = False) -> str:
    text = " ".join(segment.text.split()).replace("-->", "->")  # a blank line or an arrow would begin another cue
    if escapes:
        text = text.replace("&", "&amp;").replace("<", "&lt;")
    return f"{_clock(segment.start_s, decimal_mark)} --> {_clock(segment.end_s, decimal_mark)}\n{text}\n\n"


def _clock(time_s: float, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(round(time_s * 1000), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"
