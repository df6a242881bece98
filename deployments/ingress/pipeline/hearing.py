"""A `Hearing` turns one recording's clips into segments. Each clip is a call of its own, which any replica may take."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass

import numpy

from deployments.speech.recordings import Recording
from gateway.speech.cuts import FRAMES_A_SECOND, Levels, Span, has_sound, levels_of, middle_pause
from gateway.speech.transcript import Dictation, Segment
from gateway.speech.whisper import (
    SURE_VOICE,
    Heard,
    Listening,
    Phrase,
    Probe,
    Whisper,
    compression_ratio,
    is_looping,
    seconds_of,
)

_CLIPS_AT_ONCE = 32  # so that one recording neither fills the model's queue nor the ingress's memory
_LANGUAGE_TRIES = 4  # a recording may begin with music
_RETRY_TEMPERATURES = (0.3, 0.7)
_SHORTEST_TO_HALVE = 6 * FRAMES_A_SECOND
_LEAST_ADVANCE = FRAMES_A_SECOND
_LIKELY = 0.5
_SURELY_NO_SPEECH = 0.8
_SURE_LOGPROB = -0.3
_FAIRLY_SURE_LOGPROB = -1.0
_FEW_TOKENS = 8  # as in the "Thank you." that it makes up


@dataclass(frozen=True, slots=True)
class _Reply:
    heard: Heard
    text: str
    temperature: float


class Hearing:
    def __init__(
        self,
        whisper: Whisper,
        recording: Recording,
        dictation: Dictation,
        hint: list[int],
        call: Callable[[Listening], Awaitable[Heard]],
    ) -> None:
        self._whisper = whisper
        self._recording = recording
        self._dictation = dictation
        self._hint = hint
        self._call = call
        self._probes: dict[Span, Probe] = {}
        self._replies: dict[Span, _Reply] = {}  # that have come with the language
        self.language = dictation.language or "en"

    async def clips(self) -> AsyncGenerator[tuple[Span, list[Segment]], None]:
        """Give each clip with its segments, in their order."""
        if not self._dictation.language and self._whisper.is_multilingual:
            await self._detect_language()
        waiting = deque(self._recording.clips)
        running: deque[tuple[Span, asyncio.Task[list[Segment]]]] = deque()
        try:
            while waiting or running:
                while waiting and len(running) < _CLIPS_AT_ONCE:
                    clip = waiting.popleft()
                    running.append((clip, asyncio.create_task(self._segments_of(clip))))
                clip, task = running[0]
                yield clip, await task
                running.popleft()
        finally:
            for _, task in running:
                task.cancel()
            await asyncio.gather(*(task for _, task in running), return_exceptions=True)

    async def _detect_language(self) -> None:
        if await self._detect_while_listening():
            return
        probes = []
        steady_last = sorted(self._recording.clips, key=lambda clip: clip in self._recording.steady)
        for clip in steady_last[:_LANGUAGE_TRIES]:
            probes.append(await self._probe(clip))
            if probes[-1].no_speech < _LIKELY and probes[-1].voice >= SURE_VOICE:
                break
        if probes:
            self.language = max(probes, key=lambda probe: probe.voice * (1 - probe.no_speech)).language

    async def _detect_while_listening(self) -> bool:
        """Get the language and the words of a short recording from one call, where that gives the same words."""
        dictation = self._dictation
        if len(self._recording.clips) != 1 or dictation.has_times or dictation.temperature or self._hint:
            return False
        (clip,) = self._recording.clips
        heard = await self._call(self._whisper.detecting(await self._samples(clip), dictation.translates))
        detected = self._whisper.detected_in(heard, dictation.translates)
        if detected is None:
            return False
        self.language, heard = detected
        self._replies[clip] = _Reply(heard, self._whisper.text_of(heard.token_ids), 0)
        return True

    async def _probe(self, clip: Span) -> Probe:
        if clip not in self._probes:
            self._probes[clip] = await self._new_probe(clip, detects_voice=True)
        return self._probes[clip]

    async def _new_probe(self, clip: Span, detects_voice: bool) -> Probe:
        heard = await self._call(self._whisper.probing(await self._samples(clip), detects_voice))
        return self._whisper.probe_in(heard)

    async def _segments_of(self, clip: Span) -> list[Segment]:
        # Loudness cannot tell hiss from a voice under hiss.
        if clip in self._recording.steady and (await self._probe(clip)).voice < _LIKELY:
            return []
        reply = self._replies.pop(clip, None) or await self._reply(clip, self._dictation.temperature)
        if await self._lacks_speech(clip, reply):
            return []
        reply = await self._without_loop(clip, reply)
        if reply.heard.is_cut_off and clip.end - clip.start >= _SHORTEST_TO_HALVE:
            middle = clip.start + middle_pause(await self._levels(clip))
            first_half = await self._segments_of(Span(clip.start, middle))
            return first_half + await self._segments_of(Span(middle, clip.end))

        no_speech = None
        if self._dictation.has_scores:
            probe = self._probes.get(clip) or await self._new_probe(clip, detects_voice=False)
            no_speech = probe.no_speech
        phrases, opened_at = self._whisper.phrases_in(reply.heard.token_ids)
        rest = await self._rest_of(clip, phrases, opened_at)
        segments = [self._segment(clip, phrase, reply, no_speech) for phrase in phrases]
        segments = [segment for segment in segments if segment.text.strip()]
        if rest:
            segments += await self._segments_of(rest)
        return segments

    async def _reply(self, clip: Span, temperature: float) -> _Reply:
        dictation = self._dictation
        has_times = dictation.has_times
        samples = await self._samples(clip)
        job = self._whisper.listening(samples, self._hint, self.language, dictation.translates, has_times, temperature)
        heard = await self._call(job)
        return _Reply(heard, self._whisper.text_of(heard.token_ids), temperature)

    async def _lacks_speech(self, clip: Span, reply: _Reply) -> bool:
        """Whisper makes up words for noise. A probe costs a call, so only a doubtful reply gets one.

        That also keeps the words of a song, in which the detector may find no voice.
        """
        logprob = reply.heard.mean_logprob
        is_loop = is_looping(reply.text)
        is_short_guess = logprob < _SURE_LOGPROB and len(reply.heard.token_ids) <= _FEW_TOKENS
        if not (is_short_guess or logprob < _FAIRLY_SURE_LOGPROB or is_loop):
            return False
        probe = await self._probe(clip)
        if probe.voice >= SURE_VOICE:
            return probe.no_speech > _SURELY_NO_SPEECH
        return probe.voice < _LIKELY or probe.no_speech > _LIKELY or is_loop

    async def _without_loop(self, clip: Span, reply: _Reply) -> _Reply:
        """Try again with more chance, if the model has got caught in a phrase. A speaker may truly repeat one."""
        if not is_looping(reply.text):
            return reply
        for temperature in _RETRY_TEMPERATURES:
            other = await self._reply(clip, max(temperature, reply.temperature))
            if not is_looping(other.text) and other.heard.mean_logprob > _FAIRLY_SURE_LOGPROB:
                return other
            if reply.heard.is_cut_off and not other.heard.is_cut_off:
                reply = other
        return reply

    async def _rest_of(self, clip: Span, phrases: list[Phrase], opened_at: int | None) -> Span | None:
        """Return what the model has left for later. With times, it stops before a phrase that it thinks is cut off."""
        if not self._dictation.has_times or not phrases or phrases[-1].end is None:
            return None
        done = phrases[-1].end
        left = clip.end - clip.start - done
        may_have_words = opened_at is not None or left > 2 * FRAMES_A_SECOND
        if done < _LEAST_ADVANCE or not may_have_words:
            return None
        levels = await self._levels(clip)
        if not has_sound(levels[done:], levels):
            return None
        return Span(clip.start + done, clip.end)

    def _segment(self, clip: Span, phrase: Phrase, reply: _Reply, no_speech: float | None) -> Segment:
        end = clip.end
        if phrase.end is not None:
            end = min(clip.start + phrase.end, end)
        end_s = min(seconds_of(end), self._recording.duration_s)
        return Segment(
            clip_start=clip.start,
            start_s=min(seconds_of(clip.start + phrase.start), end_s),
            end_s=end_s,
            text=self._whisper.text_of(phrase.token_ids),
            token_ids=phrase.token_ids,
            temperature=reply.temperature,
            mean_logprob=reply.heard.mean_logprob,
            compression_ratio=compression_ratio(reply.text),
            no_speech=no_speech,
        )

    async def _samples(self, clip: Span) -> bytes:
        return await asyncio.to_thread(self._recording.samples, clip)

    async def _levels(self, clip: Span) -> Levels:
        return levels_of(numpy.frombuffer(await self._samples(clip), "<i2"))
