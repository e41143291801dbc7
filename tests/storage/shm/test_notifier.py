"""No notification is missed. Each wait here would outlast the test's timeout if one were."""

import asyncio
import sys

from headrace.storage.shm.memory import Segment
from headrace.storage.shm.notifier import Notifier
from headrace.storage.threads import background

FOR_EVER = 3600


async def test_a_notification_between_the_mark_and_the_wait_is_noticed():
    notifier = Notifier(Segment.create(64), 0)
    mark = notifier.mark()
    notifier.notify()
    await notifier.wait(mark, FOR_EVER)
    assert notifier.mark() != mark


async def test_another_process_wakes_the_waiters_of_every_loop():
    segment = Segment.create(64)
    notifier = Notifier(segment, 0)
    mark = notifier.mark()
    waits = asyncio.gather(
        notifier.wait(mark, FOR_EVER), background().run(notifier.wait(mark, FOR_EVER))
    )
    await notifier.wait(mark, 0.01)
    assert not waits.done()
    source = (
        "from headrace.storage.shm.notifier import Notifier;"
        "from headrace.storage.shm.memory import *;"
        f"Notifier(Segment.open({segment.handle!r}), 0).notify()"
    )
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", source)
    assert await process.wait() == 0
    await waits
