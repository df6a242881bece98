"""This module makes a request on an audio route ready for a local model or an upstream."""

import asyncio
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import IO

from msgspec import structs

from deployments.ingress.catalog.local import SpeechModel
from deployments.ingress.catalog.upstream import Upstream
from deployments.ingress.pipeline import budgeting
from deployments.ingress.pipeline.as_relayed import as_relayed
from deployments.ingress.pipeline.attempt_result import AttemptResult
from deployments.ingress.pipeline.guarding import Guarding
from deployments.ingress.pipeline.relay_audio import Measure, RelayingAudio
from deployments.ingress.pipeline.route import RoutedRequest
from deployments.ingress.pipeline.transcribe import Transcribing
from deployments.ingress.pipeline.upstream_ids import UpstreamIds
from deployments.speech.recordings import TOO_LONG, Recordings, Upload, can_decode
from deployments.util.threads import compute
from gateway.conversation import Delivery
from gateway.errors import GatewayError, invalid
from gateway.relay.audio import PCM_BYTES_A_SECOND, file_name_for, guessed_length_of, guessed_speech_s
from gateway.relay.endpoint import Outgoing
from gateway.relay.multipart import form_of
from gateway.routing.pool import Backend
from gateway.sse.payloads import load


class AudioPreparer:
    def __init__(self, guarding: Guarding, upstream_ids: UpstreamIds) -> None:
        self._guarding = guarding
        self._upstream_ids = upstream_ids
        self._recordings = Recordings()

    async def transcribing(self, routed: RoutedRequest, model: SpeechModel) -> Transcribing:
        read = routed.operation.read_dictation
        assert read, "only an operation that transcribes has a speech model's task"
        incoming, is_small = await self._guarding.request_for(routed, model.name, model)
        dictation = read(incoming.fields)
        if dictation.language:
            dictation = replace(dictation, language=model.whisper.language_code(dictation.language))
        hint, is_cut = await compute(is_small, partial(model.whisper.hint_of, dictation.prompt))
        if is_cut:
            dictation = replace(dictation, dropped=dictation.dropped | {"prompt.start"})

        recording = await self._recordings.of(_upload_of(routed), routed.caller)
        await budgeting.reserve_audio(routed, model.name, recording.duration_s)
        return Transcribing(
            routed=routed,
            plan=structs.replace(routed.bare_plan(), delivery=Delivery(stream=dictation.stream)),
            result=AttemptResult(model.name),
            model=model,
            recording=recording,
            dictation=dictation,
            hint=hint,
        )

    async def relaying(self, routed: RoutedRequest, upstream: Upstream, tried: frozenset[Backend]) -> RelayingAudio:
        own_ids = self._upstream_ids.of(routed.key, upstream.config)
        checked, is_small = await self._guarding.request_for(routed, upstream.name, upstream)
        incoming = await as_relayed(routed, upstream, checked, own_ids)
        outgoing, relay = await compute(
            is_small, partial(upstream.endpoint.prepare, incoming, routed.bare_plan(), False)
        )
        if own_ids:
            await own_ids.check(outgoing.reach.references)

        plan = relay.reply
        measure: Measure | None = None
        measured_s = None
        if routed.operation.read_dictation:
            upload = _upload_of(routed)
            outgoing = await asyncio.to_thread(_as_form, outgoing, upload, routed.config.limits.body_bytes)
            measured_s = await self._length_of_upload(routed, upload)
            seconds = measured_s or guessed_length_of(upload.size)
        else:
            plan = structs.replace(plan, delivery=Delivery(stream=True))
            measure = partial(self._length_of_speech, routed)
            seconds = guessed_speech_s(incoming.fields)

        await budgeting.reserve_audio(routed, upstream.name, seconds)
        return RelayingAudio(
            routed=routed,
            plan=plan,
            result=AttemptResult(upstream.name, is_relayed=True),
            upstream=upstream,
            outgoing=outgoing,
            relay=relay,
            tried_before=tried,
            seconds=seconds,
            is_guess=measured_s is None,
            measure=measure,
        )

    async def _length_of_upload(self, routed: RoutedRequest, upload: Upload) -> float | None:
        """Return None for a file that cannot be measured here, since the upstream may know more formats."""
        if upload.recording:
            return upload.recording.duration_s
        if not can_decode():
            return None
        try:
            return await self._recordings.length_of(upload.file, routed.caller)
        except GatewayError as error:
            if error.code == TOO_LONG:
                raise
            return None

    async def _length_of_speech(self, routed: RoutedRequest, sound: IO[bytes]) -> float | None:
        if routed.incoming.fields.get("response_format") == "pcm":
            return os.fstat(sound.fileno()).st_size / PCM_BYTES_A_SECOND
        if can_decode():
            with suppress(GatewayError):
                return await self._recordings.length_of(sound, routed.caller)
        return None


def _upload_of(routed: RoutedRequest) -> Upload:
    if routed.upload is None:
        raise invalid("file", "it is required")
    return routed.upload


def _as_form(outgoing: Outgoing, upload: Upload, most_bytes: int) -> Outgoing:
    if upload.size > most_bytes:
        message = f"A recording for an upstream may have up to {most_bytes} bytes."
        raise GatewayError(message, 413, "request_too_large", "file")
    content = os.pread(upload.file.fileno(), upload.size, 0)
    body, content_type = form_of(load(outgoing.body), upload.name or file_name_for(content), upload.media_type, content)
    return replace(outgoing, body=body, headers=outgoing.headers | {"content-type": content_type})
