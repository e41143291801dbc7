"""Which of a queue's rows are unread.

Invariant: a row is in one claim at most, and `tail` never passes a row that is unread or claimed.
A learner claims rows, copies them, and then settles its claim: the rows are read, or unread again.
A dead learner's claim lapses, and its rows count as read: at once if it ran on this machine. Of any
other, nothing is known but that it has kept its claim for `LEASE` seconds.

Everything but `release` runs under the ring's write lock.
"""

import os
import secrets
import time

import numpy as np

from headrace.storage.ring import kernels
from headrace.storage.ring.layout import Layout
from headrace.storage.schema import Array
from headrace.storage.shm.machine import is_running
from headrace.storage.shm.memory import Segment

LEASE = 30  # Seconds. It outlasts a shard's restart.
_BLOCKED = 5  # Tenths of a second for which a writer that found no room counts as waiting.
_TOKENS = 1 << kernels.TOKEN_BITS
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
        self._owners = meta.array(layout.claims + 64, (120,), np.int64).data  # Pids and tokens.
        self.states = meta.array(layout.claims + 1024, links.shape, np.int64)
        self._links = links

    @property
    def read_ahead(self) -> int:
        """The rows that are read, and yet in the ring."""
        return self._words[_READ_AHEAD]

    @read_ahead.setter
    def read_ahead(self, rows: int) -> None:
        self._words[_READ_AHEAD] = rows

    def take(
        self, starts: range, head: int, token: int, shape: tuple[int, int], cross: bool, flush: bool
    ) -> Array:
        """Claim up to `shape[0]` runs of `shape[1]` linked rows, oldest first, as their serials.

        A run ends early, with -1s, at its episode's end, and with `flush` at its newest row.
        """
        runs, claim = np.full(shape, -1), _now() + 10 * LEASE << kernels.TOKEN_BITS | token
        self._words[_REACH], reach = head, self._words[_REACH]  # In case this process dies.
        count = kernels.claim(
            self._links, self.states, starts.start, starts.stop, claim, cross, flush, runs
        )
        self._words[_REACH] = max(reach, int(runs.max()) + 1)
        return runs[:count]

    def own(self, token: int) -> None:
        """Note that a claim is this process's own. If another takes its place, it has its lease."""
        self._owners[token % len(self._owners)] = os.getpid() * _TOKENS + token

    def _abandoned(self, token: int) -> bool:
        pid, owned = divmod(self._owners[token % len(self._owners)], _TOKENS)
        return owned == token and not is_running(pid)

    def claimed(self, serial: int) -> int:
        """The token of the claim that a row is in, or -1."""
        state = int(self.states[serial % len(self.states)])
        return state % _TOKENS if state > 0 else -1

    def mark_read(self, serials: Array, token: int) -> None:
        """Settle only these of a claim's rows. Call `settle` next."""
        self._mark(serials, token, -1)

    def release(self, runs: Array, token: int) -> None:
        """Undo a `take`. It needs no lock, as nobody else changes a row of a running claim."""
        self._mark(runs[runs >= 0], token, 0)

    def _mark(self, serials: Array, token: int, state: int) -> None:
        states = self.states[slots := serials % len(self.states)]
        self.states[slots[(states > 0) & (states % _TOKENS == token)]] = state

    def settle(self, tail: int, token: int, *, read: bool) -> int:
        """End a claim, and any that has lapsed. Returns the oldest serial that isn't read."""
        reach = max(tail, self._words[_REACH])
        while True:
            oldest, self.read_ahead = kernels.settle(self.states, tail, reach, token, read, _now())
            if oldest == reach or (token := self.claimed(oldest)) < 0 or not self._abandoned(token):
                return int(oldest)
            read = True

    def want(self, rows: int) -> None:
        """Note that a writer waits for room for so many rows."""
        self._words[_WANTED], self._words[_WANTED_UNTIL] = rows, _now() + _BLOCKED

    def in_the_way(self, room: int) -> int:
        """How many of the oldest rows a writer is waiting for learners to take."""
        return max(0, self._words[_WANTED] - room) if _now() < self._words[_WANTED_UNTIL] else 0
