"""A ring's priorities, as masses (`priority ** alpha`) in a float64 tree in shared memory.

Invariant: when the dirty flag is clear, every node is the sum, and the minimum, of its children.
Changes take the tree's own short lock; a holder that finds the flag set rebuilds the nodes. Draws
take no lock: one that a change throws onto an empty leaf is drawn again.
"""

from typing import Any

import numpy as np

from headrace.storage.errors import SchemaError
from headrace.storage.ring import kernels
from headrace.storage.ring.layout import Layout
from headrace.storage.schema import Array
from headrace.storage.shm.memory import Segment
from headrace.storage.shm.mutex import BusyError, Mutex

_STATE, _MUTEX = 256, 320  # Offsets in the ring's header.
_DIRTY, _LARGEST = range(2)


def masses_of(priorities: Array, alpha: float) -> Array:
    """Turn a row of priorities into masses. Refuses any that is NaN, infinite or negative."""
    masses = priorities.astype(np.float64)
    if (bad := kernels.raise_to(masses, alpha)) >= 0:
        raise SchemaError(
            f"A priority must be finite and not negative, but priority[{bad}] is "
            f"{priorities[bad]}. No priority was changed."
        )
    return masses


class Tree:
    """The tree of one shard. `row` is the shard's row of the kernels' table."""

    def __init__(
        self, layout: Layout, shard: int, meta: Segment, row: Array, *, create: bool
    ) -> None:
        self.leaves = meta.array(layout.sums[0], (int(row[kernels.CAPACITY]),), np.float64)
        self._total = meta.array(layout.sums[-1], (1,), np.float64).data
        self._least = meta.array(layout.minima[-1], (1,), np.float64).data
        self._state: Any = meta.array(_STATE, (2,), np.float64).data
        self._mutex = Mutex(meta, _MUTEX, f"shard {shard}'s priority lock", create=create)
        self._row = row
        self._shard = shard
        self._shift = layout.spec.shift

    @property
    def total(self) -> float:
        return self._total[0]

    @property
    def least(self) -> float:
        """The smallest mass that isn't priority zero, or 0 if there is none."""
        return self._least[0]

    @property
    def largest(self) -> float:
        """The largest mass since the ring was made or cleared."""
        return float(self._state[_LARGEST])

    @property
    def dirty(self) -> bool:
        return bool(self._state[_DIRTY])

    def update(self, keys: Array, masses: Array, *, wait: bool) -> None:
        """Set the masses of those keys that are this shard's and not evicted."""
        nodes = np.empty(len(keys), np.int64)
        self._begin(wait)
        try:
            count, largest = kernels.set_leaves(
                self._row, self._shift, self._shard, keys, masses, nodes
            )
            self._commit(nodes, count, largest)
        finally:
            self._mutex.release()

    def assign(self, slots: Array, masses: Array | float, *, forget: bool = False) -> None:
        """Set the masses of slots, for a writer. `forget` resets the largest mass so far."""
        self._begin(wait=True)
        try:
            self.leaves[slots] = masses
            if forget:
                self._state[_LARGEST] = 0.0
            self._commit(
                slots.copy(),
                len(slots),
                masses if isinstance(masses, float) else float(masses.max()),
            )
        finally:
            self._mutex.release()

    def repair(self, *, wait: bool) -> None:
        """Rebuild the nodes if the last holder died. A live holder is left to finish."""
        try:
            self._mutex.acquire(wait=False)
        except BusyError:
            return
        try:
            self._rebuild_if_dirty(wait)
        finally:
            self._mutex.release()

    def _begin(self, wait: bool) -> None:
        self._mutex.acquire(wait=wait)
        try:
            self._rebuild_if_dirty(wait)
        except BaseException:
            self._mutex.release()
            raise
        self._state[_DIRTY] = 1.0

    def _rebuild_if_dirty(self, wait: bool) -> None:
        if self._state[_DIRTY]:
            if not wait:
                raise BusyError
            self._commit(np.arange(len(self.leaves)), len(self.leaves), 0.0)

    def _commit(self, nodes: Array, count: int, largest: float) -> None:
        kernels.refresh_tree(self._row, nodes, count)
        if largest > self._state[_LARGEST] and largest > kernels.TINY:
            self._state[_LARGEST] = largest
        self._state[_DIRTY] = 0.0
