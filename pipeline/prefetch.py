"""The iterators that users get, and how `batches()` draws ahead of its learner.

Invariant: no batch is handed over that was drawn before a `clear` or a `restore`. By default, none
is handed over that was drawn before any change to the buffer, so each is one that `sample` could
return at that moment. Only `prefetch=n` gives older ones, and only it uses a thread.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Generic, NamedTuple, Self, TypeVar

from headrace.actors.replay.client import Client, Guard
from headrace.actors.runtime.deadline import Deadline
from headrace.collate import Collator
from headrace.storage.columns import cuda
from headrace.storage.errors import OptionError
from headrace.storage.sample.batch import Batch
from headrace.storage.sample.samplers import Prioritized, Recent, Uniform
from headrace.storage.threads import LoopThread, after_fork, settled

if TYPE_CHECKING:
    from tensordict import TensorDict

T = TypeVar("T")

_MAX_DEPTH = 16  # Batches that are drawn together.
_LOCAL_BYTES = 1 << 19  # Of those batches, which should still be in the caches when they are used.
_REMOTE_BYTES = 16 << 20
_FIRST_LOOK = 0.5  # Seconds that a sample which names no obstacle gets, however short the timeout.


class Iteration(Generic[T]):
    """An async iterator that, unlike a generator, goes on after a step is cancelled.

    `step` is given a function to call while it waits, which ends it if the iterator was closed.
    `at_hand` gives the next value without an event loop, if it can.
    """

    def __init__(
        self,
        step: Callable[[Callable[[], None]], Awaitable[T]],
        close: Callable[[], None] = lambda: None,
        at_hand: Callable[[], T | None] = lambda: None,
    ) -> None:
        self._step, self._close, self._at_hand = step, close, at_hand
        self._going = self._inherited = False
        ended = self._ended = [False]

        def check() -> None:  # It doesn't hold the iterator, which is closed when it is dropped.
            if ended[0]:
                raise StopAsyncIteration

        self._check = check

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if not self._going:
            self._begin()
        try:
            return await self._step(self._check)
        except StopAsyncIteration:
            self.close()
            raise

    def _begin(self) -> None:
        self._check()
        if self._inherited:
            raise OptionError("This iterator was begun before a fork. Make a new one in the child.")
        self._going = True
        after_fork(self._forked)

    def _forked(self) -> None:
        self._going, self._inherited = False, True

    def _next_at_hand(self) -> T | None:
        """For `hr.sync`, which would otherwise turn to another thread."""
        return self._at_hand() if self._going else None

    def close(self) -> None:
        going, self._going, self._ended[0] = self._going, False, True
        if going:
            self._close()

    async def aclose(self) -> None:
        self.close()

    __del__ = close


class Prefetcher:
    """Draws several of one buffer's batches at once, for as long as the buffer doesn't change.

    On this machine, all but the first find the caches warm. From others, they come in one call.
    Their number doubles when all were used, and halves when the buffer changes. The rate limit
    counts a batch, and the transform sees it, only when it is handed over.

    With `ahead=False`, or where a draw has effects of its own, each batch is a plain sample.
    """

    def __init__(
        self, collator: Collator, count: int, beta: float | None, guard: Guard, *, ahead: bool
    ) -> None:
        self._collator, self._count, self._beta, self._guard = collator, count, beta, guard
        self._client, self._request = collator.client, collator.request
        # Epochs and queues use rows up, and a user's sampler or reward function may have state.
        stateless = type(self._client.sampler) in (Uniform, Prioritized, Recent)
        self._ahead = ahead and stateless and not self._client.refill and not collator.hindsight
        self._ready = deque[tuple[Batch, float | None, "TensorDict"]]()
        self._changes: object = None  # What `client.changes()` gave before those were drawn.
        self._depth = 1
        self._lock = threading.Lock()

    def take(self) -> "TensorDict | None":
        """The next batch, if it can be had with no event loop."""
        client, request = self._client, self._request
        if self._ahead and request.fitted:
            with self._lock:
                self._follow_changes()
                if not self._ready and self._depth > 1 and not client.remote:
                    self._draw_here()
                admitted = self._ready and client.admit(self._count * request.rows)
                drawn = self._ready.popleft() if admitted else None
            if drawn:
                return self._collator.deliver(*drawn)
        if batch := client.try_sample(request, self._count, self._collator.device):
            return self._collator.deliver(batch, self._beta)
        return None

    async def next(self, timeout: float | None) -> "TensorDict":
        """The next batch, for a caller whom `take` gave none."""
        client, request, device = self._client, self._request, self._collator.device
        deadline = Deadline("A learner", timeout)
        if client.remote and self._depth > 1 and not self._ready and client.limiter.may_sample():
            changes, clears = self._changes, client.clears
            drawing = client.draw_ahead(request, self._depth * self._count, device)
            if drawn := await deadline.wait(drawing, f"shards {client.remote} to answer."):
                first, *others = map(self._collated, drawn.split(self._count))
                with self._lock:
                    if self._changes == changes:  # Or another task has seen a change meanwhile.
                        self._ready += others
                if clears == client.clears and client.admit(self._count * request.rows):
                    return self._collator.deliver(*first)
        batch = await client.sample(request, self._count, device, deadline, self._guard)
        return self._collator.deliver(batch, self._beta)

    def _follow_changes(self) -> None:
        if (changes := self._client.changes()) != self._changes:
            self._ready.clear()
            self._changes, self._depth = changes, max(1, self._depth // 2)
        elif not self._ready:
            room = _REMOTE_BYTES if self._client.remote else _LOCAL_BYTES
            fitting = room // (self._count * self._request.item_work)
            self._depth = max(1, min(2 * self._depth, fitting, _MAX_DEPTH))

    def _draw_here(self) -> None:
        client, request, device = self._client, self._request, self._collator.device
        while len(self._ready) < self._depth:
            if (batch := client.try_sample(request, self._count, device, counted=False)) is None:
                break
            self._ready.append(self._collated(batch))

    def _collated(self, batch: Batch) -> "tuple[Batch, float | None, TensorDict]":
        """The arguments with which to deliver it."""
        return batch, self._beta, self._collator.collate(batch, self._beta)

    def close(self) -> None:
        self._ready.clear()


Shares = Sequence[tuple[Collator, Batch]]
"""The rows that each buffer gave for one batch."""


class Sampled(NamedTuple):
    data: "TensorDict"
    shares: Shares


class Clears:
    """How often each buffer had been cleared or restored when its rows were drawn."""

    def __init__(self, clients: Iterable[Client]) -> None:
        self._before = {client: client.clears for client in clients}

    def note(self, client: Client) -> None:
        """This buffer's rows were drawn only now."""
        self._before[client] = client.clears

    def _came_since(self, client: Client) -> bool:
        return client.clears != self._before[client]

    def outdated(self, shares: Shares) -> bool:
        """Whether some rows have since been dropped, or gone beyond `max_staleness`."""
        return any(
            self._came_since(collator.client) or collator.client.is_stale(batch)
            for collator, batch in shares
        )

    def give_back(self, shares: Shares) -> None:
        """A `clear` or a `restore` starts the rate limit anew, so it gets nothing back then."""
        for collator, batch in shares:
            counted = not self._came_since(collator.client)
            collator.client.give_back(collator.request, batch, counted)


