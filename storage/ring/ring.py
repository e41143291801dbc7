"""One shard's rows.

Invariant: rows with serials in `[tail, head)` are whole, and both counters only grow. A row lies
in slot `serial % capacity`.

A writer takes the lock, sets the dirty flag, moves `tail` past what it will overwrite, copies, and
moves `head`. A reader takes no lock: it copies rows, reads `tail` again, and drops those that fell
behind it. So a window is whole if its oldest row is. If a writer dies, the next holder of the lock
finds the flag set and removes all that refers to the unfinished rows.

The ring keeps only counters and links. A `Column` stores values, and an `Extension` adds a feature.
Nothing here waits for long: it raises BusyError with the reason, and its caller tries again.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, cast

import numpy as np

from headrace.storage.errors import FinishedError
from headrace.storage.ring import kernels
from headrace.storage.ring.column import Column, FixedColumn, Write, WriteId
from headrace.storage.ring.layout import WRITERS, Layout
from headrace.storage.ring.rows import Rows
from headrace.storage.ring.update import Updater
from headrace.storage.schema import Array
from headrace.storage.shm.memory import Segment
from headrace.storage.shm.mutex import BRIEFLY, BusyError, Mutex
from headrace.storage.threads import may_block

_TAIL, _HEAD, _SIZE, _ORIGIN, _DIRTY, _VERSION, _SEALED = range(7)  # Words of the header.
_MUTEX = 128  # An offset in it.

SEALED = "The buffer takes no more rows, as finish() was called. These were not written."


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
    full: float = 0  # Whether a writer waits for learners to make room.
    stale: float = 0  # Rows that a queue has dropped as too old.
    dropped: float = 0  # Rows that it has dropped as parts of no whole episode.


class Writers:
    """Each writer's latest write, so that one which is sent again is stored once."""

    def __init__(self, layout: Layout, meta: Segment) -> None:
        table = meta.array(layout.writers, (4, WRITERS), np.int64)
        self._writers, self._positions, self._before, self._heads = table

    def position(self, writer: int) -> int:
        """The position of the writer's latest write here, or 0."""
        return int(self._positions[self._writers == writer].max(initial=0))

    def note(self, write: WriteId, head: int) -> None:
        """Remember a write, which is finished once the ring's head has reached `head`."""
        known = np.flatnonzero(self._writers == write.writer)
        place = known[0] if len(known) else self._heads.argmin()
        self._before[place] = self._positions[place] if len(known) else 0
        self._heads[place] = head
        self._writers[place], self._positions[place] = write

    def forget_unfinished(self, head: int) -> None:
        unfinished = self._heads > head
        self._positions[unfinished] = self._before[unfinished]
        self._heads[unfinished] = head


class Extension:
    """A feature of one ring, with its state in the ring's shared memory.

    The ring calls these hooks. All but `status` run under its lock.
    """

    def __init__(self, ring: "Ring") -> None:
        # A cycle would keep the rows' memory until the next garbage collection.
        self.ring: Ring = weakref.proxy(ring)

    @classmethod
    def of(cls, ring: "Ring") -> Self:
        """The ring's extension of this kind. Its options must call for one."""
        return cast(Self, ring.extensions[cls])

    def check(self, count: int, tail: int) -> None:
        """Raise if the ring must not take `count` more rows, or drop those before `tail`."""

    def on_insert(self, write: Write, slots: Array) -> None:
        """Rows were copied into `slots`, in place of evicted ones. `head` moves next."""

    def repair(self) -> None:
        """Make the state fit the rows `[tail, head)`, after a death or a clear."""

    def held(self, serials: range | Array) -> range | Array:
        """Those of these rows that count as being in the buffer."""
        return serials

    def status(self, status: Status) -> Status:
        """Fill in this feature's part."""
        return status


