"""One shard's rows.

Invariant: rows with serials in `[tail, head)` are whole, and both counters only grow. A row lies
in slot `serial % capacity`.

A writer takes the lock, sets the dirty flag, moves `tail` past what it will overwrite, copies, and
moves `head`. A reader takes no lock: it copies rows, reads `tail` again, and drops those that fell
behind it. Links only point forward, so a window is whole if its first row is. If a writer dies,
the next holder finds the flag set and removes all that refers to the unfinished rows.

Nothing here waits for long. It raises BusyError with the reason, and its caller tries again.
"""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from headrace.storage.errors import CapacityError, DiskError, OptionError
from headrace.storage.ring import kernels
from headrace.storage.ring.columns import Columns
from headrace.storage.ring.frames import Frames, Matches
from headrace.storage.ring.layout import Layout
from headrace.storage.ring.priorities import Tree
from headrace.storage.ring.queue import LEASE, Claims
from headrace.storage.ring.rows import Rows
from headrace.storage.ring.starts import StartIndex
from headrace.storage.ring.update import Rewriter
from headrace.storage.ring.writers import WriteId, Writers
from headrace.storage.schema import Array
from headrace.storage.shm.memory import Segment
from headrace.storage.shm.mutex import BRIEFLY, BusyError, Mutex

_TAIL, _HEAD, _SIZE, _ORIGIN, _DIRTY, _HOLD, _LEASE, _VERSION = range(8)  # Words of the header.
_WRITE_MUTEX, _STARTS, _PRIORITY_MUTEX = 128, 256, 320  # Offsets in it.
_LEASE_NS = 30 * 10**9

NO_IDS = np.empty(0, np.int64)

_log = logging.getLogger("headrace")


@dataclass(slots=True)
class Write:
    """The rows that one write gives one shard.

    Attributes:
        select: Which of `rows`, in order.
        flags: Each selected row's ENDS, TERMINATES and GAP bits.
        chains: Each selected row's chain, as a place in `last`. Empty for independent rows.
        last: The serial of each chain's latest stored row, or -1. The write updates it.
        masses: The selected rows' masses, or one for all. None is the largest so far.
    """

    rows: Rows
    select: Array
    flags: Array
    chains: Array
    last: Array
    masses: Array | float | None = None
    id: WriteId | None = None

    def newest(self, count: int) -> "Write":
        """The same without its older rows, for a ring that can't hold them all."""
        masses = self.masses[-count:] if isinstance(self.masses, np.ndarray) else self.masses
        select, flags, chains = self.select[-count:], self.flags[-count:], self.chains[-count:]
        return replace(self, select=select, flags=flags, chains=chains, masses=masses)


class Status(NamedTuple):
    """What other machines need to know about a ring."""

    size: float = 0
    tail: float = 0
    head: float = 0
    inserted: float = 0
    nbytes: float = 0
    mass: float = 0
    least: float = 0
    largest: float = 0
    jammed: float = 0  # Whether a queue's writer waits for learners.


