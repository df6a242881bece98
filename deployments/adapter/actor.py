"""The stream adapter's actor has a socket to the ingress that owns it, and a port that replicas connect to."""

import asyncio
import os
import secrets
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import ray
import tokenizers

from deployments.adapter.local_streams import LocalStreams
from deployments.adapter.outbox import Outbox
from deployments.adapter.relayed_streams import RelayedStreams
from deployments.link.channel import GREETING_TIMEOUT_S, MAX_GREETING_BYTES, Channel
from deployments.link.messages import (
    FRAME_VERSION,
    AdapterAddress,
    Command,
    Feed,
    Hello,
    Open,
    Ping,
    Progress,
    Step,
    Welcome,
)
from deployments.util.gc_tuning import paused_garbage_collector, tune_garbage_collector
from deployments.util.imports import hide_torch_from_transformers
from deployments.util.log import logger
from deployments.util.tasks import spawn
from deployments.util.threads import favour_event_loop
from gateway.config.models import ModelSpec
from gateway.conversation import ReplyPlan
from gateway.formats.families import ModelFormat
from gateway.formats.parsers import Parsers
from gateway.postprocess.reply import LocalReply
from gateway.postprocess.vocabulary import Vocabulary
from gateway.tokenizer import forget_tokenizers, tokenizer_of

_NO_STREAM = -1  # the ingress numbers its streams upward from 0


@dataclass(frozen=True)
class AdapterModel:
    """This is what the adapter needs of one version of a model. While a model is replaced, the adapter has two."""

    tokenizer_json: str  # with this, most models need only `tokenizers`, which loads in a second
    fingerprint: str
    spec: ModelSpec
    format: ModelFormat
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def load(self) -> Callable[[ReplyPlan], LocalReply]:
        """Load the tokenizer and the parsers, and return a function that starts a reply with them."""
        backend = tokenizers.Tokenizer.from_str(self.tokenizer_json)
        parsers = None
        if self.format.has_parser:
            parsers = Parsers(self.format, backend, partial(tokenizer_of, self.spec))
        return partial(LocalReply, vocabulary=Vocabulary(backend), parsers=parsers)


class StreamAdapter:
    """Each ingress replica runs one of these as an actor. Its public methods are Ray calls, and carry no tokens."""

    def __init__(self, models: list[AdapterModel]) -> None:
        has_own_process = ray.is_initialized() and ray.get_runtime_context().get_actor_id()
        if has_own_process:
            hide_torch_from_transformers()

        self._fingerprints = {model.id: (model.spec.name, model.fingerprint) for model in models}
        self._reply_makers = {model.id: model.load() for model in models}
        self._secret = secrets.token_hex(32)
        self._newest_stream = _NO_STREAM
        self._stream_opened = asyncio.Event()

        favour_event_loop()
        tune_garbage_collector()

    async def start(self, ingress_socket: str, host: str) -> AdapterAddress:
        """Connect to the ingress, open a port for replicas, and return that port's address."""
        reader, writer = await asyncio.open_unix_connection(ingress_socket)
        ingress = Channel(reader, writer)
        self._outbox = Outbox(ingress)
        self._local = LocalStreams(self._reply_makers, self._outbox)
        self._relayed = RelayedStreams(self._outbox)

        self._server = await asyncio.start_server(self._serve_replica, host, 0)
        spawn(self._serve_ingress(ingress))
        port = self._server.sockets[0].getsockname()[1]
        return AdapterAddress(host, port, self._secret)

    async def add(self, model: AdapterModel, in_use: list[str]) -> None:
        """Load a model, and drop those whose ids are not `in_use`. A dropped model's open streams go on."""
        is_new_version = any(name == model.spec.name for name, _ in self._fingerprints.values())
        if is_new_version:
            forget_tokenizers()
        with paused_garbage_collector():
            self._reply_makers[model.id] = await asyncio.to_thread(model.load)
        self._fingerprints[model.id] = (model.spec.name, model.fingerprint)

        for unused in self._reply_makers.keys() - in_use:
            del self._reply_makers[unused]
            del self._fingerprints[unused]

        # Tuning runs a full collection, which would stall any stream.
        if self._newest_stream == _NO_STREAM:
            tune_garbage_collector()

    async def progress(self) -> dict[int, Progress]:
        return self._local.progress() | self._relayed.progress()

    async def inspect(self) -> dict[str, int]:
        return {"pid": os.getpid(), "streams": len(self._local) + len(self._relayed)}

    async def _serve_ingress(self, ingress: Channel) -> None:
        """Obey the ingress's commands until its socket closes."""
        try:
            async for command in ingress.frames(Command):
                if isinstance(command, Feed):
                    self._relayed.feed(command.pieces)
                    self._outbox.fed(sum(len(data) for _, data in command.pieces))
                elif isinstance(command, Ping):
                    self._outbox.sign_of_life()
                elif isinstance(command, Open):
                    await self._open(command)
                elif command.stream in self._relayed:
                    self._relayed.take_ending(command)
                else:
                    self._local.take_ending(command)
        finally:
            ingress.close()  # the ingress then starts another adapter
            self._server.close()

    async def _open(self, command: Open) -> None:
        if command.relay:
            self._relayed.open(command, command.relay)
        else:
            self._local.open(command)
        self._newest_stream = command.stream
        self._stream_opened.set()

        if command.replay:
            # A new adapter replays many streams in a row, and the ingress must not take that for a freeze.
            self._outbox.sign_of_life()
            await asyncio.sleep(0)

    async def _serve_replica(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Take one replica's frames until its connection ends."""
        link = Channel(reader, writer)
        link.notice_silence()
        try:
            if not await self._greet(link):
                return
            async for step in link.frames(Step):
                newest_in_step = max([entry.stream for entry in step], default=_NO_STREAM)
                await self._until_open(newest_in_step)
                self._local.take_step(step, link)
        finally:
            link.close()
            self._local.link_lost(link)

    async def _until_open(self, stream: int) -> None:
        """Wait for a stream's Open. The ingress calls the model as soon as it has sent one, so a token may be first."""
        while stream > self._newest_stream:
            self._stream_opened.clear()
            await self._stream_opened.wait()

    async def _greet(self, link: Channel) -> bool:
        """Answer a replica's Hello, and return whether it may send tokens. A wrong secret gets no answer."""
        try:
            async with asyncio.timeout(GREETING_TIMEOUT_S):
                hello: Hello = await link.receive(Hello, MAX_GREETING_BYTES)
        except OSError:
            return False
        if not secrets.compare_digest(hello.secret.encode(), self._secret.encode()):
            return False

        refusal = self._reason_to_refuse(hello)
        if refusal:
            logger.warning("Refused a replica of model '%s': %s.", hello.model, refusal)
        link.send(Welcome(refusal))
        return refusal is None

    def _reason_to_refuse(self, hello: Hello) -> str | None:
        if hello.version != FRAME_VERSION:
            return f"the replica writes frames of version {hello.version}, and the adapter reads {FRAME_VERSION}"
        if (hello.model, hello.fingerprint) not in self._fingerprints.values():
            return "the replica and the ingress have different tokenizers"
        return None
