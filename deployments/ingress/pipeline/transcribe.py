"""A `Transcribing` is an attempt on a local speech model. Its text comes a clip at a time, with no stream adapter."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field

from deployments.ingress.catalog.local import SpeechModel
from deployments.ingress.catalog.waiting import waiting_for_model
from deployments.ingress.pipeline.attempt import Attempt
from deployments.ingress.pipeline.hearing import Hearing
from deployments.ingress.pipeline.queue_timeout import FULL_QUEUE_PAUSE_S, queue_key, queue_timeout
from deployments.ingress.pipeline.reply import Headers
from deployments.ingress.streams.buffer import StreamBuffer
from deployments.speech.recordings import Recording
from deployments.util.failures import expected_or_internal
from deployments.util.tasks import spawn
from gateway.access.rate_limits import TokenDemand
from gateway.errors import GatewayError, Retry
from gateway.protocols.common.dropped import dropped_headers
from gateway.protocols.openai import audio
from gateway.speech.transcript import Dictation, Segment, usage_of
from gateway.speech.whisper import Heard, Listening, seconds_of

_HEARTBEAT = b":\n\n"


@dataclass(slots=True, kw_only=True)
class Transcribing(Attempt):
    model: SpeechModel
    recording: Recording
    dictation: Dictation
    hint: list[int]

    _buffer: StreamBuffer = field(init=False)
    _queue_watch: asyncio.Task[None] = field(init=False)
    _has_begun: bool = field(default=False, init=False)  # a replica has answered
    _has_output: bool = field(default=False, init=False)

    @property
    def headers(self) -> Headers:
        headers = dropped_headers(self.dictation.dropped)
        if not self.dictation.stream:
            headers.append(("content-type", audio.content_type_of(self.dictation)))
        return headers

    def demand(self) -> TokenDemand:
        return TokenDemand(usage_of(self.recording.duration_s).prompt_tokens, 0, 0, 0)

    @asynccontextmanager
    async def running(self, heartbeats: bool, quiet_s: float, has_fallback: bool) -> AsyncIterator[StreamBuffer]:
        self._buffer = StreamBuffer()
        self._queue_watch = spawn(self._watch_queue(has_fallback))
        tasks = [self._queue_watch, spawn(self._answer())]
        heartbeat_s = self.routed.config.heartbeat_s
        if heartbeats and heartbeat_s and self.dictation.stream:
            tasks.append(spawn(self._beat(heartbeat_s)))
        try:
            yield self._buffer
        finally:
            for task in tasks:
                task.cancel()
            self.result.replica_ready_at = self.model.ready_at(self.result.destination)

    async def _watch_queue(self, has_fallback: bool) -> None:
        self._fail(await queue_timeout(self.routed.caller, self.model, has_fallback))

    async def _beat(self, period_s: float) -> None:
        while True:
            await asyncio.sleep(period_s)
            self._send(_HEARTBEAT)

    async def _answer(self) -> None:
        try:
            last_bytes = await self._transcribe()
        except Exception as failure:
            self._fail(expected_or_internal(failure, "A transcription"))
        else:
            self._buffer.end(last_bytes, None)

    async def _transcribe(self) -> bytes:
        dictation = self.dictation
        hearing = Hearing(self.model.whisper, self.recording, dictation, self.hint, self._call)
        segments: list[Segment] = []
        async with aclosing(hearing.clips()) as clips:
            async for clip, heard in clips:
                self.result.usage = usage_of(seconds_of(clip.end))  # which stands if the client leaves
                if heard and dictation.stream:
                    self._send_text("".join(segment.text for segment in heard))
                segments += heard

        duration_s = self.recording.duration_s
        self.result.usage = usage_of(duration_s)
        if dictation.stream:
            return audio.done_events(audio.text_of(segments), self.result.usage)
        language = self.model.whisper.language_name(hearing.language)
        return await asyncio.to_thread(audio.whole_body, dictation, segments, language, duration_s)

    async def _call(self, job: Listening) -> Heard:
        """Have a replica hear a clip. If that replica is lost or leaves, another hears the clip again."""
        caller = self.routed.caller
        replicas = self.model.replicas
        destination = self.result.destination or replicas.destination()
        self.result.destination = destination
        async with waiting_for_model(caller.config):
            while True:
                try:
                    heard = await replicas.listen(job, destination, caller.config.max_failovers, queue_key(caller))
                    break
                except GatewayError as error:
                    # Work that has begun is not thrown away because the queue is full.
                    if error.retry is not Retry.WHEN_FREE or not self._has_begun:
                        raise
                await asyncio.sleep(FULL_QUEUE_PAUSE_S)
        if not self._has_begun:
            self._has_begun = True
            self._queue_watch.cancel()
            self.result.first_token_at = time.monotonic()
        return heard

    def _send_text(self, text: str) -> None:
        if not self._has_output:
            text = text.lstrip()
        self._has_output = True
        self._send(audio.delta_event(text))

    def _send(self, data: bytes) -> None:
        if not self._buffer.has_ended:
            self._buffer.put(data, time.monotonic())
            self._buffer.pass_on()

    def _fail(self, error: GatewayError) -> None:
        if not self._buffer.has_ended:
            failure = self.routed.operation.reply.failure_event(error, self.plan, b"")
            self._buffer.end(failure, error, had_output=self._has_output)