class PrefetchThread:
    """Keeps `depth` calls of `sample` finished or under way, on a thread of its own."""

    def __init__(
        self,
        sample: Callable[[Deadline], Awaitable[Sampled]],
        clients: Sequence[Client],
        depth: int,
    ) -> None:
        if any(client.refill for client in clients):
            raise OptionError(
                "prefetch= draws on another thread, at moments that vary from run to run. With "
                "repeatable=True, leave it out."
            )
        self._sample, self._clients = sample, clients
        self._adopt_stream = cuda.lend_stream()
        self._thread = LoopThread("headrace-prefetch")
        self._one_at_a_time, self._taking = asyncio.Lock(), threading.RLock()
        self._sampling = Deadline("A learner")
        self._ahead = deque(self._thread.submit(self._next()) for _ in range(depth))

    async def _next(self) -> tuple[Sampled, Clears]:
        async with self._one_at_a_time:
            # The timeout is the learner's. One that never comes has the sample name its obstacle.
            self._sampling = Deadline("A learner", float("inf"))
            self._adopt_stream()
            clears = Clears(self._clients)
            return await self._sample(self._sampling), clears

    def take(self) -> "TensorDict | None":
        """The next batch, if it is finished."""
        with self._taking:
            while self._ahead and (first := self._ahead[0]).done():
                self._ahead.popleft()
                self._ahead.append(self._thread.submit(self._next()))
                sampled, clears = first.result()
                if not clears.outdated(sampled.shares):
                    return sampled.data
                clears.give_back(sampled.shares)
        return None

    async def next(self, timeout: float | None) -> "TensorDict":
        deadline = Deadline("A learner", timeout, quiet=True)
        while (data := self.take()) is None:
            with self._taking:
                if not self._ahead:
                    raise StopAsyncIteration
                first = self._ahead[0]
            if reason := self._sampling.reason:
                allowed = deadline.allow(reason)
            else:
                allowed = min(_FIRST_LOOK, (timeout or _FIRST_LOOK) + 0.01)
            await asyncio.wait([settled(first)], timeout=allowed)
        return data

    def close(self) -> None:
        """Give back the batches that were never taken."""
        self._thread.stop()
        with self._taking:
            ahead, self._ahead = self._ahead, deque()
        for future in reversed(ahead):
            future.add_done_callback(self._give_back)

    def _give_back(self, future: Future[tuple[Sampled, Clears]]) -> None:
        if not future.cancelled() and future.exception() is None:
            sampled, clears = future.result()
            clears.give_back(sampled.shares)
