"""One machine's rings as a table: insert, sample, get, take, update and set priorities.

Invariant: an item is returned only if its oldest row was still at or past `tail` after the last of
its bytes was copied, and no row was rewritten meanwhile. A draw that a writer overtakes is made
again from scratch, shard included, so the accepted ones follow the sampler's distribution.

Every method is synchronous, and none waits for long. One that finds something in its way raises
BusyError, and the client tries it again.
"""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeVar, TypeVarTuple

import numpy as np

from headrace.storage.ring import kernels
from headrace.storage.ring.column import Write
from headrace.storage.ring.layout import Layout
from headrace.storage.ring.queue import Claim, Queue
from headrace.storage.ring.ring import Ring, write_all
from headrace.storage.ring.rows import Rows
from headrace.storage.sample.batch import Batch, join, writable
from headrace.storage.sample.rejection import RejectionSampler
from headrace.storage.sample.request import Request
from headrace.storage.sample.rings import Rings
from headrace.storage.sample.samplers import Drawn, OvertakenError, Sampler
from headrace.storage.sample.staleness import Staleness
from headrace.storage.sample.windows import WholeEpisode, Window
from headrace.storage.schema import Array
from headrace.storage.threads import QUICK_BYTES, may_block

T = TypeVar("T")
Args = TypeVarTuple("Args")

_QUICK_SECONDS = 0.02
_ROW_OVERHEAD = 256  # What finding and linking a row costs, as bytes to copy.
_TRIES = 3  # Copies that writers may overtake before a reader takes the locks.


@dataclass(frozen=True)
class Update:
    """New values for some keys of stored rows. `ids` names each of `rows`, or is -1 to skip it."""

    ids: Array
    rows: Rows

    def select(self, places: Array) -> "Update":
        """A copy of some of the rows."""
        if len(places) * sum(leaf.field.nbytes for leaf in self.rows.leaves.values()) > QUICK_BYTES:
            may_block()
        leaves = {
            key: leaf.some(places, (1, len(places))) for key, leaf in self.rows.leaves.items()
        }
        return Update(self.ids[places], Rows(leaves, (1, len(places))))


@dataclass(frozen=True)
class PriorityUpdate:
    """New masses, which are `priority ** alpha`, for the rows that `ids` names."""

    ids: Array
    masses: Array

    def select(self, places: Array) -> "PriorityUpdate":
        return PriorityUpdate(self.ids[places], self.masses[places])


