"""Sampling ahead of the learner, on a thread that goes on while the learner computes."""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from headrace.actors.runtime.deadline import Deadline
from headrace.storage.columns import cuda
from headrace.storage.threads import LoopThread, settled

T = TypeVar("T")

_LOOK = 0.5  # Seconds that a fetch which names no obstacle gets, however short the timeout.


class Prefetcher(Generic[T]):
    """Keeps `depth` results of `fetch` ready or on the way. Those never taken go to `give_back`."""

    def __init__(
        self, fetch: Callable[[Deadline], Awaitable[T]], give_back: Callable[[T], None], depth: int
    ) -> None:
        self._fetch, self._give_back = fetch, give_back
        self._adopt_stream = cuda.lend_stream()
        self._thread = LoopThread("headrace-prefetch")
        self._one_at_a_time, self._taking = asyncio.Lock(), threading.Lock()
        self._fetching = Deadline("A learner")
        self._ahead = deque(self._thread.submit(self._next()) for _ in range(depth))

    async def _next(self) -> T:
        async with self._one_at_a_time:
            # The timeout is the taker's. One that never comes has the fetch name what it waits for.
            self._fetching = Deadline("A learner", float("inf"))
            self._adopt_stream()
            return await self._fetch(self._fetching)

    async def take(self, timeout: float | None) -> T:
        deadline = Deadline("A learner", timeout, quiet=True)
        while True:
            with self._taking:
                if not self._ahead:
                    raise StopAsyncIteration
                if (first := self._ahead[0]).done():
                    self._ahead.popleft()
                    self._ahead.append(self._thread.submit(self._next()))
                    return first.result()
            reason = self._fetching.reason
            allowed = deadline.allow(reason) if reason else min(_LOOK, (timeout or _LOOK) + 0.01)
            await asyncio.wait([settled(first)], timeout=allowed)

    def close(self) -> None:
        self._thread.stop()
        with self._taking:
            ahead, self._ahead = self._ahead, deque()
        for future in reversed(ahead):
            future.add_done_callback(self._discard)

    def _discard(self, future: Future[T]) -> None:
        if not future.cancelled() and future.exception() is None:
            self._give_back(future.result())
