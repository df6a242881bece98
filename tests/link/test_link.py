"""The adapter, an uplink and the ingress's side, on real sockets in one event loop."""

import asyncio
import contextlib
import functools
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack, structs

from deployments.adapter import local_streams as streams
from deployments.adapter import outbox
from deployments.adapter import stream_output as output
from deployments.adapter.actor import AdapterModel, StreamAdapter
from deployments.engine.uplink import Uplinks
from deployments.ingress.streams.adapter_link import AdapterLink
from deployments.ingress.streams.buffer import StreamBuffer
from deployments.link.channel import Channel, LinkError
from deployments.link.messages import FRAME_VERSION, Entry, Fault, Hello, Open, Resume, Step, Stop, Welcome
from gateway import EngineChunk, GatewayError
from gateway.config.live import LiveConfig
from gateway.config.models import ModelSpec
from gateway.conversation import Delivery, ReplyPlan
from gateway.errors import overloaded, replica_lost
from gateway.formats.families import ModelFormat
from tests.support.replies import events_of, reasons_of, text_of
from tests.support.tokenizers import tokenizer_of_kind

TOKENIZER = tokenizer_of_kind("sentencepiece")
TEA = TOKENIZER.convert_tokens_to_ids("▁tea")


def in_event_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 30))

    return run


class Rig:
    def __init__(self):
        self.stats = []

    async def open(self, stop=(), stream=True, **config):
        buffer = StreamBuffer()
        plan = ReplyPlan("chat", "1", 0, "m", [3], delivery=Delivery(stream=stream, stop=list(stop)))
        return self.send_open(plan, LiveConfig(**config), buffer), buffer

    def send_open(self, plan, config, buffer, listener=None, failovers=0):
        command = Open(self.ingress.new_stream(), "m", plan, config.heartbeat_s, failovers=failovers)
        self.stats.append(stats := asyncio.Future())
        self.ingress.open(command, buffer, config, stats.set_result, listener)
        return command.stream

    async def connect(self, **changes):
        address = self.ingress.address
        channel = Channel(*await asyncio.open_connection(address.host, address.port))
        channel.send(structs.replace(Hello(address.secret, FRAME_VERSION, "m", "print"), **changes))
        return channel, await channel.receive(Welcome)


@contextlib.asynccontextmanager
async def rig():
    made, connected = Rig(), asyncio.Future()
    made.adapter = StreamAdapter(
        [
            AdapterModel(
                TOKENIZER.backend_tokenizer.to_str(), "print", ModelSpec(name="m", source="m"), ModelFormat(), "m"
            )
        ]
    )
    with tempfile.TemporaryDirectory() as folder:
        server = await asyncio.start_unix_server(lambda *ends: connected.set_result(Channel(*ends)), f"{folder}/s")
        address = await made.adapter.start(f"{folder}/s", "127.0.0.1")
        made.ingress = AdapterLink(await connected, address)
        server.close()
    running = asyncio.create_task(made.ingress.run())
    made.replica, _ = await made.connect()
    yield made
    assert (await made.adapter.inspect())["streams"] == 0
    await asyncio.gather(*made.stats)
    assert len(made.ingress) == 0
    made.replica.close()
    running.cancel()


async def read_all(buffer):
    data = await buffer.take()
    while not buffer.has_ended:
        data += await buffer.take()
    return (data + buffer.failure).decode()


def tea(stream, offset, reason=None, attempt=0, choice=0):
    return Entry(stream, attempt, offset, EngineChunk([TEA], choice, reason))


@in_event_loop
async def test_one_frame_carries_a_whole_step():
    async with rig() as r:
        opened = [await r.open() for _ in range(50)]
        uplink = await Uplinks("m", "print").to(r.ingress.address)
        frames, send = [], uplink._channel.send
        uplink._channel.send = lambda step: (frames.append(len(step)), send(step))

        async def sequence(stream):
            uplink.send(tea(stream, 0, "length"))

        await asyncio.gather(*(sequence(stream) for stream, _ in opened))
        assert [text_of(events_of(await read_all(buffer))) for _, buffer in opened] == [" tea"] * 50
        assert frames == [50]


@pytest.mark.parametrize("bad", [{"offset": 2}, {"offset": 0}, {"offset": 0, "choice": 9}])
@in_event_loop
async def test_a_gap_a_repeat_or_an_exception_ends_only_its_stream(bad):
    async with rig() as r:
        (hurt, hurt_buffer), (other, other_buffer) = await r.open(), await r.open()
        r.replica.send([tea(hurt, 0), tea(other, 0), tea(hurt, **bad), tea(other, 1, "length")])
        *text, failure, _ = events_of(await read_all(hurt_buffer))
        assert (text_of(text), reasons_of(text), failure["error"]["type"]) == (" tea", [], "server_error")
        assert text_of(events_of(await read_all(other_buffer))) == " tea tea"


