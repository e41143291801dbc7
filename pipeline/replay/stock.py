"""What `batches()` does by default: it keeps a stock of batches, drawn in the cheapest way.

Small batches are drawn several in a row, as each after the first finds the caches warm. Those from
other machines come several to a call, on a thread. Any others use a thread if that proves faster.

Invariant: a batch in stock hasn't been counted. The rate limit admits it when it is taken, as it
would a sample. Drawing ahead never waits for rows: where it finds none, `sample` does the waiting.
No batch outlasts a `clear` or a `restore`.
"""

import threading
from collections import deque
from concurrent.futures import Future
from time import perf_counter
from typing import TYPE_CHECKING

from headrace.actors.replay import state
from headrace.actors.replay.sampling import Guard, Order
from headrace.actors.runtime.deadline import Deadline
from headrace.replay.access import Access
from headrace.replay.pace import Pace
from headrace.storage.columns import cuda
from headrace.storage.sample.items import Items
from headrace.storage.threads import LoopThread, settled

if TYPE_CHECKING:
    from tensordict import TensorDict

Lot = list[tuple["TensorDict", Items]]

_MOST = 16  # Batches in a lot.
_MOST_BY_PRIORITY = 2  # From other machines. On this one, none is drawn ahead of its priorities.
_LOCAL_BYTES = 1 << 20  # Of a lot, which should still be in the caches when it is used.
_REMOTE_BYTES = 16 << 20


class Stock:
    """One iterator's batches. It is a `Supply`."""

    def __init__(self, access: Access, order: Order, beta: float | None, guard: Guard) -> None:
        self._access, self._order, self._beta, self._guard = access, order, beta, guard
        self._ready = deque[tuple["TensorDict", Items]]()
        self._coming: Future[Lot] | None = None
        self._clears = 0  # The buffer's count of them when the last lot began.
        self._thread: LoopThread | None = None
        self._pace, self._lock, self._closed = Pace(), threading.RLock(), False

    def take(self) -> "TensorDict | None":
        """The next batch, if it is at hand and the rate limit admits it."""
        access, pace = self._access, self._pace
        if pace.untimed > 0 and not (self._ready or self._coming):
            if (drawn := access.sampling.at_once(self._order)) is None:
                return None
            batch = access.deliver(self._order, drawn, self._beta)
            pace.untimed -= 1
            if not pace.untimed:
                pace.restart()
            return batch
        if not access.client.current:
            access.client.check()
        with self._lock:
            if self._clears != access.client.state.words[state.CLEARS]:
                self._discard()
            if not self._ready and (coming := self._coming) and coming.done():
                self._coming = None
                self._ready += coming.result()
                if self._ready:
                    self._restock()
            if not (self._ready and access.sampling.admit(self._order)):
                return None
            batch, items = self._ready.popleft()
        access.sampling.commit(self._order, items)
        return batch

    async def next(self, timeout: float | None) -> "TensorDict":
        access, guard, deadline = self._access, self._guard, None
        while self._ready or self._coming:
            if (batch := self.take()) is not None:
                return batch
            deadline, began = deadline or Deadline("A learner", timeout), perf_counter()
            if self._ready:
                await access.sampling.wait_for_credit(deadline, guard)
            elif (coming := self._coming) and access.client.remote:
                await deadline.wait(settled(coming), f"shards {access.client.remote} to answer.")
            elif coming:
                await settled(coming)
            self._pace.waited += perf_counter() - began
            guard()
        began = perf_counter()
        batch, _ = await access.sample(self._order, self._beta, deadline or timeout, guard)
        self._pace.waited += perf_counter() - began
        with self._lock:
            if not (self._ready or self._coming or self._closed):
                self._restock()
        return batch

    def _restock(self) -> None:
        """Begin the next lot, if any is worth drawing ahead."""
        access, order, pace = self._access, self._order, self._pace
        self._clears = access.client.state.words[state.CLEARS]
        nbytes, prioritized = order.count * order.request.item_bytes, self._beta is not None
        if access.client.remote:
            most = _MOST_BY_PRIORITY if prioritized else _MOST
            self._draw_on_thread(pace.lot_size(min(most, _REMOTE_BYTES // nbytes)))
        elif pace.untimed > 0:
            return
        elif 2 * nbytes > _LOCAL_BYTES or access.transforms or order.device.type != "cpu":
            if pace.thread_pays():
                self._draw_on_thread(1)
        else:
            more = pace.run_length(1 if prioritized else min(_MOST, _LOCAL_BYTES // nbytes)) - 1
            self._ready += self._built(access.sampling.ahead_at_once(order, more))

    def _draw_on_thread(self, batches: int) -> None:
        adopt_stream = cuda.lend_stream()

        async def draw() -> Lot:
            adopt_stream()
            return self._built(await self._access.sampling.ahead(self._order, batches))

        self._thread = self._thread or LoopThread("headrace-prefetch")
        self._coming = self._thread.submit(draw())

    def _built(self, drawn: list[Items]) -> Lot:
        try:
            return [(self._access.weighted(self._order, each, self._beta), each) for each in drawn]
        except BaseException:
            self._give_back(drawn)
            raise

    def _give_back(self, drawn: list[Items]) -> None:
        for items in reversed(drawn):
            self._access.sampling.selection.give_back(items)

    def _discard(self) -> None:
        """Give back the batches in stock, and those on their way. It needs the lock."""

        def arrived(lot: Future[Lot]) -> None:
            if not lot.cancelled() and lot.exception() is None:
                self._give_back([items for _, items in lot.result()])

        ready, coming = self._ready, self._coming
        self._ready, self._coming = deque(), None
        if coming:
            coming.add_done_callback(arrived)
        self._give_back([items for _, items in ready])

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._discard()
        if self._thread:
            self._thread.stop()
