"""The queue keeps order, is bounded, and loses nothing to a cancelled wait or a lost consumer."""

import asyncio
import copy

import pytest

from headrace.actors.transport.queue import LocalInlet, Outlet, Producer, RemoteInlet, Source
from headrace.storage.errors import WorkerError
from headrace.storage.schema import Field

KEY = ("value",)
SCHEMA = {KEY: Field((), "int64")}


class Distant:
    """The producer's actor as another machine sees it: every answer is a copy."""

    node = "elsewhere"

    def __init__(self, outlet):
        self.outlet = outlet

    async def call(self, method, name, *args):
        if method is Producer.pull:
            return copy.deepcopy(await self.outlet.pull(*args))
        return self.outlet.release(*args)


@pytest.fixture
async def outlet():
    outlet = Outlet(2)
    yield outlet
    outlet.close()


@pytest.fixture(params=["local", "remote"])
async def connect(request, outlet):
    inlets = []

    def connect():
        local = request.param == "local"
        source = Source(Distant(outlet), "queue", outlet.address)
        inlets.append(LocalInlet(outlet.address) if local else RemoteInlet(source))
        return inlets[-1]

    yield connect
    for inlet in inlets:
        inlet.close()


async def put(outlet, value, size=3):
    slot = await outlet.reserve()
    slot.fit(SCHEMA, (size,))[KEY][:] = value
    outlet.commit(slot, value)
    return slot


async def turns():
    for _ in range(20):
        await asyncio.sleep(0)


async def test_items_arrive_whole_and_in_order_as_slots_grow_and_shrink(outlet, connect):
    sizes = [1 + 997 * n % 3000 for n in range(100)]

    async def produce():
        for value, size in enumerate(sizes):
            await put(outlet, value, size)

    inlet, producer = connect(), asyncio.create_task(produce())
    for value, size in enumerate(sizes):
        item = await inlet.get()
        assert (item.note, item.arrays[KEY].tolist()) == (value, [value] * size)
        inlet.release(item)
    await producer


async def test_a_full_queue_makes_the_producer_wait_for_a_release(outlet, connect):
    inlet = connect()
    await put(outlet, 0)
    await put(outlet, 1)
    third, item = asyncio.create_task(put(outlet, 2)), await inlet.get()
    await turns()
    assert not third.done()
    assert item.arrays[KEY].tolist() == [0, 0, 0]
    inlet.release(item)
    await third


async def test_a_reply_and_its_arrays_come_back_in_the_slot(outlet, connect):
    inlet, slot = connect(), await put(outlet, 5)
    item = await inlet.get()
    inlet.release(item, "doubled", {KEY: item.arrays[KEY] * 2})
    await outlet.returned(slot)
    assert (slot.reply, slot.arrays[KEY].tolist()) == ("doubled", [10, 10, 10])


@pytest.mark.parametrize("delay", range(4))
async def test_a_cancelled_get_loses_nothing(outlet, connect, delay):
    inlet = connect()
    waiting = asyncio.create_task(inlet.get())
    await turns()
    await put(outlet, 7)
    for _ in range(delay):
        await asyncio.sleep(0)
    waiting.cancel()
    await asyncio.wait([waiting])
    assert (await inlet.get() if waiting.cancelled() else waiting.result()).note == 7


async def test_a_cancelled_reserve_skips_no_slot(outlet, connect):
    inlet = connect()
    await put(outlet, 0)
    await put(outlet, 1)
    waiting = asyncio.create_task(outlet.reserve())
    await turns()
    waiting.cancel()
    inlet.release(await inlet.get())
    await put(outlet, 2)
    assert [(await inlet.get()).arrays[KEY][0] for _ in range(2)] == [1, 2]


async def test_a_new_consumer_gets_all_that_was_not_released(outlet, connect):
    first = connect()
    await put(outlet, 0)
    await put(outlet, 1)
    first.release(await first.get())
    await put(outlet, 2)
    await first.get()
    first.close()
    second = connect()
    assert [(await second.get()).arrays[KEY][0] for _ in range(2)] == [1, 2]


async def test_a_remote_consumer_goes_on_after_calls_that_fail(outlet):
    class Failing(Distant):
        failed = frozenset()

        async def call(self, method, *args):
            if method not in self.failed:
                self.failed |= {method}
                raise WorkerError("no room for the answer")
            return await super().call(method, *args)

    inlet = RemoteInlet(Source(Failing(outlet), "queue", outlet.address))
    slot = await put(outlet, 5)
    inlet.release(await inlet.get(), "taken")
    assert (await outlet.returned(slot)).reply == "taken"
    inlet.close()


async def test_a_repeated_release_frees_no_later_item(outlet):
    for value in range(3):
        await put(outlet, value)
        outlet.release(0, None)
    assert list(outlet.pending) == [1, 2]


async def test_a_consumer_learns_that_the_producer_has_ended(outlet):
    inlet = LocalInlet(outlet.address)
    await put(outlet, 0)
    await inlet.get()
    outlet.close()
    with pytest.raises(ConnectionError):
        await inlet.get()
    with pytest.raises(ConnectionError):
        LocalInlet(outlet.address)