@in_event_loop
async def test_tokens_of_another_attempt_or_a_closed_stream_are_stopped():
    async with rig() as r:
        closed, _ = await r.open()
        r.ingress.close(closed)
        stream, buffer = await r.open()
        r.replica.send([tea(stream, 0, attempt=3), tea(closed, 0), tea(stream, 0, "length")])
        assert [await r.replica.receive(Stop) for _ in range(2)] == [Stop(stream, 3, None), Stop(closed, 0, None)]
        assert text_of(events_of(await read_all(buffer))) == " tea"


@in_event_loop
async def test_tokens_that_overtake_their_streams_opening_wait_for_it():
    async with rig() as r:
        r.replica.send([tea(0, 0), tea(1, 0, "length")])
        r.replica.send([tea(0, 1, "length")])
        buffers = []
        for _ in range(2):
            await asyncio.sleep(0.05)
            buffers.append((await r.open())[1])
        assert [text_of(events_of(await read_all(buffer))) for buffer in buffers] == [" tea tea", " tea"]


@in_event_loop
async def test_a_stop_string_goes_back_to_the_replica():
    async with rig() as r:
        stream, buffer = await r.open(stop=["ea"])
        r.replica.send([tea(stream, 0)])
        assert await r.replica.receive(Stop) == Stop(stream, 0, 0)
        assert text_of(events_of(await read_all(buffer))) == " t"


@in_event_loop
async def test_a_call_that_returns_without_its_frames_fails(monkeypatch):
    monkeypatch.setattr(streams, "DRAIN_S", 0.01)
    async with rig() as r:
        stream, buffer = await r.open()
        r.ingress.call_ended(stream, None)
        await read_all(buffer)
        assert (buffer.error.status, buffer.is_committed) == (503, False)


@in_event_loop
async def test_a_lost_link_fails_after_the_text():
    async with rig() as r:
        stream, buffer = await r.open()
        r.replica.send([tea(stream, 0)])
        r.replica.close()
        assert text_of(events_of(await read_all(buffer))) == " tea"
        assert buffer.error.code == "replica_lost"


@pytest.mark.parametrize(("heartbeat_s", "first"), [(3600, b": ping\n\n"), (None, b"")])
@in_event_loop
async def test_headers_wait_only_so_long(monkeypatch, heartbeat_s, first):
    monkeypatch.setattr(output, "HEADER_WAIT_S", 0.01)
    async with rig() as r:
        stream, buffer = await r.open(heartbeat_s=heartbeat_s)
        assert await buffer.take() == first
        r.replica.send([tea(stream, 0, "length")])
        await read_all(buffer)


@in_event_loop
async def test_a_reply_larger_than_a_frame_arrives_whole(monkeypatch):
    monkeypatch.setattr(outbox, "_FRAME_TARGET_BYTES", 50)
    async with rig() as r:
        stream, buffer = await r.open(stream=False)
        r.replica.send([Entry(stream, 0, 0, EngineChunk([TEA] * 100, 0, "length"))])
        assert f'"content":"{" tea" * 100}"' in await read_all(buffer)


@in_event_loop
async def test_greeting():
    async with rig() as r:
        with pytest.raises(LinkError):
            await r.connect(secret="wrong")
        assert "version" in (await r.connect(version=FRAME_VERSION + 1))[1].refusal
        with pytest.raises(GatewayError, match="different tokenizers"):
            await Uplinks("m", "other print").to(r.ingress.address)


def framed(message):
    body = msgpack.encode(message)
    return len(body).to_bytes(4) + body


async def received(pieces):
    reader = asyncio.StreamReader()
    channel = Channel(reader, writer=None)

    async def feed():
        for piece in pieces:
            reader.feed_data(piece)
            await asyncio.sleep(0)
        reader.feed_eof()

    feeding, steps = asyncio.create_task(feed()), []
    with pytest.raises(LinkError):
        while True:
            steps.append(await channel.receive(Step))
    await feeding
    return steps


steps = st.lists(st.lists(st.builds(tea, st.integers(0, 2**40), st.integers(0, 999)), max_size=4), max_size=4)


