"""A stand-in for Whisper that hears tones as words: each beep says the number of its pitch, at its own time."""

from types import SimpleNamespace

import numpy

from tests.support.speech import RATE, as_wav, silence

_LOWEST_HZ = 500
_STEP_HZ = 10
_PITCHES = 700
_FRAME = 320


def beep(number, seconds=0.4):
    hertz = _LOWEST_HZ + _STEP_HZ * (number % _PITCHES)
    return (8000 * numpy.sin(2 * numpy.pi * hertz * numpy.arange(round(seconds * RATE)) / RATE)).astype("<i2")


def counting(count, every_s=1):
    """Return a WAV file in which number `n` begins `n * every_s` seconds in."""
    return as_wav(*(piece for number in range(count) for piece in (beep(number), silence(every_s - 0.4))))


def _beeps_in(sound):
    frames = sound[: len(sound) // _FRAME * _FRAME].reshape(-1, _FRAME)
    is_loud = numpy.abs(frames).max(axis=1) > 0.1
    edges = numpy.flatnonzero(numpy.diff(is_loud, prepend=False, append=False))
    for start, end in edges.reshape(-1, 2):
        hertz = numpy.abs(numpy.fft.rfft(frames[start:end].ravel(), RATE)).argmax()
        yield round((hertz - _LOWEST_HZ) / _STEP_HZ), int(start), int(end)


async def process_for_engine(prompt, *_, **__):
    return dict(prompt)


def hear(tokenizer, prompt, params):
    ids = tokenizer.convert_tokens_to_ids
    no_times = ids("<|notimestamps|>")
    sound, _ = prompt["encoder_prompt"]["multi_modal_data"]["audio"]
    assert len(sound) <= 30 * RATE
    asked = {id: SimpleNamespace(logprob=-1 if id == ids("<|de|>") else -9) for id in params.logprob_token_ids or ()}

    tokens = []
    if len(prompt["decoder_prompt"]["prompt_token_ids"]) == 1 and not asked:
        (task,) = [id for id in (ids("<|translate|>"), ids("<|transcribe|>")) if params.logit_bias[id] == 0]
        tokens = [ids("<|de|>"), task, no_times]
    has_times = prompt["decoder_prompt"]["prompt_token_ids"][-1] > no_times
    for number, start, end in _beeps_in(sound):
        word = tokenizer.encode(f" {number}", add_special_tokens=False)
        tokens += [no_times + 1 + start, *word, no_times + 1 + end] if has_times else word
    reason = "length" if len(tokens) >= params.max_tokens else "stop"
    tokens = [*tokens, ids("<|endoftext|>")][: params.max_tokens]
    logprobs = [asked | {token: SimpleNamespace(logprob=0)} for token in tokens]
    reply = SimpleNamespace(token_ids=tokens, finish_reason=reason, cumulative_logprob=-0.1, logprobs=logprobs)
    return SimpleNamespace(outputs=[reply])
