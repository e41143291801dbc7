"""Which of a queue's rows are unread.

Invariant: a row is in one claim at most, and `tail` never passes a row that is unread or claimed.
A learner claims rows, copies them, and then settles its claim: the rows are read, or unread again.
A claim that is never settled lapses, and its rows count as read, so a dead learner blocks nobody.

Everything but `release` runs under the ring's write lock.
"""

import secrets
import time

import numpy as np

from headrace.storage.ring import kernels
from headrace.storage.ring.layout import Layout
from headrace.storage.schema import Array
from headrace.storage.shm.memory import Segment

_LEASE = 100  # Ticks of a tenth of a second.
_BLOCKED = 5  # Ticks for which a writer that found no room is taken to be waiting still.
_READ_AHEAD, _REACH, _WANTED, _WANTED_UNTIL = range(4)


def new_token() -> int:
    """Names one learner's claim, in all the rings that it takes rows from."""
    return secrets.randbits(kernels.TOKEN_BITS)


def _now() -> int:
    return time.monotonic_ns() // 10**8


class Claims:
    """A row's state is 0 while unread, -1 once read, and else its claim's end and token."""

    def __init__(self, layout: Layout, meta: Segment, links: Array) -> None:
        self._words = meta.array(layout.claims, (4,), np.int64).data
        self.states = meta.array(layout.claims + 64, links.shape, np.int64)
        self._links = links

    @property
    def read_ahead(self) -> int:
        """The rows that are read, and yet in the ring."""
        return self._words[_READ_AHEAD]

    @read_ahead.setter
    def read_ahead(self, rows: int) -> None:
        self._words[_READ_AHEAD] = rows

    def take(
        self, held: range, token: int, shape: tuple[int, int], cross: bool, flush: bool
    ) -> Array:
        """Claim up to `shape[0]` runs of `shape[1]` linked rows, oldest first, as their serials.

        A run ends early, with -1s, at its episode's end, and with `flush` at its newest row.
        """
        runs, claim = np.full(shape, -1), _now() + _LEASE << kernels.TOKEN_BITS | token
        self._words[_REACH], reach = held.stop, self._words[_REACH]  # In case this process dies.
        count = kernels.claim(
            self._links, self.states, held.start, held.stop, claim, cross, flush, runs
        )
        self._words[_REACH] = max(reach, int(runs.max()) + 1)
        return runs[:count]

    def release(self, runs: Array, token: int) -> None:
        """Undo a `take`. It needs no lock, as nobody else changes a row of a running claim."""
        slots = runs[runs >= 0] % len(self.states)
        self.states[slots[self.states[slots] % (1 << kernels.TOKEN_BITS) == token]] = 0

    def settle(self, tail: int, token: int, *, read: bool) -> int:
        """End a claim, and any that has lapsed. Returns the oldest serial that isn't read."""
        reach = max(tail, self._words[_REACH])
        oldest, self._words[_READ_AHEAD] = kernels.settle(
            self.states, tail, reach, token, read, _now()
        )
        return int(oldest)

    def want(self, rows: int) -> None:
        """Note that a writer waits for room for so many rows."""
        self._words[_WANTED], self._words[_WANTED_UNTIL] = rows, _now() + _BLOCKED

    def jammed(self, room: int) -> bool:
        """Whether a writer is waiting for learners."""
        return _now() < self._words[_WANTED_UNTIL] and room < self._words[_WANTED]
