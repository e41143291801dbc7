"""A ring's priorities, as masses (`priority ** alpha`) in a float64 tree in shared memory.

Invariant: when the dirty flag is clear, every node is the sum, and the minimum, of its children.
Changes take the ring's priority lock; a holder that finds the flag set rebuilds the nodes. Draws
take no lock: one that a change throws onto an empty leaf is drawn again.
"""

from typing import Any

import numpy as np

from headrace.storage.errors import SchemaError
from headrace.storage.ring import kernels
from headrace.storage.ring.layout import Levels
from headrace.storage.schema import Array
from headrace.storage.shm.memory import Segment
from headrace.storage.shm.mutex import BRIEFLY, BusyError, Mutex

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
    """One shard's tree. `addresses` is the ring's row of the kernels' table.

    Attributes:
        addresses: That row, with this tree's levels filled in.
    """

    def __init__(self, levels: Levels, meta: Segment, addresses: Array, mutex: Mutex) -> None:
        self.leaves = meta.array(levels.sums[0], (int(addresses[kernels.CAPACITY]),), np.float64)
        self.addresses = addresses.copy()
        self.addresses[kernels.DEPTH] = depth = len(levels.sums)
        self.addresses[kernels.SUMS :][:depth] = np.add(levels.sums, meta.address)
        self.addresses[kernels.MINIMA :][:depth] = np.add(levels.minima, meta.address)
        self._total = meta.array(levels.sums[-1], (1,), np.float64).data
        self._least = meta.array(levels.minima[-1], (1,), np.float64).data
        self._state: Any = meta.array(levels.state, (2,), np.float64).data
        self._mutex = mutex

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

    def lock(self, *, wait: bool, limit: float | None = BRIEFLY) -> None:
        """Take the lock, which a thread may hold several times, on a tree that adds up."""
        self._mutex.acquire(wait=wait, limit=limit)
        if self._state[_DIRTY]:
            if not wait:
                self._mutex.release()
                raise BusyError
            self.end(np.arange(len(self.leaves)), len(self.leaves))

    def unlock(self) -> None:
        self._mutex.release()

    def begin(self) -> None:
        """Call this, with the lock, before changing leaves."""
        self._state[_DIRTY] = 1.0

    def end(self, slots: Array, count: int, largest: float = 0.0) -> None:
        """Recompute what lies above the first `count` of `slots`, which it overwrites."""
        kernels.refresh_tree(self.addresses, slots, count)
        if largest > self._state[_LARGEST] and largest > kernels.TINY:
            self._state[_LARGEST] = largest
        self._state[_DIRTY] = 0.0

    def assign(self, slots: Array, masses: Array | float, *, forget: bool = False) -> None:
        """Set the masses of slots, for a writer. `forget` resets the largest mass so far."""
        self.lock(wait=True, limit=None)
        try:
            self.begin()
            self.leaves[slots] = masses
            if forget:
                self._state[_LARGEST] = 0.0
            largest = masses if isinstance(masses, float) else masses.max(initial=0.0)
            self.end(slots.copy(), len(slots), largest)
        finally:
            self.unlock()

    def repair(self, *, wait: bool) -> None:
        """Rebuild the nodes if the last holder died. A live holder is left to finish."""
        try:
            self._mutex.acquire(wait=False)
        except BusyError:
            return
        try:
            self.lock(wait=wait)
            self.unlock()
        finally:
            self._mutex.release()
