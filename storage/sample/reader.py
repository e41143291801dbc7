"""Reading items from the rings on this machine: choose starts, form windows, gather, check.

Invariant: an item is returned only if its first row was still at or past `tail` after the last of
its bytes was copied. A rejected or overtaken draw is made again from scratch, shard included, so
the accepted ones follow the sampler's distribution over all rings.

Calls with `wait=False` do a bounded amount of work and take no lock; they raise BusyError when that
isn't enough. The same call with `wait=True` belongs in a thread.
"""

import random
from collections.abc import Mapping
from time import perf_counter
from typing import Any

from headrace.storage.ring.columns import Gather
from headrace.storage.ring.layout import Layout
from headrace.storage.ring.ring import Ring
from headrace.storage.sample.choosing import Chooser
from headrace.storage.sample.items import Items, join
from headrace.storage.sample.request import Request
from headrace.storage.sample.rings import Rings
from headrace.storage.sample.sampler import Drawn, Sampler
from headrace.storage.schema import MASK, Array, Key
from headrace.storage.shm.mutex import BusyError

QUICK_BYTES = 32 << 20  # Up to here a copy takes a few milliseconds, and may run on a loop.
_QUICK_SECONDS = 0.02
_TRIES = 3  # Gathers that a writer may overtake before the reader takes the locks.


class Reader:
    """Reads `rings`, by shard. A `device` is a `torch.device`, or None for arrays if it can be."""

    def __init__(
        self, layout: Layout, rings: Mapping[int, Ring], sampler: Sampler, seeds: random.Random
    ) -> None:
        self.layout, self.rings = layout, Rings(layout, rings)
        self._chooser, self._seeds = Chooser(self.rings, sampler, seeds), seeds
        self._slow = True  # A user's sampler may take any time, so the last draw's is the guide.

    def draw(self, request: Request, count: int, device: Any, wait: bool) -> Items | None:
        """Draw `count` items, or return None if no row can start one."""
        if self._slow and not wait:
            raise BusyError
        began = perf_counter()
        items = self._draw(self.gather_for(request, count, device, wait), request, count, wait)
        self._slow = perf_counter() - began > _QUICK_SECONDS
        return items

    def _draw(self, gather: Gather, request: Request, count: int, wait: bool) -> Items | None:
        shares = []
        for _ in range(_TRIES):
            if not len((drawn := self._chooser.choose(request.window, count, wait)).ids):
                if not self._chooser.may_have_missed(request.window):
                    return None
                break
            shares.append(items := self._read(gather, request, drawn, wait))
            if not (count := count - len(items.ids)):
                return items if len(shares) == 1 else join(shares)
        if not wait:
            raise BusyError
        with self.rings.locked():
            while count:
                drawn = self._chooser.choose(request.window, count, wait, locked=True)
                if not len(drawn.ids):
                    return None
                shares.append(self._read(gather, request, drawn, wait))
                count -= len(shares[-1])
        return join(shares)

    def read(self, request: Request, starts: Array, device: Any, wait: bool) -> Items | None:
        """The items that start at these ids, leaving out those that can't be had."""
        gather = self.gather_for(request, len(starts), device, wait)
        if request.window.selective or self.rings.valid(starts)[1]:
            starts = starts[self.startable(request, starts, wait=wait)]
        return self._read(gather, request, Drawn(starts), wait) if len(starts) else None

    def startable(self, request: Request, ids: Array, wait: bool) -> Array:
        """Which of these rows are still there, and start an item."""
        valid, _ = self.rings.valid(ids)
        if request.window.selective and valid.any():
            valid[valid] = request.window.can_start(self.rings, ids[valid])
        return valid

    def mass(self, request: Request, wait: bool) -> float:
        """The mass of the rows that can start an item."""
        if not wait:
            raise BusyError
        return self._chooser.mass(request.window)

    def gather_for(self, request: Request, count: int, device: Any, wait: bool) -> Gather:
        if count * request.item_work > QUICK_BYTES and not wait:
            raise BusyError
        return self.rings.gathers.to(device, wait=wait)

    def _read(self, gather: Gather, request: Request, starts: Drawn, wait: bool) -> Items:
        items = self.items(gather, request, request.window.rows(self.rings, starts.ids), wait)
        items.masses = starts.masses
        return self.still_held(items)

    def items(self, gather: Gather, request: Request, ids: Array, wait: bool) -> Items:
        """The items that have these rows. Pass them through `still_held`."""

        def copy_rows() -> dict[Key, Any]:
            leaves = gather(ids, request.keys)
            for lookahead in request.lookaheads:
                leaves |= lookahead.derive(self.rings, gather, ids, self._seeds.getrandbits(62))
            return leaves

        leaves = self.rings.unchanged(copy_rows, wait=wait)
        if request.window.padded:
            leaves[MASK] = ids >= 0
        return Items(ids[:, 0].copy() if ids.ndim > 1 else ids, None, leaves)

    def still_held(self, items: Items) -> Items:
        valid, stale = self.rings.valid(items.ids)
        return items.select(valid.nonzero()[0]) if stale else items
