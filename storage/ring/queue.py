"""Which of a queue's rows are unread.

Invariant: a row is in one claim at most, and `tail` never passes a row that is unread or claimed.
A learner claims rows, copies them, and then settles its claim: the rows are read, or unread again.

A dead learner's claim expires, and its rows count as read. If the learner ran on this machine, that
happens at once. Otherwise its death can't be seen, so the claim expires after `LEASE` seconds.

A claim drops the stale rows that it meets. A claim of episodes also drops those that can't become
whole: their start is missing, or their writer is gone. That is told as for learners, but a writer
renews its lease. Dropped rows are counted, and are then as if read.
"""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from headrace.storage.errors import OptionError
from headrace.storage.ids import as_array
from headrace.storage.ring import kernels
from headrace.storage.ring.column import Write
from headrace.storage.ring.pins import Pins
from headrace.storage.ring.ring import Extension, Ring, Status
from headrace.storage.schema import POLICY_VERSION, STARTS, Array
from headrace.storage.shm.machine import is_running
from headrace.storage.shm.mutex import BusyError

LEASE = 30  # Seconds. It outlasts a shard's restart.
_BLOCKED = 5  # Tenths of a second for which a writer that found no room counts as waiting.
_TOKENS = 1 << kernels.TOKEN_BITS
_UNREAD, _READ = 0, -1  # Any negative state is read. A positive one is a claim's expiry and token.
_WANTED, _WANTED_UNTIL = 4, 5  # Words, after those that the kernels name.
_MOST_PIDS = 1024  # Writers of unfinished episodes that one claim looks for.
NOBODY, LEASED = 0, -1  # Who may go on with an episode, if it is no process on this machine.


def new_token() -> int:
    """Names one learner's claim, in all the rings that it takes rows from."""
    return secrets.randbits(kernels.TOKEN_BITS)


def _now() -> int:
    return time.monotonic_ns() // 10**8


@dataclass(frozen=True)
class Claim:
    """A learner's request for `count` of a queue's items, under one token.

    Attributes:
        flush: Whether sequences needn't wait for their last rows.
        last: Whether no more rows will come, so that no episode will finish.
        own: Whether the learner is the process that takes the rows, so that its death can be seen.
        oldest: The oldest `policy_version` that isn't stale.
    """

    token: int
    count: int
    flush: bool = False
    last: bool = False
    own: bool = True
    oldest: int = 0


