"""Pacing an actor's answers to its supervisor, which has one call outstanding at all times."""

import asyncio
import contextlib
from time import monotonic


class Heartbeat:
    """Times are counted from the last answer.

    Waiting anew after a long step would make one heartbeat take two steps, and look like a hang.
    """

    def __init__(self) -> None:
        self._answered = 0.0

    async def wait(self, seconds: float, unless: asyncio.Event) -> None:
        """Return `seconds` after the last answer, or once the event is set."""
        if (left := self._answered + seconds - monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await unless.wait()

    def answer(self) -> None:
        self._answered = monotonic()
