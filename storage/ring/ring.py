"""One shard's rows.

Invariant: rows with serials in `[tail, head)` are whole, and both counters only grow. A row lies
in slot `serial % capacity`.

A writer takes the lock, sets the dirty flag, moves `tail` past what it will overwrite, copies, and
moves `head`. A reader takes no lock: it copies rows, reads `tail` again, and drops those that fell
behind it. Links only point forward, so a window is whole if its first row is. If a writer dies,
the next holder finds the flag set and removes all that refers to the unfinished rows.
"""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headrace.storage.errors import CapacityError, DiskError
from headrace.storage.ring import kernels
from headrace.storage.ring.columns import Columns
from headrace.storage.ring.frames import Frames, Matches
from headrace.storage.ring.layout import TICKETS, Layout
from headrace.storage.ring.rows import Rows
from headrace.storage.ring.tree import Tree
from headrace.storage.schema import Array
from headrace.storage.shm.memory import Segment
from headrace.storage.shm.mutex import BusyError, Mutex

_TAIL, _HEAD, _SIZE, _ORIGIN, _DIRTY, _HOLD, _LEASE = range(7)  # Words of the header.
_MUTEX = 128
_STREAM, _POSITION, _POSITION_BEFORE, _HEAD_AFTER = range(4)  # Rows of the ticket table.
_LEASE_NS = 30 * 10**9

_log = logging.getLogger("headrace")


class WriteId(NamedTuple):
    """Names a write, so that a repeat is dropped. A stream's positions grow, from above 0."""

    stream: int
    position: int


