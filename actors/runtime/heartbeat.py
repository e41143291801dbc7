"""Pacing an actor's answers to its supervisor, which has one call outstanding at all times."""

import asyncio
import contextlib
from collections.abc import Awaitable
from time import monotonic
from typing import Generic, TypeVar

from headrace.actors.runtime.deadline import answered
from headrace.storage.errors import StallError

T = TypeVar("T")

HEARTBEAT = 0.25  # Seconds between an actor's answers.
IDLE_HEARTBEAT = 1.0  # The same for one that has no news.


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


class Unheard(Generic[T]):
    """Numbered news, which goes into every answer until a call says that it was heard.

    So answers may overtake each other, or be dropped, and the listener still gets all, in order.
    """

    def __init__(self) -> None:
        self._news: dict[int, T] = {}
        self._latest = 0

    def after(self, heard: int, newest: T) -> dict[int, T]:
        self._latest += 1
        self._news = {n: news for n, news in self._news.items() if n > heard}
        self._news[self._latest] = newest
        return self._news


async def in_time(
    call: Awaitable[T], who: str, what: str, step_timeout: float | None, spare: float
) -> T:
    """Await an actor that runs the user's code, for up to `spare` seconds beyond `step_timeout`."""
    try:
        return await answered(call, who, what, step_timeout and step_timeout + spare)
    except StallError as error:
        raise StallError(f"{error} If that is normal, raise step_timeout.") from None
