"""Which of a queue's rows are unread.

Invariant: a row is in one claim at most, and `tail` never passes a row that is unread or claimed.
A learner claims rows, copies them, and then settles its claim: the rows are read, or unread again.

A dead learner's claim expires, and its rows count as read. If the learner ran on this machine, that
happens at once. Otherwise its death can't be seen, so the claim expires after `LEASE` seconds.
"""

import os
import secrets
import time

import numpy as np

from headrace.storage.errors import OptionError
from headrace.storage.ids import as_array
from headrace.storage.ring import kernels
from headrace.storage.ring.column import Write
from headrace.storage.ring.pins import Pins
from headrace.storage.ring.ring import Extension, Ring, Status
from headrace.storage.schema import Array
from headrace.storage.shm.machine import is_running
from headrace.storage.shm.mutex import BusyError

LEASE = 30  # Seconds. It outlasts a shard's restart.
_BLOCKED = 5  # Tenths of a second for which a writer that found no room counts as waiting.
_TOKENS = 1 << kernels.TOKEN_BITS
_UNREAD, _READ = 0, -1  # A claimed row's state is its claim's expiry and token.
_REACH, _WANTED, _WANTED_UNTIL = range(3)  # No row from the serial `_REACH` on was ever claimed.


def new_token() -> int:
    """Names one learner's claim, in all the rings that it takes rows from."""
    return secrets.randbits(kernels.TOKEN_BITS)


def _now() -> int:
    return time.monotonic_ns() // 10**8


class Queue(Extension):
    """Makes a ring hand out each row once, and makes writers wait rather than evict."""

    def __init__(self, ring: Ring) -> None:
        super().__init__(ring)
        meta, offset = ring.meta, ring.layout.queue
        self._words = meta.array(offset, (3,), np.int64).data
        self._owners = meta.array(offset + 64, (120,), np.int64).data  # Pids and tokens.
        self._states = meta.array(offset + 1024, (ring.capacity,), np.int64)

    @property
    def filled(self) -> int:
        """The slots in use. A read row keeps its slot while an older one is unread."""
        return self.ring.head - self.ring.tail

    def claim(
        self, token: int, count: int, length: int, *, cross: bool, flush: bool, own: bool
    ) -> Array:
        """Claim up to `count` runs of `length` linked rows, oldest first. Returns their ids.

        A run ends early, with -1s, at its episode's end. It waits for rows that are still to come,
        unless `flush` is set or it is in a waiting writer's way.

        Args:
            cross: Whether a run goes on into its env's next episode.
            own: Whether the learner is this process, so that its death can be seen.
        """
        ring, runs, found = self.ring, np.full((count, length), -1), 0
        with ring.locked():
            if own:  # If another token overwrites this entry, the claim expires after the lease.
                self._owners[token % len(self._owners)] = os.getpid() * _TOKENS + token
            tail, head = ring.tail, ring.head
            state = _now() + 10 * LEASE << kernels.TOKEN_BITS | token
            urgent = min(head, tail + self._shortfall()) if length > 1 else tail
            self._words[_REACH], reach = head, self._words[_REACH]  # In case this process dies.
            for end, short in ((urgent, True), (head, flush)):
                found += kernels.claim(
                    ring.links, self._states, tail, end, state, cross, short, runs[found:]
                )
            self._words[_REACH] = max(reach, int(runs.max()) + 1)
        runs = runs[:found]
        return np.where(runs < 0, -1, ring.ids(runs))

    def release(self, ids: Array, token: int) -> None:
        """Undo a `claim`. It needs no lock, as nobody else changes a row of a running claim."""
        self._mark(ids, token, _UNREAD)

    def settle(self, token: int, read: bool | Array) -> None:
        """End a token's claim. All its rows are read, or none, or those with the given ids.

        The others are unread again. A claim has such rows if a shard died before it could answer.
        """
        with self.ring.locked():
            self.ring.set_dirty(True)
            if not isinstance(read, bool):
                self._mark(read, token, _READ)
            self._evict_read(token, read is True)
            self.ring.set_dirty(False)

    def _mark(self, ids: Array, token: int, state: int) -> None:
        """Change the state of those ids that are this ring's and in the token's claim."""
        row_ids = self.ring.layout.spec.ids
        own = ids[(ids >= 0) & (row_ids.shards(ids) == self.ring.shard)]
        states = self._states[slots := row_ids.serials(own) % len(self._states)]
        self._states[slots[(states > 0) & (states % _TOKENS == token)]] = state

    def _evict_read(self, token: int = -1, read: bool = False) -> None:
        """End a token's claim and any that has expired, and evict the oldest rows that are read."""
        ring = self.ring
        tail = ring.tail
        reach = max(tail, self._words[_REACH])
        while True:
            oldest, read_ahead = kernels.settle(self._states, tail, reach, token, read, _now())
            if oldest == reach or (token := self._token(oldest)) < 0 or not self._abandoned(token):
                break
            read = True
        ring.evict(Pins.of(ring).evictable(oldest), ring.head - oldest - read_ahead)

    def _token(self, serial: int) -> int:
        """The token of the claim that a row is in, or -1."""
        state = int(self._states[serial % len(self._states)])
        return state % _TOKENS if state > 0 else -1

    def _abandoned(self, token: int) -> bool:
        pid, owned = divmod(self._owners[token % len(self._owners)], _TOKENS)
        return owned == token and not is_running(pid)

    def _shortfall(self) -> int:
        """How many of the oldest rows a writer is waiting for learners to take."""
        if _now() >= self._words[_WANTED_UNTIL]:
            return 0
        return max(0, self._words[_WANTED] - self.ring.capacity + self.filled)

    def check(self, count: int, tail: int) -> None:
        ring = self.ring
        if count > ring.capacity:
            raise OptionError(
                f"hr.Fifo() would lose some of these rows: {count:,} go to shard {ring.shard}, "
                f"which holds {ring.capacity:,}. Raise capacity, or write fewer."
            )
        ring.set_dirty(True)
        self._evict_read()
        ring.set_dirty(False)
        if count <= ring.capacity - self.filled:
            return
        self._words[_WANTED], self._words[_WANTED_UNTIL] = count, _now() + _BLOCKED
        if self._token(ring.tail) >= 0:
            raise BusyError(
                f"a learner to finish taking the oldest rows of shard {ring.shard} of the "
                f"queue. If it is stopped or gone, they count as read after {LEASE} s."
            )
        raise BusyError(
            f"learners to take rows: shard {ring.shard} of the queue holds {ring.size:,} "
            "unread ones, and has no room for more."
        )

    def on_insert(self, write: Write, slots: Array) -> None:
        self._states[slots] = _UNREAD

    def repair(self) -> None:
        self._evict_read()

    def held(self, serials: range | Array) -> Array:
        serials = as_array(serials)
        return serials[self._states[serials % len(self._states)] != _READ]

    def status(self, status: Status) -> Status:
        return status._replace(full=True) if self._shortfall() else status
