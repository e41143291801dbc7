"""Sampling ahead of the learner, on a thread that goes on while the learner computes."""

import asyncio
import concurrent.futures
import re
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from headrace.storage.errors import StallError
from headrace.storage.schema import Array
from headrace.storage.threads import LoopThread, shielded

Fetched = tuple[Any, Array]  # A batch, and its keys.


class Prefetcher:
    """Keeps `depth` batches ready or on the way. Those never taken go to `give_back`."""

    def __init__(
        self,
        fetch: Callable[[float | None], Coroutine[Any, Any, Fetched]],
        give_back: Callable[[Array], None],
        depth: int,
    ) -> None:
        self._fetch, self._give_back = fetch, give_back
        self._thread = LoopThread("headrace-prefetch")
        self._one_at_a_time = asyncio.Lock()
        self._ahead = deque(self._thread.submit(self._next()) for _ in range(depth))

    async def _next(self) -> Fetched:
        async with self._one_at_a_time:
            return await self._fetch(None)

    async def take(self, timeout: float | None) -> Any:
        while not (first := self._ahead[0]).done():
            waiting = asyncio.ensure_future(_settled(first))
            try:
                if not (await asyncio.wait([waiting], timeout=timeout))[0]:
                    return await self._last_try(timeout)
            finally:
                waiting.cancel()
        self._ahead.popleft()
        self._ahead.append(self._thread.submit(self._next()))
        return first.result()[0]

    async def _last_try(self, waited: float | None) -> Any:
        """Only a fetch of its own can tell the caller what holds the batch up."""
        try:
            return (await self._fetch(0.0))[0]
        except StallError as error:
            reason = re.sub(r"waited \S+ s", f"waited {waited:.1f} s", str(error), count=1)
            raise type(error)(reason) from None

    def close(self) -> None:
        self._thread.stop()
        while self._ahead:
            self._ahead.pop().add_done_callback(self._discard)

    def _discard(self, future: concurrent.futures.Future[Fetched]) -> None:
        if not future.cancelled() and future.exception() is None:
            self._give_back(future.result()[1])


async def _settled(future: concurrent.futures.Future[Fetched]) -> None:
    await asyncio.gather(shielded(future), return_exceptions=True)
