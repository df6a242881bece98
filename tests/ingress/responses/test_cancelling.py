"""A cancellation takes effect at whichever turn of the event loop it comes."""

import asyncio
from concurrent.futures import Executor, Future

import pytest

from deployments.store import objects
from deployments.store.leases import Lease
from deployments.store.objects import Object
from deployments.store.store import Store
from deployments.store.workers import Workers
from gateway.config.live import StoreConfig

TURNS = range(8)


class AtOnce(Executor):
    """In place of the store's threads, so that an answer comes at the same turn in every run."""

    def submit(self, work):
        (done := Future()).set_result(work())
        return done


@pytest.fixture
def store(tmp_path):
    store = Store(StoreConfig(url=f"sqlite:///{tmp_path}/store.db"))
    store._reading_threads = store._writing_threads = store._workers_threads = AtOnce()
    return store


async def pass_turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.mark.parametrize("turns", TURNS)
def test_a_reader_of_the_store_ends(store, turns):
    async def read():
        for _ in TURNS:
            await store.read(objects.abandoned)

    async def run():
        reading = asyncio.create_task(read())
        await pass_turns(turns)
        assert reading.cancel()
        with pytest.raises(asyncio.CancelledError):
            await reading

    asyncio.run(run())


@pytest.mark.parametrize("turns", TURNS)
def test_work_is_handed_over(store, turns):
    endings = []

    async def work(lease):
        try:
            for _ in TURNS:
                await lease.write()
        except asyncio.CancelledError:
            endings.append("cancelled")
            raise

    async def run():
        new = Object("resp_1", "kind", "ada", 2**40, {})
        lease = await Lease.create(store, new, lambda at: objects.create(at, new), undo=None)
        workers = Workers(lambda: store)
        workers.run(lease, work(lease))
        await pass_turns(turns)
        workers.hand_over()
        await workers.stop()
        return len(workers), await store.read(objects.abandoned)

    assert (*asyncio.run(run()), endings) == (0, ["resp_1"], ["cancelled"])
