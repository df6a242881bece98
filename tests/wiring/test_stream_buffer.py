"""Bytes that go straight to the client's socket, mixed with those that wait for the reader."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployments.ingress.streams.buffer import StreamBuffer


async def read(buffer, write):
    has_ended = False
    while not has_ended:
        data = await buffer.take(write)
        has_ended = buffer.has_ended
        await write(data)


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@given(st.lists(st.integers(0, 4), max_size=30), st.lists(st.integers(0, 3), max_size=30))
def test_bytes_keep_their_order_however_the_writes_wait(pauses, stalls):
    async def run():
        buffer, written, waits = StreamBuffer(), bytearray(), iter(stalls)

        async def write(data):
            for _ in range(next(waits, 0)):
                asyncio.get_running_loop().call_soon((drained := asyncio.Future()).set_result, None)
                await drained
            written.extend(data)

        reader = asyncio.create_task(read(buffer, write))
        for byte, pause in enumerate(pauses):
            await turns(pause)
            buffer.put(bytes([byte]))
        buffer.end(b"end", None)
        await reader
        return written

    assert asyncio.run(run()) == bytes(range(len(pauses))) + b"end"


def test_what_comes_together_is_one_write_and_a_blocked_reader_has_a_backlog():
    async def run():
        buffer, written, is_drained = StreamBuffer(), [], asyncio.Event()

        async def write(data):
            await is_drained.wait()
            written.append(data)

        is_drained.set()
        reader = asyncio.create_task(read(buffer, write))
        await turns(1)
        buffer.put(b"n")
        buffer.put(b"ow")
        await turns(1)
        assert written == [b"now"]
        is_drained.clear()
        buffer.put(b"blocked")
        await turns(3)
        buffer.put(b"behind")
        assert (written, buffer.backlog_bytes) == ([b"now"], 6)
        reader.cancel()
        await asyncio.wait([reader])
        assert (reader.cancelled(), list(is_drained._waiters)) == (True, [])

    asyncio.run(run())


def test_a_failed_write_reaches_its_reader_and_not_the_link():
    async def write(data):
        raise ConnectionResetError

    async def run():
        buffer = StreamBuffer()
        reader = asyncio.create_task(read(buffer, write))
        await turns(1)
        buffer.put(b"a")
        buffer.put(b"b")
        with pytest.raises(ConnectionResetError):
            await reader

    asyncio.run(run())
