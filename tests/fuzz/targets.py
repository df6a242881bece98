"""Each target makes an input and returns the work that must survive it."""

import asyncio
import contextlib
import faulthandler
import random
import sys
import traceback
from functools import cache, partial

import orjson
from msgspec import msgpack

from deployments.link.channel import Channel
from deployments.link.messages import Entry, Fault, Hello, Step
from gateway import EngineChunk, GatewayError, Postprocessor, Preprocessor, TokenScore
from gateway.openapi import openapi
from gateway.protocols.common.wire import parse_body
from tests.fuzz.mutations import Mutator
from tests.support.families import FORECAST, new_tokenizer, template
from tests.support.pictures import picture, showing, showing_in_result
from tests.support.protocols import NAMES, asking
from tests.support.relaying import across, new_relay, prepared
from tests.support.upstream_replies import reply, stream

_HANG_S = 120


@cache
def _preprocessor():
    return Preprocessor(new_tokenizer(template("hermes", "qwen3")), tool_parser="hermes", reasoning_parser="qwen3")


@contextlib.contextmanager
def _only_400s():
    try:
        yield
    except GatewayError as error:
        assert error.status == 400, error.message


def _reader(protocol, chance):
    result = showing_in_result(protocol, "Done", picture("red"))
    plain = [asking(protocol, "Hi", {"forecast": FORECAST}), showing(protocol, "Look", picture("red")), result]
    samples = [{"model": "m", "stream": stream} | each for each in plain for stream in (False, True)]
    schemas = openapi([])["components"]["schemas"].values()
    mutator = Mutator(chance, [*samples, list(schemas)[::9]], [name for each in schemas for name in each["properties"]])
    while True:
        body = orjson.dumps(mutator.value(chance.choice(samples)))
        body = mutator.bytes(body) if chance.random() < 0.1 else body
        yield partial(_read, protocol, chance.choice(NAMES), body)


def _read(protocol, upstream, body):
    with _only_400s():
        prepared(protocol, upstream, parse_body(body))
    with _only_400s():
        request = _preprocessor().prepare(parse_body(body), protocol)
        msgpack.encode([request._request.conversation, request._request.parsing])
        Postprocessor(request, _preprocessor().tokenizer).push(EngineChunk([100, 200], 0, "length"))


def _sse(chance):
    replies = {name: reply(name)[0] for name in NAMES}
    mutator = Mutator(chance, replies)
    while True:
        upstream = chance.choice(NAMES)
        events = [each for each in mutator.value(replies[upstream]) if isinstance(each, dict)]
        wire = b"".join(b"data: %b\n\n" % orjson.dumps(each) for each in events)
        wire = wire if chance.random() < 0.6 else mutator.bytes(stream(upstream))
        yield partial(_relay, upstream, chance.choice(NAMES), mutator.pieces(wire))


def _relay(upstream, client, pieces):
    whole, cut = new_relay(upstream), new_relay(upstream)
    assert whole.push(b"".join(pieces)) + whole.finish() == b"".join(map(cut.push, pieces)) + cut.finish()
    assert whole.done
    across(client, upstream, asking(client, "Hi") | {"stream": True}, b"".join(pieces))


def _frames(chance):
    scored = EngineChunk([5, 6], 0, "stop", 3, [TokenScore(-1.0, [(5, -1.0)])] * 2)
    samples = [[Entry(1, 0, 0, scored), Entry(2, 0, 0, None, Fault("no", 500, None, None, 1))], Hello("s", 1, "m", "f")]
    mutator = Mutator(chance, plain := msgpack.decode(msgpack.encode(samples)))
    with asyncio.Runner() as runner:
        while True:
            body = msgpack.encode(mutator.value(plain[which := chance.randrange(2)]))
            body = mutator.bytes(body) if chance.random() < 0.5 else body
            data = len(body).to_bytes(4) + body
            pieces = mutator.pieces(mutator.bytes(data) if chance.random() < 0.2 else data)
            yield partial(_decode, runner, (Step, Hello)[which], pieces)


def _decode(runner, kind, pieces):
    async def read():
        reader = asyncio.StreamReader()
        for piece in pieces:
            reader.feed_data(piece)
        reader.feed_eof()
        with contextlib.suppress(ConnectionError):
            assert isinstance(await Channel(reader, None).receive(kind), list | Hello)

    runner.run(read())


TARGETS = {name: partial(_reader, name) for name in NAMES} | {"sse": _sse, "frames": _frames}


def run(name, seed):
    """For each input, None or a report of its fault. A hang ends the process."""
    try:
        for work in TARGETS[name](random.Random(seed)):
            faulthandler.dump_traceback_later(_HANG_S, exit=True, file=sys.__stderr__)
            try:
                work()
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                yield f"{type(error).__name__} at {place.filename}:{place.lineno}\n  {error}\n  {work.args!r}"
            else:
                yield None
    finally:
        faulthandler.cancel_dump_traceback_later()