class Table:
    """The given rings, by shard. A `device` is a `torch.device`, or None for NumPy arrays.

    With `oldest_version`, no sample holds a row whose `policy_version` is before what that gives.
    """

    def __init__(
        self,
        layout: Layout,
        rings: Mapping[int, Ring],
        sampler: Sampler,
        seeds: random.Random,
        oldest_version: Callable[[], int] | None = None,
    ) -> None:
        self.layout, self.rings = layout, Rings(layout, rings)
        self._staleness = Staleness(self.rings, oldest_version) if oldest_version else None
        if self._staleness:
            sampler = self._staleness.sampler(sampler)
        self._sampler, self._seeds = sampler, seeds
        self._rejection = RejectionSampler(self.rings, sampler, seeds)
        self._queues = [Queue.of(ring) for ring in rings.values() if layout.spec.queue]
        self.quick_rows = QUICK_BYTES // (layout.row_bytes + _ROW_OVERHEAD)  # Of a write.
        self._slow = True  # A user's sampler may take any time, so the last draw's is the guide.

    def size(self) -> int:
        return sum([ring.size for ring in self.rings.by_shard.values()])

    def changes(self) -> object:
        """A value that changes when rows are written, evicted or rewritten, or priorities set."""
        rings = self.rings
        ends = [(ring.tail, ring.head) for ring in rings.by_shard.values()]
        return (
            ends,
            [priorities.updates for priorities in rings.priorities.values()],
            kernels.versions(rings.addresses),
        )

    def insert(self, writes: Mapping[int, Write]) -> None:
        """Store each shard's write, or raise and store none."""
        if sum([len(write.select) for write in writes.values()]) > self.quick_rows:
            may_block()
        write_all([(self.rings.by_shard[shard], write) for shard, write in writes.items()])

    def update(self, update: Update) -> None:
        """Rewrite those of the rows that are here."""
        row_bytes = sum([leaf.field.nbytes for leaf in update.rows.leaves.values()])
        if len(update.ids) * (row_bytes + _ROW_OVERHEAD) > QUICK_BYTES:
            may_block()
        for ring in self.rings.by_shard.values():
            ring.rewrite(writable(update.ids), update.rows)

    def set_priorities(self, update: PriorityUpdate) -> None:
        """Set the masses of those of the rows that are here."""
        if len(update.ids) * 2 * _ROW_OVERHEAD > QUICK_BYTES:
            may_block()
        for priorities in self.rings.priorities.values():
            priorities.set_masses(writable(update.ids), writable(update.masses))

    def sample(self, request: Request, count: int, device: Any) -> Batch | None:
        """Draw `count` items with replacement, or return None if no row can anchor one."""
        if self._slow or count * request.item_work > QUICK_BYTES:
            may_block()
        window = self._sampled(request) if self._staleness else request.window
        began, parts = perf_counter(), []
        for _ in range(_TRIES):
            try:
                drawn = self._draw(window, count)
            except OvertakenError:
                with self._locked():
                    drawn = self._draw(window, count, locked=True)
            if not len(drawn.ids):
                break
            parts.append(part := self._read(request, drawn, device))
            if not (count := count - len(part.ids)):
                break
        if count and (parts or self._rejection.may_have_missed(window)):
            with self._locked():
                while count and len((drawn := self._draw(window, count, locked=True)).ids):
                    parts.append(self._read(request, drawn, device))
                    count -= len(parts[-1])
        self._slow = perf_counter() - began > _QUICK_SECONDS
        if count:
            return None
        return parts[0] if len(parts) == 1 else join(parts)

    def _draw(self, window: Window, count: int, locked: bool = False) -> Drawn:
        if window.selective:
            return self._rejection.draw(window, count, locked=locked)
        return self._sampler.draw_from(self.rings, count, self._seeds.getrandbits(62))

    def _sampled(self, request: Request) -> Window:
        """The request's window, which under `max_staleness` also rejects stale items."""
        if self._staleness is None:
            return request.window
        self._staleness.update()
        return self._staleness.window(request.window)

    def get(self, request: Request, ids: Array, device: Any, sampled: bool = False) -> Batch:
        """The items at these anchors, in their order, less those that can't be had.

        If they are being `sampled`, stale ones are left out too.
        """
        if len(ids) * request.item_work > QUICK_BYTES:
            may_block()
        window = self._sampled(request) if sampled else request.window
        if window.selective or self.rings.valid(ids)[1]:
            ids = ids[self._anchors(window, ids)]
        if not len(ids):
            return Batch.empty(request.empty())
        return self._read(request, Drawn(ids), device, sampled)

    def holds(self, ids: Array) -> Array:
        """Which of these rows are here."""
        return self.rings.valid(ids)[0]

    def can_anchor(self, request: Request, ids: Array) -> Array:
        """Which of these rows are here, and anchor an item that may be sampled."""
        return self._anchors(self._sampled(request), ids)

    def _anchors(self, window: Window, ids: Array) -> Array:
        valid = self.holds(ids)
        if window.selective and valid.any():
            valid[valid] = window.can_start(self.rings, ids[valid])
        return valid

    def mass(self, request: Request) -> float:
        """The mass of the rows that can anchor an item."""
        may_block()
        window = self._sampled(request)
        try:
            return self._rejection.mass(window)
        except OvertakenError:
            with self._locked():
                return self._rejection.mass(window)

    def fresh_ids(self, most: int | None = None) -> Array:
        """Under `max_staleness`, the rows that aren't stale, or the first `most` of each list."""
        assert self._staleness is not None
        may_block()
        self._staleness.update()
        rings, serials = self.rings.by_shard, self._staleness.serials
        return np.concatenate([rings[s].ids(some[:most]) for s in rings for some in serials(s)])

    def take(self, request: Request, claim: Claim, device: Any) -> Batch | None:
        """Claim and copy up to `claim.count` of a queue's items. If it raises, it claims none."""
        if claim.count * request.item_work > QUICK_BYTES:
            may_block()
        gather, claimed = self.rings.gathers.to(device), list[tuple[Queue, Array]]()
        try:
            self._claim(request, claim, claimed)
            if not claimed:
                return None
            ids = np.concatenate([some for _, some in claimed])
            rows = ids if request.window.length else ids[:, 0].copy()
            leaves = self.unchanged(request.read_rows, self.rings, gather, rows, self._seeds)
        except BaseException:
            for queue, some in claimed:
                queue.release(some, claim.token)
            raise
        batch = Batch(ids[:, 0].copy(), None, leaves, ids)
        valid, cleared = self.rings.valid(batch.ids)
        return batch.select(valid.nonzero()[0]) if cleared else batch

    def _claim(self, request: Request, claim: Claim, claimed: list[tuple[Queue, Array]]) -> None:
        """Each shard gives its share, then the fullest give any. Whole sequences come first."""
        queues, count, window = self._queues, claim.count, request.window
        turns = []
        if len(queues) > 1:
            queues = sorted(queues, key=lambda queue: -queue.filled)
            total = sum([queue.filled for queue in queues]) or 1
            turns += [(queue, count * queue.filled // total, False) for queue in queues]
        turns += [(queue, count, False) for queue in queues]
        if claim.flush:
            turns += [(queue, count, True) for queue in queues]
        for queue, share, flush in turns:
            if not (wanted := min(count, share)):
                continue
            if isinstance(window, WholeEpisode):
                ids = queue.claim_episodes(claim, wanted, request.rows)
            else:
                ids = queue.claim(claim, wanted, request.rows, window.cross, flush)
            if len(ids):
                claimed.append((queue, ids))
                count -= len(ids)

    def sweep(self, claim: Claim, episodes: bool) -> None:
        """Drop all that claims of rows, or of `episodes`, would drop from a queue on their way."""
        may_block()
        for queue in self._queues:
            if episodes:
                queue.claim_episodes(claim, 0, 1)
            else:
                queue.claim(claim, 0, 1, False, False)

    def settle(self, token: int, read: bool | Array) -> None:
        """End a claim. All its rows are read, or none, or those with the given ids."""
        for queue in self._queues:
            queue.settle(token, read)

    def _read(self, request: Request, drawn: Drawn, device: Any, sampled: bool = True) -> Batch:
        """The items at the drawn anchors, less those that a writer overtook."""
        rings, oldest = self.rings, drawn.ids
        gather = rings.gathers.to(device)
        if request.plain:
            leaves = self.unchanged(gather, drawn.ids, request.keys)
        else:
            leaves, oldest = self.unchanged(request.read, rings, gather, drawn.ids, self._seeds)
        batch, valid = Batch(drawn.ids, drawn.masses, leaves), np.empty(len(oldest), bool)
        if kernels.mark_valid(rings.addresses, rings.shift, oldest, valid):
            batch = batch.select(valid.nonzero()[0])
        if self._staleness and sampled:
            return self._staleness.checked(request.window, batch)
        return batch

    def unchanged(self, copy: Callable[[*Args], T], *args: *Args) -> T:
        """The result of a copy during which no row was rewritten."""
        addresses = self.rings.addresses
        for _ in range(_TRIES):
            if (before := kernels.versions(addresses)) >= 0:
                result = copy(*args)
                if kernels.versions(addresses) == before:
                    return result
        with self._locked():
            return copy(*args)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep writers out."""
        may_block()
        with contextlib.ExitStack() as stack:
            for ring in self.rings.by_shard.values():  # Always in shard order, so none deadlock.
                stack.enter_context(ring.locked())
            yield
