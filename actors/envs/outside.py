"""Running an env's code as if no event loop were running, so that it can run one of its own.

An actor's calls run in a task of its loop, where `asyncio.run` refuses to. The functions that hide
both are those that asyncio exports for other implementations of a loop. An env blocks the actor's
loop in any case, so nothing else can run meanwhile and notice.
"""

import asyncio
from asyncio import _enter_task, _get_running_loop, _leave_task, _set_running_loop
from typing import Any


class OutsideLoop:
    """A scope for one thread's tasks. Nothing may be awaited in it."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._task: Any = None
        # Playwright's sync API leaves its loop marked as running, and expects to find it so.
        self._theirs: asyncio.AbstractEventLoop | None = None
        self._spare = asyncio.new_event_loop()  # What get_event_loop() gives an env.
        asyncio.set_event_loop(self._spare)

    def __enter__(self) -> None:
        self._task = asyncio.current_task(self._loop)
        _leave_task(self._loop, self._task)
        _set_running_loop(self._theirs)

    def __exit__(self, *exception: object) -> None:
        self._theirs = _get_running_loop()
        _set_running_loop(self._loop)
        _enter_task(self._loop, self._task)

    def close(self) -> None:
        if not self._spare.is_running():
            self._spare.close()
