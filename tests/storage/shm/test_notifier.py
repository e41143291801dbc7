"""No ring is missed. Each wait here would outlast the test's timeout if one were."""

import asyncio
import sys

from headrace.storage.shm.memory import Segment
from headrace.storage.shm.notifier import Bell
from headrace.storage.threads import background

FOR_EVER = 3600


async def test_a_ring_between_listening_and_waiting_is_heard():
    bell = Bell(Segment.create(64), 0)
    heard = bell.heard()
    bell.ring()
    await bell.wait(heard, FOR_EVER)
    assert bell.heard() != heard


async def test_another_process_wakes_the_waiters_of_every_loop():
    segment = Segment.create(64)
    bell = Bell(segment, 0)
    heard = bell.heard()
    waits = asyncio.gather(bell.wait(heard, FOR_EVER), background().run(bell.wait(heard, FOR_EVER)))
    await bell.wait(heard, 0.01)
    assert not waits.done()
    ringer = (
        "from headrace.storage.shm.notifier import Bell; from headrace.storage.shm.memory import *;"
        f"Bell(Segment.open({segment.handle!r}), 0).ring()"
    )
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", ringer)
    assert await process.wait() == 0
    await waits
