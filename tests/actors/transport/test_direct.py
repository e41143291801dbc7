import asyncio
import contextlib
import dataclasses
import pickle
import struct
import threading

import numpy as np
import pytest

import headrace as hr
from headrace.actors.runtime.failure import ActorLostError
from headrace.actors.transport import direct
from headrace.actors.transport.direct import Channel, Listener
from headrace.storage.threads import background


async def echo(*args):
    return args


async def detour(*args):
    return "detour"


@contextlib.asynccontextmanager
async def listening(serve=echo):
    listener = Listener("127.0.0.1", serve)
    try:
        yield listener
    finally:
        await listener.close()


@pytest.mark.parametrize("size", [0, 3, 1 << 13, 3 << 20])
async def test_arrays_arrive_whole_and_writable(size):
    sent = np.arange(size), np.arange(2 * size, dtype=np.float32)[::2], np.ones((size, 2), bool)
    async with listening() as listener:
        got = await Channel(listener.port, "shard 0").call(detour, *sent)
    for mine, theirs in zip(sent, got, strict=True):
        np.testing.assert_array_equal(mine, theirs, strict=True)
        assert theirs.flags.writeable
        assert theirs.flags.aligned


async def test_calls_from_several_loops_each_get_their_own_answer():
    async with listening() as listener:
        channel = Channel(listener.port, "shard 0")
        for _ in range(3):
            calls = [channel.call(detour, n) for n in range(20)]
            answers = await asyncio.gather(*calls[:10], *map(background().run, calls[10:]))
            assert answers == [(n,) for n in range(20)]


async def test_the_answer_to_a_cancelled_call_reaches_no_other():
    entered, freed = asyncio.Event(), asyncio.Event()

    async def serve(number):
        entered.set()
        await freed.wait()
        return number

    async with listening(serve) as listener:
        channel = Channel(listener.port, "shard 0")
        first = asyncio.ensure_future(channel.call(detour, 1))
        await entered.wait()
        first.cancel()
        await asyncio.wait([first])
        freed.set()
        assert await channel.call(detour, 2) == 2


async def test_a_call_goes_on_while_the_callers_loop_is_blocked():
    served = threading.Event()

    async def serve():
        served.set()
        return 1

    async def listen():
        return Listener("127.0.0.1", serve)

    listener = await background().run(listen())
    call = asyncio.ensure_future(Channel(listener.port, "shard 0").call(detour))
    await asyncio.sleep(0)
    assert served.wait(60)
    assert await call == 1
    await background().run(listener.close())


async def test_an_error_is_raised_in_the_caller_and_the_channel_goes_on():
    async def serve(number):
        if number < 0:
            raise hr.SchemaError("negative")
        return number

    async with listening(serve) as listener:
        channel = Channel(listener.port, "shard 0")
        with pytest.raises(hr.SchemaError, match="negative"):
            await channel.call(detour, -1)
        assert await channel.call(detour, 1) == 1


async def test_a_call_whose_connection_breaks_takes_the_detour(caplog):
    async with listening() as listener:
        channel = Channel(listener.port, "shard 3")
        assert await channel.call(detour, 1) == (1,)
    assert await channel.call(detour, 2) == "detour"
    assert not caplog.text


async def test_a_port_out_of_reach_is_named_once_and_tried_again_later(caplog, monkeypatch):
    async with listening() as listener:
        channel = Channel(dataclasses.replace(listener.port, asked=bytes(32)), "shard 3")
        monkeypatch.setattr(direct, "_RETRY", 0.0)
        assert [await channel.call(detour) for _ in range(3)] == ["detour"] * 3
        channel.port = listener.port
        assert await channel.call(detour, 1) == (1,)
    assert caplog.text.count(f"Can't reach shard 3 at 127.0.0.1, port {listener.port.number}") == 1


async def test_a_dead_actor_is_not_blamed_on_the_network(caplog):
    async def lost():
        raise ActorLostError("gone")

    async with listening() as listener:
        channel = Channel(listener.port, "shard 0")
    with pytest.raises(ActorLostError, match="gone"):
        await channel.call(lost)
    assert not caplog.text


async def test_a_caller_without_the_password_is_not_served():
    served = []

    async def serve(*args):
        served.append(args)

    async with listening(serve) as listener:
        reader, writer = await asyncio.open_connection("127.0.0.1", listener.port.number)
        body = pickle.dumps((1,))
        writer.write(bytes(32) + struct.pack("<QQ", len(body), 0) + body)
        with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
            assert await reader.read() == b""
    assert not served


async def test_a_listener_without_the_password_is_not_believed():
    async with listening() as listener:
        channel = Channel(dataclasses.replace(listener.port, answered=bytes(32)), "shard 0")
        assert await channel.call(detour) == "detour"