class Ring:
    """A ring as one process sees it. Its maker passes `first_serial`."""

    def __init__(
        self,
        layout: Layout,
        shard: int,
        meta: Segment,
        data: Segment | None,
        columns: Columns,
        first_serial: int | None = None,
    ) -> None:
        create = first_serial is not None
        self.layout, self.shard = layout, shard
        self.meta, self.data, self.columns = meta, data, columns
        self.capacity = layout.spec.shard_capacity(shard)
        self.links = meta.array(layout.links, (self.capacity,), np.int64)
        self._words = meta.array(0, (8,), np.int64).data
        self.writers = Writers(layout, meta)
        self._mutex = Mutex(meta, _WRITE_MUTEX, f"shard {shard}'s write lock", create=create)
        self._warned = self._holds_priorities = False
        if first_serial is not None:
            self._words[_TAIL] = self._words[_HEAD] = self._words[_ORIGIN] = first_serial
        self.addresses = np.zeros(kernels.COLUMNS, np.int64)  # Its row of the kernels' table.
        places = meta.address, self.capacity, meta.address + layout.links
        self.addresses[: kernels.DEPTH] = *places, data.address if data else 0
        self.frames = [Frames(pool, self.capacity, meta, data, columns) for pool in layout.pools]
        self.claims = Claims(layout, meta, self.links) if layout.spec.queue else None
        self._rewriter = Rewriter(layout, meta, columns)
        self.tree: Tree | None = None
        self.starts: StartIndex | None = None
        self._backward = NO_IDS
        if layout.priorities and layout.starts:
            what = f"shard {shard}'s priority lock"
            mutex = Mutex(meta, _PRIORITY_MUTEX, what, create=create, recursive=True)
            self._backward = meta.array(layout.backward, (self.capacity,), np.int64)
            self.tree = Tree(layout.priorities, meta, self.addresses, mutex)
            self.starts = StartIndex(
                Tree(layout.starts, meta, self.addresses, mutex),
                self.tree,
                meta.array(_STARTS, (2,), np.int64).data,
                self.links,
                self._backward,
            )

    @property
    def tail(self) -> int:
        return self._words[_TAIL]

    @property
    def head(self) -> int:
        return self._words[_HEAD]

    @property
    def origin(self) -> int:
        """The serial that its first row would have had, had no clear skipped any."""
        return self._words[_ORIGIN]

    @property
    def size(self) -> int:
        """The rows held after the last finished write. Unlike `head - tail`, it never dips."""
        return self._words[_SIZE]

    def status(self) -> Status:
        nbytes = self.layout.meta_bytes + self.layout.reserved_data_bytes
        nbytes += sum(frames.grown_bytes for frames in self.frames)
        head, tree = self.head, self.tree
        masses = (tree.total, tree.least, tree.largest) if tree else (float(self.size), 0.0, 0.0)
        jammed = bool(self.claims and self.claims.in_the_way(self.capacity - head + self.tail))
        return Status(self.size, self.tail, head, head - self.origin, nbytes, *masses, jammed)

    def slots(self, first: int, end: int) -> Array:
        """The slots of the serials in `[first, end)`."""
        start = first % self.capacity
        slots = np.arange(start, start + end - first)
        if (room := self.capacity - start) < len(slots):
            slots[room:] -= self.capacity
        return slots

    def ids(self, serials: Array) -> Array:
        return serials << self.layout.spec.shift | self.shard

    def lock(self, *, wait: bool) -> None:
        """Take the write lock, on a ring that is repaired. With `wait`, it waits briefly.

        The priority lock must be free too. A caller that can't wait holds that one as well.
        """
        self._mutex.acquire(wait=wait, limit=BRIEFLY)
        try:
            if (self._words[_DIRTY] or self._words[_VERSION] & 1) and not wait:
                raise BusyError
            if self.tree:
                self.tree.lock(wait=wait)
                if wait:
                    self.tree.unlock()
            if self._words[_DIRTY]:
                self._repair()
            if self._words[_VERSION] & 1:
                self._rewriter.finish()
        except BaseException:
            self._mutex.release()
            raise
        self._holds_priorities = not wait

    def unlock(self) -> None:
        if self.tree and self._holds_priorities:
            self.tree.unlock()
        self._mutex.release()

    @contextlib.contextmanager
    def locked(self, *, wait: bool = True) -> Iterator[None]:
        self.lock(wait=wait)
        try:
            yield
        finally:
            self.unlock()

    def write(self, write: Write, *, wait: bool) -> None:
        write_all([(self, write)], wait=wait)

    def check(self, write: Write) -> list[Matches] | None:
        """Raise if the write must wait or can't be stored. Returns None for a repeat."""
        if write.id and self.writers.position(write.id.writer) >= write.id.position:
            return None
        if self.claims:
            if len(write.select) > self.capacity:
                raise OptionError(
                    f"hr.Fifo() would lose some of these rows: {len(write.select):,} go to shard "
                    f"{self.shard}, which holds {self.capacity:,}. Raise capacity, or write fewer."
                )
            self.settle()
        self._check_evictable(self.head + len(write.select) - self.capacity)
        if self.frames and len(write.select) > self.capacity:
            write = write.newest(self.capacity)
        matches = [self._match(frames, write) for frames in self.frames]
        if self.claims:
            self._check_unread(self.claims, len(write.select), matches)
        return matches

    def _check_unread(self, claims: Claims, rows: int, matches: list[Matches]) -> None:
        """A queue evicts only what has been read."""
        for frames, match in zip(self.frames, matches, strict=True):
            if (shortfall := len(match.fresh) - frames.available) > 0 and not frames.grow(
                shortfall
            ):
                rows = self.capacity
        if rows > self.capacity - self.head + self.tail:
            claims.want(rows)
            if claims.claimed(self.tail) >= 0:
                raise BusyError(
                    f"a learner to finish taking the oldest rows of shard {self.shard} of the "
                    f"queue. If it is stopped or gone, they count as read after {LEASE} s."
                )
            raise BusyError(
                f"learners to take rows: shard {self.shard} of the queue holds {self.size:,} "
                "unread ones, and has no room for more."
            )

    def store(self, write: Write, matches: list[Matches] | None) -> None:
        """Carry out a write that was checked, without letting go of the lock in between."""
        if matches is None:
            write.last[write.chains] = -1
            return
        if skipped := max(0, len(write.select) - self.capacity):
            write.last[write.chains[:skipped]] = -1
            write = write.newest(self.capacity)
        self._words[_DIRTY] = 1
        for frames, match in zip(self.frames, matches, strict=True):
            frames.hold(match)
        first = self.head + skipped
        end = first + len(write.select)
        if skipped:  # Rows that never fit count as written and evicted.
            self._evict(self.head)
            self._move(_TAIL, first)
            self._move(_HEAD, first)
        self._evict(end - self.capacity)
        for frames, match in zip(self.frames, matches, strict=True):
            self._make_room(frames, len(match.fresh))
        slots = self.slots(first, end)
        self.columns.write(write.rows.leaves, write.select, slots)
        for frames, match in zip(self.frames, matches, strict=True):
            frames.write(match, slots)
        tail = self.tail
        kernels.link(self.links, self._backward, write.chains, write.last, write.flags, first, tail)
        self.columns.finish()
        if self.claims:
            self.claims.states[slots] = 0
        if self.tree:
            masses = (self.tree.largest or 1.0) if write.masses is None else write.masses
            self.tree.assign(slots, masses)
        if self.starts and self.starts.length:
            self.starts.extend(slots, tail, first)
        if write.id:
            self.writers.note(write.id, end)
        self._move(_HEAD, end)
        self._count_rows()
        self._words[_DIRTY] = 0

    def _count_rows(self) -> None:
        read = self.claims.read_ahead if self.claims else 0
        self._words[_SIZE] = self.head - self.tail - read

    def _move(self, counter: int, serial: int) -> None:
        kernels.add(self.meta.address + counter * 8, serial - self._words[counter])

    def _evict(self, tail: int) -> None:
        if tail > (before := self.tail):
            self._move(_TAIL, tail)
            for frames in self.frames:
                frames.release(self.slots(before, tail))

    def _match(self, frames: Frames, write: Write) -> Matches:
        chains, last = np.zeros(len(write.select), np.int64), np.full(1, -1)
        if len(write.chains):
            used, chains = np.unique(write.chains, return_inverse=True)
            last = write.last[used]
        last_slots = np.where((last >= self.tail) & (last < self.head), last % self.capacity, -1)
        match = frames.match(write.rows, write.select, chains, last_slots)
        shortfall = len(match.fresh) + len(np.unique(match.shared)) - frames.reserved
        if shortfall > 0 and not frames.grow(shortfall):
            raise (DiskError if self.layout.spec.directory else CapacityError)(
                f"These {len(write.select)} rows share too few frames to fit shard {self.shard}, "
                "and there is no room for more. Write fewer at a time, or drop compact=True."
            )
        return match

    def _make_room(self, frames: Frames, count: int) -> None:
        """Grow the pool or, where there is no room to grow, evict more rows."""
        while (shortfall := count - frames.available) > 0 and not frames.grow(shortfall):
            if not self._warned:
                self._warned = True
                _log.warning(
                    "Shard %d has no room for more frames, so it holds fewer rows than its "
                    "capacity. Its episodes are short, or its observations share few frames.",
                    self.shard,
                )
            before = self.tail
            self._evict(min(self.head, before + -(-shortfall // (2 * frames.pool.stack))))
            if self.tree and self.starts:
                self.tree.assign(self.slots(before, self.tail), 0.0)
                self.starts.tree.assign(self.slots(before, self.tail), 0.0)

    def _repair(self) -> None:
        self._move(_HEAD, max(self.head, self.tail))
        tail, head = self.tail, self.head
        slots = self.slots(tail, head)
        distances = self.links[slots] >> 2 & kernels.DISTANCE
        self.links[slots[np.arange(tail, head) + distances >= head]] &= 3
        self.writers.forget_unfinished(head)
        if self.tree and self.starts:
            self.starts.drop()
            self.tree.assign(self.slots(head, tail + self.capacity), 0.0, forget=head == tail)
        for frames in self.frames:
            frames.rebuild(slots)
        self._words[_SIZE] = head - tail
        self.settle()
        self._words[_DIRTY] = 0

    def clear(self, next_serial: int = 0) -> None:
        """Drop every row. Later rows get serials of at least `next_serial`."""
        with self.locked():
            self._check_evictable(self.head)
            skipped = max(0, next_serial - self.head)
            self._words[_DIRTY] = 1
            self._words[_ORIGIN] += skipped
            self._move(_TAIL, self.head + skipped)
            self._repair()

    def settle(self, token: int = -1, read: bool = False) -> None:
        """End a claim on a queue's rows, and evict those that are read. It needs the lock."""
        if self.claims:
            dirty, self._words[_DIRTY] = self._words[_DIRTY], 1
            oldest = self.claims.settle(self.tail, token, read=read)
            self._evict(min(oldest, self._words[_HOLD]) if self._held(oldest) else oldest)
            self.claims.read_ahead += oldest - self.tail  # What a save keeps from eviction.
            self._count_rows()
            self._words[_DIRTY] = dirty

    def held(self) -> range | Array:
        """The serials of its rows: for a queue, of the unread ones. It needs the lock."""
        if self.claims is None:
            return range(self.tail, self.head)
        return np.flatnonzero(self.claims.states[self.slots(self.tail, self.head)] >= 0) + self.tail

    def rewrite(self, ids: Array, rows: Rows, *, wait: bool) -> None:
        """Give those of the ids that are this shard's, and not evicted, the values of `rows`."""
        found, shift = np.empty((2, len(ids)), np.int64), self.layout.spec.shift
        self.lock(wait=wait)
        try:
            if count := kernels.find_rows(self.addresses, shift, self.shard, ids, found):
                self._rewriter.rewrite(rows, found[0, :count], found[1, :count])
        finally:
            self.unlock()

    def set_masses(self, ids: Array, masses: Array, *, wait: bool = True) -> None:
        """Set the masses of those ids that are this shard's and not evicted."""
        tree, shift, slots = self.tree, self.layout.spec.shift, np.empty(len(ids), np.int64)
        assert tree is not None
        tree.lock(wait=wait)
        try:
            tree.begin()
            changed = kernels.set_leaves(tree.addresses, shift, self.shard, ids, masses, slots)
            indexed = slots[: changed[0]].copy() if self.starts and self.starts.length else None
            tree.end(slots, *changed)
            if self.starts and indexed is not None:
                self.starts.mirror(indexed)
        finally:
            tree.unlock()

    def raise_largest(self, mass: float) -> None:
        """Count `mass` among the masses so far, for a restore."""
        if self.tree:
            self.tree.assign(NO_IDS, mass)

    def begin_hold(self) -> range | Array:
        """Keep the present rows from eviction, for one save at a time. Returns their serials."""
        with self.locked():
            self._check_evictable(self.head + 1)
            self.hold(self.tail)
            return self.held()

    def hold(self, serial: int | None) -> None:
        """Free the held rows before `serial`, or all. A hold lapses unless it is renewed."""
        self._words[_HOLD] = serial or 0
        self._words[_LEASE] = 0 if serial is None else time.monotonic_ns() + _LEASE_NS

    def _held(self, tail: int) -> bool:
        return tail > self._words[_HOLD] and time.monotonic_ns() < self._words[_LEASE]

    def _check_evictable(self, tail: int) -> None:
        if self._held(tail):
            raise BusyError(f"a save to copy the oldest rows of shard {self.shard}.")


def serials_of(rows: range | Array) -> Array:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def write_all(writes: Sequence[tuple[Ring, Write]], *, wait: bool) -> None:
    """Store every write or, raising BusyError or a refusal, none. Rings come in shard order."""
    locked = []
    try:
        for ring, _ in writes:
            ring.lock(wait=wait)
            locked.append(ring)
        checked = [ring.check(write) for ring, write in writes]
        for (ring, write), matches in zip(writes, checked, strict=True):
            ring.store(write, matches)
    finally:
        for ring in locked:
            ring.unlock()