@dataclass(slots=True)
class Write:
    """The rows that one write gives one shard.

    Attributes:
        select: Which of `rows`, in order.
        flags: Each selected row's ENDS and TERMINATES bits.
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
    ticket: WriteId | None = None

    def newest(self, count: int) -> "Write":
        """The same without its older rows, for a ring that can't hold them all."""
        self.last[self.chains[:-count]] = -1
        masses = self.masses[-count:] if isinstance(self.masses, np.ndarray) else self.masses
        select, flags, chains = self.select[-count:], self.flags[-count:], self.chains[-count:]
        return Write(self.rows, select, flags, chains, self.last, masses, self.ticket)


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
        self._tickets = meta.array(layout.tickets, (4, TICKETS), np.int64)
        self._mutex = Mutex(meta, _MUTEX, f"shard {shard}'s write lock", create=create)
        self._warned = False
        if first_serial is not None:
            self._words[_TAIL] = self._words[_HEAD] = self._words[_ORIGIN] = first_serial
        self.row = self._addresses()
        self.tree = Tree(layout, shard, meta, self.row, create=create) if layout.sums else None
        self.frames = [Frames(pool, self.capacity, meta, data, columns) for pool in layout.pools]

    def _addresses(self) -> Array:
        layout, meta = self.layout, self.meta.address
        row = np.zeros(kernels.COLUMNS, np.int64)
        data = self.data.address if self.data else 0
        row[: kernels.SUMS] = meta, self.capacity, meta + layout.links, data, len(layout.sums)
        for start, levels in ((kernels.SUMS, layout.sums), (kernels.MINIMA, layout.minima)):
            row[start : start + len(levels)] = [meta + offset for offset in levels]
        return row

    @property
    def tail(self) -> int:
        return self._words[_TAIL]

    @property
    def head(self) -> int:
        return self._words[_HEAD]

    @property
    def size(self) -> int:
        """The rows held after the last finished write. Unlike `head - tail`, it never dips."""
        return self._words[_SIZE]

    def status(self) -> Status:
        nbytes = self.layout.meta_bytes + self.layout.reserved_data_bytes
        nbytes += sum(frames.grown_bytes for frames in self.frames)
        head, tree = self.head, self.tree
        masses = (tree.total, tree.least, tree.largest) if tree else (self.size, 0, 0)
        return Status(self.size, self.tail, head, head - self._words[_ORIGIN], nbytes, *masses)

    def slots(self, first: int, end: int) -> Array:
        """The slots of the serials in `[first, end)`."""
        start = first % self.capacity
        slots = np.arange(start, start + end - first)
        slots[self.capacity - start :] -= self.capacity
        return slots

    @contextlib.contextmanager
    def locked(self, *, wait: bool = True) -> Iterator[None]:
        """Hold the write lock, on a ring that is repaired."""
        self._mutex.acquire(wait=wait)
        try:
            if self._words[_DIRTY]:
                if not wait:
                    raise BusyError
                self._repair()
            yield
        finally:
            self._mutex.release()

    def write(self, write: Write, *, wait: bool) -> None:
        """Store rows. Without `wait`, raises BusyError rather than block."""
        while True:
            with self.locked(wait=wait):
                if write.ticket and self.position(write.ticket.stream) >= write.ticket.position:
                    write.last[write.chains] = -1
                    return
                if not self._held(self.head + len(write.select) - self.capacity):
                    self._store(write)
                    return
            if not wait:
                raise BusyError
            time.sleep(0.005)

    def _store(self, write: Write) -> None:
        skipped = max(0, len(write.select) - self.capacity)
        write = write.newest(self.capacity) if skipped else write
        matches = [self._match(frames, write) for frames in self.frames]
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
        kernels.link(self.links, write.chains, write.last, write.flags, first, self.tail)
        self.columns.finish()
        if self.tree:
            masses = (self.tree.largest or 1.0) if write.masses is None else write.masses
            self.tree.assign(slots, masses)
        if write.ticket:
            self._punch(write.ticket, end)
        self._move(_HEAD, end)
        self._words[_SIZE] = end - self.tail
        self._words[_DIRTY] = 0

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
            if self.tree:
                self.tree.assign(self.slots(before, self.tail), 0.0)

    def position(self, stream: int) -> int:
        """The position of the stream's latest write here, or 0."""
        return int(self._tickets[_POSITION, self._tickets[_STREAM] == stream].max(initial=0))

    def _punch(self, ticket: WriteId, head_after: int) -> None:
        places = np.flatnonzero(self._tickets[_STREAM] == ticket.stream)
        entry = self._tickets[:, places[0] if len(places) else self._tickets[_HEAD_AFTER].argmin()]
        entry[_POSITION_BEFORE] = entry[_POSITION] if len(places) else 0
        entry[_HEAD_AFTER] = head_after
        entry[_STREAM], entry[_POSITION] = ticket

    def _repair(self) -> None:
        self._move(_HEAD, max(self.head, self.tail))
        tail, head = self.tail, self.head
        slots = self.slots(tail, head)
        self.links[slots[np.arange(tail, head) + (self.links[slots] >> 2) >= head]] &= 3
        unfinished = self._tickets[_HEAD_AFTER] > head
        self._tickets[_POSITION, unfinished] = self._tickets[_POSITION_BEFORE, unfinished]
        self._tickets[_HEAD_AFTER, unfinished] = head
        if self.tree:
            self.tree.assign(self.slots(head, tail + self.capacity), 0.0, forget=head == tail)
        for frames in self.frames:
            frames.rebuild(slots)
        self._words[_SIZE] = head - tail
        self._words[_DIRTY] = 0

    def clear(self, next_serial: int = 0) -> None:
        """Drop every row. Later rows get serials of at least `next_serial`."""
        while True:
            with self.locked():
                if not self._held(self.head):
                    skipped = max(0, next_serial - self.head)
                    self._words[_DIRTY] = 1
                    self._words[_ORIGIN] += skipped
                    self._move(_TAIL, self.head + skipped)
                    self._repair()
                    return
            time.sleep(0.005)

    def raise_largest(self, mass: float) -> None:
        """Count `mass` among the masses so far, for a restore."""
        if self.tree:
            self.tree.assign(np.empty(0, np.int64), mass)

    def begin_hold(self) -> tuple[int, int]:
        """Keep the present rows from eviction, for one save at a time. Returns their serials."""
        while True:
            with self.locked():
                if not self._held(self.head + 1):
                    self.hold(self.tail)
                    return self.tail, self.head
            time.sleep(0.005)

    def hold(self, serial: int | None) -> None:
        """Free the held rows before `serial`, or all. A hold lapses unless it is renewed."""
        self._words[_HOLD] = serial or 0
        self._words[_LEASE] = 0 if serial is None else time.monotonic_ns() + _LEASE_NS

    def _held(self, tail: int) -> bool:
        return tail > self._words[_HOLD] and time.monotonic_ns() < self._words[_LEASE]
