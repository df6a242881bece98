"""Bytes that go straight to the client's socket, mixed with those that wait for the reader."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployments.ingress.inbox import Inbox


async def read(inbox, write):
    has_ended = False
    while not has_ended:
        data = await inbox.take(write)
        has_ended = inbox.has_ended
        await write(data)


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@given(st.lists(st.integers(0, 4), max_size=30), st.lists(st.integers(0, 3), max_size=30))
def test_bytes_keep_their_order_however_the_writes_wait(pauses, stalls):
    async def run():
        inbox, written, waits = Inbox(), bytearray(), iter(stalls)

        async def write(data):
            for _ in range(next(waits, 0)):
                asyncio.get_running_loop().call_soon((drained := asyncio.Future()).set_result, None)
                await drained
            written.extend(data)

        reader = asyncio.create_task(read(inbox, write))
        for byte, pause in enumerate(pauses):
            await turns(pause)
            inbox.put(bytes([byte]))
        inbox.end(b"end", None)
        await reader
        return written

    assert asyncio.run(run()) == bytes(range(len(pauses))) + b"end"


def test_what_comes_together_is_one_write_and_a_blocked_reader_has_a_backlog():
    async def run():
        inbox, written, is_drained = Inbox(), [], asyncio.Event()

        async def write(data):
            await is_drained.wait()
            written.append(data)

        is_drained.set()
        reader = asyncio.create_task(read(inbox, write))
        await turns(1)
        inbox.put(b"n")
        inbox.put(b"ow")
        await turns(1)
        assert written == [b"now"]
        is_drained.clear()
        inbox.put(b"blocked")
        await turns(3)
        inbox.put(b"behind")
        assert (written, inbox.backlog_bytes) == ([b"now"], 6)
        reader.cancel()
        await asyncio.wait([reader])
        assert (reader.cancelled(), list(is_drained._waiters)) == (True, [])

    asyncio.run(run())


def test_a_failed_write_reaches_its_reader_and_not_the_link():
    async def write(data):
        raise ConnectionResetError

    async def run():
        inbox = Inbox()
        reader = asyncio.create_task(read(inbox, write))
        await turns(1)
        inbox.put(b"a")
        inbox.put(b"b")
        with pytest.raises(ConnectionResetError):
            await reader

    asyncio.run(run())