class Queue(Extension):
    """Makes a ring hand out each row once, and makes writers wait rather than evict."""

    def __init__(self, ring: Ring) -> None:
        super().__init__(ring)
        meta, offset = ring.meta, ring.layout.queue
        self._counts = meta.array(offset, (6,), np.int64)
        self._words = self._counts.data
        self._owners = meta.array(offset + 64, (120,), np.int64).data  # Pids and tokens.
        self._rows = meta.array(offset + 1024, (3, ring.capacity), np.int64)
        self._states, self._versions, self._marks = self._rows

    @property
    def filled(self) -> int:
        """The slots in use. A read row keeps its slot while an older one is unread."""
        return self.ring.head - self.ring.tail

    def claim(self, claim: Claim, count: int, length: int, cross: bool, flush: bool) -> Array:
        """Claim up to `count` runs of `length` linked rows, oldest first. Returns their ids.

        A run ends early, with -1s, at its episode's end, unless `cross` is set. It waits for rows
        that are still to come, unless `flush` is set or it is in a waiting writer's way. A `count`
        of 0 drops all stale rows.
        """
        ring, runs, found = self.ring, np.full((count, length), -1), 0
        arrays = ring.links, self._states, self._versions, self._counts
        with self._claiming(claim) as state:
            tail, head = ring.tail, ring.head
            if length > 1 and (urgent := min(head, tail + self._shortfall())) > tail:
                found = kernels.claim(*arrays, tail, urgent, state, claim.oldest, cross, True, runs)
            if found < count or not count:
                found += kernels.claim(
                    *arrays, tail, head, state, claim.oldest, cross, flush, runs[found:]
                )
        return self._ids(runs[:found])

    def claim_episodes(self, claim: Claim, count: int, length: int) -> Array:
        """Claim up to `count` whole episodes, in the order in which they finished.

        Returns their ids, padded to `length` with -1s. A `count` of 0 drops all that it should.
        """
        ring, runs, pids = self.ring, np.full((count, length), -1), np.zeros(_MOST_PIDS, np.int64)
        with self._claiming(claim) as state:
            now = -1 if claim.last else _now()
            given = ring.links, ring.backward, self._rows, self._counts, ring.tail, ring.head
            found, fault = kernels.claim_episodes(*given, state, claim.oldest, now, pids, runs)
            if dead := [n for n in np.flatnonzero(pids).tolist() if not is_running(pids[n])]:
                pids[dead] *= -1
                kernels.claim_episodes(*given, state, claim.oldest, now, pids, runs[:0])
        ids = self._ids(runs[:found])
        if not (fault and count):
            return ids
        self.release(ids, claim.token)
        if fault > 0:
            raise OptionError(
                f"The queue's next episode has {fault:,} steps, and sequence_length={length} "
                "would cut it. Ask for longer sequences. The episode is still in the queue."
            )
        raise OptionError(
            "boundary='episode' needs episodes, but the queue holds rows that were written as "
            "[rows] with no ('collector', 'traj_ids'). Give each episode's rows one id, and its "
            "last row a ('next', 'done') of True."
        )

    @contextlib.contextmanager
    def _claiming(self, claim: Claim) -> Iterator[int]:
        """Lock the ring, and yield the state for the claim's rows. What is dropped is evicted."""
        words = self._words
        with self.ring.locked():
            if claim.own:  # If another token overwrites this entry, the claim has its lease.
                self._owners[claim.token % len(self._owners)] = os.getpid() * _TOKENS + claim.token
            dropped = words[kernels.STALE] + words[kernels.DROPPED]
            self.ring.set_dirty(True)
            if self._token(self.ring.tail) >= 0 and self.filled:  # Its learner may be dead.
                self._evict_read()
            yield _now() + 10 * LEASE << kernels.TOKEN_BITS | claim.token
            if words[kernels.STALE] + words[kernels.DROPPED] > dropped:
                self._evict_read()
            self.ring.set_dirty(False)

    def _ids(self, serials: Array) -> Array:
        return np.where(serials < 0, -1, self.ring.ids(serials))

    def expect(self, serials: Array, writer: int) -> None:
        """Say who may go on from these rows: a pid here, NOBODY, or whoever renews a LEASED."""
        with self.ring.locked():
            slots = serials[serials >= self.ring.tail] % self.ring.capacity
            self._marks[slots] = _mark_of(writer) | self._marks[slots] % (1 << kernels.MARK_BITS)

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
        reach = max(tail, self._words[kernels.REACH])
        while True:
            oldest, read_ahead = kernels.settle(self._states, tail, reach, token, read, _now())
            if oldest >= reach or (token := self._token(oldest)) < 0 or not self._abandoned(token):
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
        if self._words[kernels.UNFINISHED] == ring.tail + 1:
            raise BusyError(
                f"the oldest episode in shard {ring.shard} of the queue to finish and be taken. "
                f"Until then, the shard's {ring.capacity:,} rows can't be reused. If that episode "
                "needs more room to finish, raise capacity."
            )
        raise BusyError(
            f"learners to take rows: shard {ring.shard} of the queue holds {ring.size:,} "
            "unread ones, and has no room for more."
        )

    def on_insert(self, write: Write, slots: Array) -> None:
        versions = write.rows.leaves.get(POLICY_VERSION)
        self._states[slots], self._versions[slots] = _UNREAD, -1
        if versions and versions.field.numpy.kind in "iu" and versions.field.shape in ((), (1,)):
            self._versions[slots] = versions.flat().reshape(-1)[write.select]
        mark = _mark_of(write.writer) | (0 if len(write.chains) else kernels.NO_EPISODES)
        self._marks[slots] = np.int64(mark) | write.flags // STARTS  # The two bits are alike.

    def saved_marks(self, slots: Array) -> Array:
        """These rows' STARTS and INDEPENDENT bits, for a checkpoint."""
        return np.asarray(self._marks[slots] % (1 << kernels.MARK_BITS) * STARTS, np.uint8)

    def repair(self) -> None:
        self._evict_read()

    def held(self, serials: range | Array) -> Array:
        serials = as_array(serials)
        unread: Array = serials[self._states[serials % len(self._states)] >= _UNREAD]
        return unread

    def status(self, status: Status) -> Status:
        stale, dropped = self._words[kernels.STALE], self._words[kernels.DROPPED]
        if (full := self._shortfall() > 0) or stale or dropped:
            return status._replace(full=full, stale=stale, dropped=dropped)
        return status


def _mark_of(writer: int) -> int:
    """A writer's part of a row's mark: its pid, or minus the time at which its lease ends."""
    return (-_now() - 10 * LEASE if writer == LEASED else writer) << kernels.MARK_BITS
