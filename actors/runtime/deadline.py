"""Making a long wait say why it waits, and end when its timeout has passed."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TypeVar

from headrace.storage.errors import StallError

HEARTBEAT = 0.25  # Seconds between two looks at an actor.
FIRST_REPORT = 10.0  # Seconds until a wait is logged. The gap then doubles.
_RECHECK = 0.5  # Seconds after which a waiter looks again, as a dead process notifies nobody.

T = TypeVar("T")

_log = logging.getLogger("headrace")


class Deadline:
    """The clock of one wait by `who`. A `quiet` one never logs, and a `slow` one logs later.

    Attributes:
        reason: What the wait was last for, as the end of "waited for".
    """

    def __init__(
        self, who: str, timeout: float | None = None, *, quiet: bool = False, slow: bool = False
    ) -> None:
        self.timeout = timeout
        self.reason: str | None = None
        self._who = who
        self._began = monotonic()
        self._report_at = math.inf if quiet else FIRST_REPORT * (3 if slow else 1)

    def allow(self, reason: str) -> float:
        """How long to sleep before looking again. Logs or raises StallError when it is time."""
        self.reason, waited = reason, monotonic() - self._began
        if self.timeout is not None and waited >= self.timeout:
            raise StallError(f"{self._who} waited {waited:.1f} s for {reason}")
        if waited >= self._report_at:
            self._report_at *= 2
            _log.warning("%s has waited %.0f s for %s", self._who, waited, reason)
        return _RECHECK if self.timeout is None else min(_RECHECK, self.timeout - waited)

    async def wait(
        self, work: Awaitable[T], reason: str, undo: Callable[[T], None] | None = None
    ) -> T:
        """Await another process's answer. It gets half a second even if the time is up.

        `undo` gets an answer that came just as this wait was cancelled.
        """
        task, allowed = asyncio.ensure_future(work), _RECHECK
        try:
            while not (await asyncio.wait([task], timeout=allowed))[0]:
                allowed = self.allow(reason)
        except BaseException:
            if not (task.cancel() or task.cancelled() or task.exception()) and undo:
                undo(task.result())
            raise
        return task.result()


async def answered(call: Awaitable[T], who: str, what: str, limit: float | None) -> T:
    """Await an actor's answer, or raise StallError after `limit` seconds.

    Time is counted in this loop's own ticks, so that an actor isn't blamed when it was this
    process that stood still.
    """
    task, waited = asyncio.ensure_future(call), 0.0
    deadline = Deadline("The supervisor", slow=True)
    try:
        while not (await asyncio.wait([task], timeout=_RECHECK))[0]:
            waited += _RECHECK
            if limit is not None and waited > limit + _RECHECK:
                raise StallError(f"It hung: it took more than {limit:g} s to {what}.")
            deadline.allow(f"{who} to {what}.")
        return task.result()
    finally:
        task.cancel()
