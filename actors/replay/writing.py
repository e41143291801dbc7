"""Writing rows into a buffer, from a shard actor or from any caller of `extend`.

Invariant: everything that can refuse or wait comes first and can be cancelled. Once the first row
is copied the write runs to its end, on the background loop if need be.
"""

import asyncio
import concurrent.futures
import itertools
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from headrace.actors.replay.client import Link
from headrace.actors.runtime.deadline import Deadline
from headrace.storage.ring.ring import Ring, Write, WriteId
from headrace.storage.ring.rows import Rows
from headrace.storage.schema import SKIP, Array, Arrays, Schema
from headrace.storage.shm.mutex import BusyError
from headrace.storage.threads import background, in_thread, shielded
from headrace.storage.write import bookkeeping
from headrace.storage.write.bookkeeping import Prepared
from headrace.storage.write.router import Dealer, Lanes

_INLINE_BYTES = 32 << 20  # Up to here a write takes a few milliseconds, and runs on the loop.
_INLINE_ROWS = 1 << 17
_GRACE = 5.0  # Seconds that a cancelled caller waits for the write to stop reading its data.


@dataclass
class Parcel:
    """A write as plain arrays, for a shard on another machine."""

    arrays: Arrays
    flags: Array
    chains: Array
    last: Array
    masses: Array | float | None
    ticket: WriteId | None

    def open(self, ring: Ring) -> Write:
        rows = Rows.of(self.arrays, ring.layout.schema)
        masses = self.masses.copy() if isinstance(self.masses, np.ndarray) else self.masses
        flags, chains, last = self.flags.copy(), self.chains.copy(), self.last.copy()
        return Write(rows, np.arange(len(rows)), flags, chains, last, masses, self.ticket)


class Writer:
    """One writer. Its writes take effect one at a time."""

    def __init__(self, link: Link, dealer: Dealer | Lanes | None = None) -> None:
        self.dealer = dealer or Dealer()
        self._link = link
        self._turn = threading.Lock()
        self._finishing: concurrent.futures.Future[None] | None = None
        self._stream = secrets.randbits(62) | 1 << 62
        self._positions = itertools.count(1)
        self._fitting: Schema | None = None
        self._row_bytes = 0

    async def prepare(self, rows: Rows, flags: Array | None = None) -> Prepared:
        """Check rows against the schema, or make theirs the schema."""
        config = self._link.config
        arguments = rows, config.spec.alpha, config.store_keys, flags
        if len(rows) > _INLINE_ROWS:
            data = await in_thread(bookkeeping.prepare, *arguments)
        else:
            data = bookkeeping.prepare(*arguments)
        # Fields are interned, so comparing with the last rows that fitted is by identity.
        if (given := data.rows.schema) != self._fitting:
            layout = (await self._link.with_schema(given)).layout
            bookkeeping.conform(data.rows, layout.schema)
            self._fitting = given if given == layout.schema else None
            self._row_bytes = layout.row_bytes
        return data

    async def admitted(self, timeout: float | None = None) -> bool:
        """Wait for the rate limit. Returns whether there was a wait."""
        link, deadline = self._link, None
        while True:
            mark = link.board.notifier.mark()
            if link.board.ledger.may_write():
                return deadline is not None
            link.check()
            deadline = deadline or Deadline("A writer", timeout)
            await link.board.notifier.wait(mark, deadline.allow(owed(link)))

    async def commit(self, data: Prepared, *, counted: bool, ticket: WriteId | None = None) -> None:
        while not self._turn.acquire(blocking=False):
            if (finishing := self._finishing) and not finishing.done():
                await asyncio.wait([asyncio.ensure_future(_ended(finishing))])
            else:
                await asyncio.sleep(0.0005)  # Another thread is in the middle of a short write.
        try:
            if not self._link.current:
                await self._link.refresh()
            count = len(data.rows)
            small = count * self._row_bytes <= _INLINE_BYTES and count <= _INLINE_ROWS
            writes = self._deal(data, ticket) if small else None
            if writes is not None:
                rows = sum(len(write.select) for write in writes.values())
                writes = {s: write for s, write in writes.items() if not self._try(s, write)}
                if not writes:
                    self._done(rows, counted)
                    self._turn.release()
                    return
        except BaseException:
            self._turn.release()
            raise
        self._finishing = background().submit(self._finish(data, writes, counted, ticket))
        await _through_cancel(self._finishing)

    def _deal(self, data: Prepared, ticket: WriteId | None) -> dict[int, Write]:
        statuses = self._link.statuses()
        largest = max(status.largest for status in statuses) or 1.0
        writes = self.dealer.deal(data, statuses)
        for write in writes.values():
            write.masses = largest if write.masses is None else write.masses
            write.ticket = ticket
        return writes

    def _try(self, shard: int, write: Write) -> bool:
        if (ring := self._link.rings.get(shard)) is None:
            return False
        try:
            ring.write(write, wait=False)
        except BusyError:
            return False
        return True

    async def _finish(
        self, data: Prepared, writes: dict[int, Write] | None, counted: bool, ticket: WriteId | None
    ) -> None:
        try:
            await self.store(writes or await in_thread(self._deal, data, ticket))
            self._done(int(np.count_nonzero(data.flags < SKIP)), counted)
        finally:
            self._turn.release()

    def _done(self, rows: int, counted: bool) -> None:
        self.dealer.record()
        self._link.board.ledger.wrote(rows, counted=counted)
        self._link.board.notifier.notify()

    async def store(self, writes: dict[int, Write]) -> None:
        """Carry out writes that are already dealt, waiting as long as it takes."""
        results = await asyncio.gather(
            *itertools.starmap(self._store, writes.items()), return_exceptions=True
        )
        for result in results:
            if result is not None:
                raise result

    async def _store(self, shard: int, write: Write) -> None:
        if ring := self._link.rings.get(shard):
            await in_thread(lambda: ring.write(write, wait=True))
            return
        used, chains = np.unique(write.chains, return_inverse=True)
        leaves = write.rows.leaves
        arrays = await in_thread(lambda: {k: leaf.take(write.select) for k, leaf in leaves.items()})
        ticket = write.ticket or WriteId(self._stream, next(self._positions))
        parcel = Parcel(arrays, write.flags, chains, write.last[used], write.masses, ticket)
        write.last[used] = await self._link.on_shard(shard, unpacking(parcel), "write", parcel)


def unpacking(parcel: Parcel) -> Callable[[Ring], Array]:
    """The function that writes a parcel into a ring, and returns where its chains now end."""

    def write_into(ring: Ring) -> Array:
        write = parcel.open(ring)
        ring.write(write, wait=True)
        return write.last

    return write_into


def owed(link: Link) -> str:
    """What a writer that the rate limit holds back is waiting for."""
    return (
        f"learners to sample: samples_per_insert={link.config.samples_per_insert:g} holds writes "
        f"back while {link.board.ledger.balance:,.0f} rows are still to be sampled."
    )


async def _ended(future: concurrent.futures.Future[None]) -> None:
    await asyncio.gather(shielded(future), return_exceptions=True)


async def _through_cancel(future: concurrent.futures.Future[None]) -> None:
    try:
        await shielded(future)
    except asyncio.CancelledError:
        await asyncio.wait([asyncio.ensure_future(_ended(future))], timeout=_GRACE)
        raise