@given(sent=steps, size=st.integers(1, 40), tail=st.binary(max_size=12).map(lambda junk: b"\0\0\0\5\xc1" + junk))
def test_frames_survive_any_cut_and_garbage_ends_the_link(sent, size, tail):
    data = b"".join(map(framed, sent)) + tail
    assert asyncio.run(received([data[start : start + size] for start in range(0, len(data), size)])) == sent


@given(body=st.binary(max_size=40))
def test_random_frame_is_a_step_or_a_link_error(body):
    assert all(isinstance(step, list) for step in asyncio.run(received([len(body).to_bytes(4), body])))


@in_event_loop
async def test_oversized_frame_is_refused_unread():
    reader = asyncio.StreamReader()
    reader.feed_data(b"\xff\xff\xff\xff")
    with pytest.raises(LinkError, match="over the limit"):
        await Channel(reader, writer=None).receive(Step)


class Resumes(asyncio.Queue):
    on_replica_lost = asyncio.Queue.put_nowait

    def on_first_token(self):
        pass


async def open_resumable(r, failovers, n=1, stop=()):
    buffer, resumes = StreamBuffer(), Resumes()
    plan = ReplyPlan("chat", "1", 0, "m", [3], n, Delivery(stream=True, stream_usage=True, stop=list(stop)))
    stream = r.send_open(plan, LiveConfig(), buffer, resumes, failovers=failovers)
    return stream, buffer, resumes


@in_event_loop
async def test_a_stream_goes_on_from_another_link_with_its_stop_string_half_matched():
    async with rig() as r:
        stream, buffer, resumes = await open_resumable(r, failovers=1, n=2, stop=["a tea"])
        r.replica.send([tea(stream, 0), tea(stream, 0, "length", choice=1)])
        r.replica.close()
        assert await resumes.get() == Resume(stream, 1, [[TEA], None], cause=replica_lost().message)
        r.ingress.call_ended(stream, Fault.of(replica_lost()), attempt=0)
        r.replica, _ = await r.connect()
        r.replica.send([tea(stream, 1, "length", attempt=0), tea(stream, 1, attempt=1)])
        events = events_of(await read_all(buffer))
        assert [(text_of(events, each), reasons_of(events, each)) for each in (0, 1)] == [
            (" te", ["stop"]),
            (" tea", ["length"]),
        ]
        assert (events[-2]["usage"]["prompt_tokens"], events[-2]["usage"]["completion_tokens"]) == (3, 3)


@pytest.mark.parametrize("stale", ["the first token has come", "another attempt has begun", None])
@in_event_loop
async def test_a_give_up_ends_only_the_wait_that_it_was_meant_for(stale):
    async with rig() as r:
        stream, buffer, resumes = await open_resumable(r, failovers=1)
        attempt, made, data = 0, 0, b""
        if stale == "the first token has come":
            r.replica.send([tea(stream, 0)])
            made, data = 1, await buffer.take()
        elif stale:
            r.ingress.call_ended(stream, Fault.of(replica_lost()))
            attempt = (await resumes.get()).attempt
        r.ingress.give_up(stream, overloaded(), attempt=0)
        # Commands are read in turn, so when this later stream has ended, the give-up has been read.
        later, later_buffer = await r.open()
        r.replica.send([tea(later, 0, "length")])
        await read_all(later_buffer)
        r.replica.send([tea(stream, made, "length", attempt)])
        text = text_of(events_of(data.decode() + await read_all(buffer)))
        assert (text, buffer.error and buffer.error.code) == (
            (" tea" * (made + 1), None) if stale else ("", "overloaded")
        )


@given(lengths=st.lists(st.integers(0, 3), min_size=1, max_size=5), failovers=st.integers(0, 3))
@settings(max_examples=25)
@in_event_loop
async def test_any_series_of_deaths_loses_and_repeats_nothing_and_is_bounded(lengths, failovers):
    async with rig() as r:
        stream, buffer, resumes = await open_resumable(r, failovers)
        made = 0
        for attempt, length in enumerate(lengths[: failovers + 1]):
            r.replica.send(
                [Entry(stream, attempt, 0, None), *(tea(stream, made + i, None, attempt) for i in range(length))]
            )
            r.replica.close()
            made += length
            r.replica, _ = await r.connect()
            if attempt < failovers:
                assert await resumes.get() == Resume(stream, attempt + 1, [[TEA] * made], cause=replica_lost().message)
        if survives := len(lengths) <= failovers:
            r.replica.send([tea(stream, made, "length", len(lengths))])
        assert text_of(events_of(await read_all(buffer))) == " tea" * (made + survives)
        assert (buffer.error and buffer.error.code, resumes.empty()) == (None if survives else "replica_lost", True)
