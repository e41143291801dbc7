"""The queue keeps order, is bounded, and loses nothing to a cancelled wait or a lost consumer."""

import asyncio
import copy

import pytest

from headrace.actors.transport.queue import (
    LocalReceiver,
    Producer,
    QueueAddress,
    RemoteReceiver,
    Sender,
)
from headrace.storage.errors import WorkerError
from headrace.storage.schema import Field

KEY = ("value",)
SCHEMA = {KEY: Field((), "int64")}


class Distant:
    """The producer's actor as another machine sees it: every answer is a copy."""

    node = "elsewhere"

    def __init__(self, sender):
        self.sender = sender

    async def call(self, method, name, *args):
        if method is Producer.pull:
            return copy.deepcopy(await self.sender.pull(*args))
        return self.sender.release(*args)


@pytest.fixture
async def sender():
    sender = Sender(2)
    yield sender
    sender.close()


@pytest.fixture(params=["local", "remote"])
async def connect(request, sender):
    receivers = []

    def connect():
        local = request.param == "local"
        source = QueueAddress(Distant(sender), "queue", sender.address)
        receivers.append(LocalReceiver(sender.address) if local else RemoteReceiver(source))
        return receivers[-1]

    yield connect
    for receiver in receivers:
        receiver.close()


async def put(sender, value, size=3):
    slot = await sender.reserve()
    slot.fit(SCHEMA, (size,))[KEY][:] = value
    sender.commit(slot, value)
    return slot


async def turns():
    for _ in range(20):
        await asyncio.sleep(0)


async def test_items_arrive_whole_and_in_order_as_slots_grow_and_shrink(sender, connect):
    sizes = [1 + 997 * n % 3000 for n in range(100)]

    async def produce():
        for value, size in enumerate(sizes):
            await put(sender, value, size)

    receiver, producer = connect(), asyncio.create_task(produce())
    for value, size in enumerate(sizes):
        item = await receiver.get()
        assert (item.note, item.arrays[KEY].tolist()) == (value, [value] * size)
        receiver.release(item)
    await producer


async def test_a_schema_may_be_larger_than_a_message(sender, connect):
    schema = {(f"agent_{n}", "observation"): Field((), "int64") for n in range(8000)}
    receiver, slot = connect(), await sender.reserve()
    slot.fit(schema, (2,))["agent_7999", "observation"][:] = 7
    sender.commit(slot)
    item = await asyncio.wait_for(receiver.get(), 20)
    assert (item.schema, item.arrays["agent_7999", "observation"].tolist()) == (schema, [7, 7])


async def test_a_full_queue_makes_the_producer_wait_for_a_release(sender, connect):
    receiver = connect()
    await put(sender, 0)
    await put(sender, 1)
    third, item = asyncio.create_task(put(sender, 2)), await receiver.get()
    await turns()
    assert not third.done()
    assert item.arrays[KEY].tolist() == [0, 0, 0]
    receiver.release(item)
    await third


async def test_a_reply_and_its_arrays_come_back_in_the_slot(sender, connect):
    receiver, slot = connect(), await put(sender, 5)
    item = await receiver.get()
    receiver.release(item, "doubled", {KEY: item.arrays[KEY] * 2})
    await sender.returned(slot)
    assert (slot.reply, slot.arrays[KEY].tolist()) == ("doubled", [10, 10, 10])


@pytest.mark.parametrize("delay", range(4))
async def test_a_cancelled_get_loses_nothing(sender, connect, delay):
    receiver = connect()
    waiting = asyncio.create_task(receiver.get())
    await turns()
    await put(sender, 7)
    for _ in range(delay):
        await asyncio.sleep(0)
    waiting.cancel()
    await asyncio.wait([waiting])
    assert (await receiver.get() if waiting.cancelled() else waiting.result()).note == 7


async def test_a_cancelled_reserve_skips_no_slot(sender, connect):
    receiver = connect()
    await put(sender, 0)
    await put(sender, 1)
    waiting = asyncio.create_task(sender.reserve())
    await turns()
    waiting.cancel()
    receiver.release(await receiver.get())
    await put(sender, 2)
    assert [(await receiver.get()).arrays[KEY][0] for _ in range(2)] == [1, 2]


async def test_a_new_consumer_gets_all_that_was_not_released(sender, connect):
    first = connect()
    await put(sender, 0)
    await put(sender, 1)
    first.release(await first.get())
    await put(sender, 2)
    await first.get()
    first.close()
    second = connect()
    assert [(await second.get()).arrays[KEY][0] for _ in range(2)] == [1, 2]


async def test_a_remote_consumer_goes_on_after_calls_that_fail(sender):
    class Failing(Distant):
        failed = frozenset()

        async def call(self, method, *args):
            if method not in self.failed:
                self.failed |= {method}
                raise WorkerError("no room for the answer")
            return await super().call(method, *args)

    receiver = RemoteReceiver(QueueAddress(Failing(sender), "queue", sender.address))
    slot = await put(sender, 5)
    receiver.release(await receiver.get(), "taken")
    assert (await sender.returned(slot)).reply == "taken"
    receiver.close()


async def test_a_repeated_release_frees_no_later_item(sender):
    for value in range(3):
        await put(sender, value)
        sender.release(0, None)
    assert list(sender.pending) == [1, 2]


async def test_a_consumer_learns_that_the_producer_has_ended(sender):
    receiver = LocalReceiver(sender.address)
    await put(sender, 0)
    await receiver.get()
    sender.close()
    with pytest.raises(ConnectionError):
        await receiver.get()
    with pytest.raises(ConnectionError):
        LocalReceiver(sender.address)