class Ring:
    """A ring as one process sees it. Its maker passes `first_serial`.

    Attributes:
        links: By slot, each row's flags and the way to its env's next row. See `kernels`.
        backward: The same for the row before.
        addresses: Its row of the kernels' table.
    """

    def __init__(
        self,
        layout: Layout,
        shard: int,
        meta: Segment,
        data: Segment | None,
        fixed: FixedColumn,
        columns: Sequence[Column],
        extensions: Sequence[type[Extension]],
        first_serial: int | None = None,
    ) -> None:
        self.layout, self.shard, self.meta, self.data = layout, shard, meta, data
        self.capacity = layout.spec.shard_capacity(shard)
        self.fixed, self.columns = fixed, [fixed, *columns]
        self.links = meta.array(layout.links, (self.capacity,), np.int64)
        self.backward = meta.array(layout.backward, (self.capacity,), np.int64)
        self.writers = Writers(layout, meta)
        self._updater = Updater(layout, meta, fixed)
        self._words = meta.array(0, (7,), np.int64).data
        self._mutex = Mutex(meta, _MUTEX, f"shard {shard}'s lock", create=first_serial is not None)
        if first_serial is not None:
            self._words[_TAIL] = self._words[_HEAD] = self._words[_ORIGIN] = first_serial
        self.addresses = np.zeros(kernels.COLUMNS, np.int64)
        self.addresses[: kernels.DEPTH] = (
            meta.address,
            self.capacity,
            self.links.ctypes.data,
            self.backward.ctypes.data,
            data.address if data else 0,
        )
        self.extensions = {kind: kind(self) for kind in extensions}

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
        nbytes = self.layout.reserved_bytes + sum([column.grown_bytes for column in self.columns])
        tail, head, size, origin = self._words[:_DIRTY]
        status = Status(size, tail, head, head - origin, nbytes, size)
        for extension in self.extensions.values():
            status = extension.status(status)
        return status

    def slots(self, first: int, end: int) -> Array:
        """The slots of the serials in `[first, end)`."""
        start = first % self.capacity
        slots = np.arange(start, start + end - first)
        if (room := self.capacity - start) < len(slots):
            slots[room:] -= self.capacity
        return slots

    def ids(self, serials: Array) -> Array:
        return self.layout.spec.ids.of(serials, self.shard)

    def lock(self, limit: float = BRIEFLY) -> None:
        """Take the lock, and repair what a dead holder left. Raises BusyError if it is held."""
        self._mutex.acquire(limit)
        if self._words[_DIRTY] or self._words[_VERSION] & 1:
            try:
                may_block()
                if self._words[_DIRTY]:
                    self._repair()
                if self._words[_VERSION] & 1:
                    self._updater.finish()
            except BaseException:
                self._mutex.release()
                raise

    def unlock(self) -> None:
        self._mutex.release()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.lock()
        try:
            yield
        finally:
            self.unlock()

    def recover(self) -> None:
        """Repair the ring if a process died while changing it. A live one is left to finish."""
        if self._words[_DIRTY]:
            with contextlib.suppress(BusyError):
                self.lock(limit=0)
                self.unlock()

    def set_dirty(self, dirty: bool) -> None:
        """Set this around a change under the lock. If the process dies in between, all repair."""
        self._words[_DIRTY] = dirty

    def write(self, write: Write) -> None:
        write_all([(self, write)])

    def check(self, write: Write) -> list[Any] | None:
        """Raise if the write must wait or can't be stored. It needs the lock.

        Returns each column's plan, or None if the ring has had this write already.
        """
        if write.id and self.writers.position(write.id.writer) >= write.id.position:
            return None
        if self._words[_SEALED]:
            raise FinishedError(SEALED)
        count, head = len(write.select), self.head
        tail = head + count - self.capacity
        for extension in self.extensions.values():
            extension.check(count, tail)
        if count > self.capacity:
            write = write.newest(self.capacity)
        held = range(self.tail, head)
        return [column.check(write, held, max(tail, held.start)) for column in self.columns]

    def store(self, write: Write, plans: list[Any] | None) -> None:
        """Carry out a write that was checked, without letting go of the lock in between."""
        if plans is None:
            write.last[write.chains] = -1
            return
        words = self._words
        end = words[_HEAD] + len(write.select)
        words[_DIRTY] = 1
        self._advance(_TAIL, end - self.capacity)
        if len(write.select) > self.capacity:  # Rows that never fit count as written and evicted.
            write.last[write.chains[: -self.capacity]] = -1
            write = write.newest(self.capacity)
            self._advance(_HEAD, end - self.capacity)
        tail, first = words[_TAIL], words[_HEAD]
        slots = self.slots(first, end)
        for column, plan in zip(self.columns, plans, strict=True):
            column.write(write, plan, first, slots)
        kernels.link(self.links, self.backward, write.chains, write.last, write.flags, first, tail)
        self.fixed.finish()
        for extension in self.extensions.values():
            extension.on_insert(write, slots)
        if write.id:
            self.writers.note(write.id, end)
        self._advance(_HEAD, end)
        words[_SIZE] = min(words[_SIZE] + len(slots), end - tail)
        words[_DIRTY] = 0

    def evict(self, tail: int, size: int) -> None:
        """Drop the rows before `tail`, after which `size` count as held. It needs the lock."""
        self._advance(_TAIL, tail)
        self._words[_SIZE] = size

    def _advance(self, counter: int, serial: int) -> None:
        if (step := serial - self._words[counter]) > 0:
            kernels.add(self.meta.address + counter * 8, step)

    def _repair(self) -> None:
        self._advance(_HEAD, self.tail)
        tail, head = self.tail, self.head
        slots = self.slots(tail, head)
        distances = self.links[slots] >> 2 & kernels.DISTANCE
        self.links[slots[np.arange(tail, head) + distances >= head]] &= 3
        self.writers.forget_unfinished(head)
        self._words[_SIZE] = head - tail
        for column in self.columns:
            column.repair(tail, slots)
        for extension in self.extensions.values():
            extension.repair()
        self._words[_DIRTY] = 0

    def clear(self, next_serial: int = 0) -> None:
        """Drop every row. Later rows get serials of at least `next_serial`."""
        may_block()
        with self.locked():
            for extension in self.extensions.values():
                extension.check(0, self.head)
            skipped = max(0, next_serial - self.head)
            self._words[_DIRTY] = 1
            self._words[_ORIGIN] += skipped
            self._advance(_TAIL, self.head + skipped)
            self._repair()

    def seal(self, sealed: bool) -> None:
        """Refuse all writes that haven't begun, or take them again."""
        with self.locked():
            self._words[_SEALED] = sealed

    def held(self) -> range | Array:
        """The serials of the rows that count as being in the buffer. It needs the lock."""
        serials: range | Array = range(self.tail, self.head)
        for extension in self.extensions.values():
            serials = extension.held(serials)
        return serials

    def rewrite(self, ids: Array, rows: Rows) -> None:
        """Give those of the ids that are this shard's, and not evicted, the values of `rows`."""
        found, shift = np.empty((2, len(ids)), np.int64), self.layout.spec.ids.shift
        self.lock()
        try:
            if count := kernels.find_rows(self.addresses, shift, self.shard, ids, found):
                self._updater.update(rows, found[0, :count], found[1, :count])
        finally:
            self.unlock()


def write_all(writes: Sequence[tuple[Ring, Write]]) -> None:
    """Store every write or, raising BusyError or a refusal, none. Rings come in shard order."""
    locked = []
    try:
        for ring, _ in writes:
            ring.lock()
            locked.append(ring)
        checked = [ring.check(write) for ring, write in writes]
        for (ring, write), plans in zip(writes, checked, strict=True):
            ring.store(write, plans)
    finally:
        for ring in locked:
            ring.unlock()


def address_table(layout: Layout, rings: Mapping[int, Ring]) -> Array:
    """The kernels' table of these rings, by shard."""
    table = np.zeros((layout.spec.shards, kernels.COLUMNS), np.int64)
    for shard, ring in rings.items():
        table[shard] = ring.addresses
    return table
