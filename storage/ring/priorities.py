"""A ring's priorities, as masses (`priority ** alpha`) in float64 trees in shared memory.

Invariant: while the ring isn't dirty, every node is the sum, and the minimum, of its children.
Changes take the ring's lock. Draws take none: one that a change throws onto an empty leaf is drawn
again.
"""

from typing import Any

import numpy as np

from headrace.storage.errors import SchemaError
from headrace.storage.ring import kernels
from headrace.storage.ring.column import Write
from headrace.storage.ring.layout import TreeLayout
from headrace.storage.ring.ring import Extension, Ring, Status
from headrace.storage.schema import Array

_LENGTH, _CROSS = range(2)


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
    """A mass for each slot of a ring, with their sum and their minimum.

    Attributes:
        addresses: The ring's row of the kernels' table, with this tree's levels filled in.
    """

    def __init__(self, ring: Ring, levels: TreeLayout) -> None:
        meta = ring.meta
        self.leaves = meta.array(levels.sums[0], (ring.capacity,), np.float64)
        self.addresses = ring.addresses.copy()
        self.addresses[kernels.DEPTH] = depth = len(levels.sums)
        self.addresses[kernels.SUMS :][:depth] = np.add(levels.sums, meta.address)
        self.addresses[kernels.MINIMA :][:depth] = np.add(levels.minima, meta.address)
        self._total = meta.array(levels.sums[-1], (1,), np.float64).data
        self._least = meta.array(levels.minima[-1], (1,), np.float64).data

    @property
    def total(self) -> float:
        return self._total[0]

    @property
    def least(self) -> float:
        """The smallest mass that isn't priority zero, or 0 if there is none."""
        return self._least[0]

    def refresh(self, slots: Array) -> None:
        """Recompute the nodes above these leaves. It overwrites `slots`."""
        kernels.refresh_tree(self.addresses, slots, len(slots))


class StartIndex:
    """A second tree, of only those rows that can start a sequence.

    A learner of sequences lowers the priorities of their first rows. The rows near an episode's
    end start none, so they keep their high ones, until nearly every draw from the first tree is
    rejected. A reader that sees this builds the index, and writers keep it up to date from then on.

    While `length` is set, a leaf holds its row's mass if `length` linked rows begin there, and
    else 0. Changes need the ring's lock.
    """

    def __init__(self, ring: Ring, priorities: Tree, levels: TreeLayout) -> None:
        self.tree = Tree(ring, levels)
        self._ring, self._priorities = ring, priorities
        self._form = ring.meta.array(levels.state, (2,), np.int64).data

    @property
    def length(self) -> int:
        """The length of the sequences that it is for, or 0 while there is no index."""
        return self._form[_LENGTH]

    def covers(self, length: int, cross: bool) -> bool:
        """Whether it holds every row that can start such a sequence, and perhaps others."""
        return 0 < self.length <= length and self._form[_CROSS] >= cross

    def is_for(self, length: int, cross: bool) -> bool:
        return (self.length, self._form[_CROSS]) == (length, cross)

    def drop(self) -> None:
        self._form[_LENGTH] = 0

    def build(self, length: int, cross: bool) -> None:
        """Index the ring's rows anew."""
        self.drop()
        self._form[_CROSS] = cross
        self._admit(np.arange(self._ring.capacity), length, self._ring.tail, self._ring.head)
        self._form[_LENGTH] = length

    def extend(self, slots: Array) -> None:
        """Follow a write that has put rows into `slots`."""
        self._admit(slots, self.length, self._ring.head, self._ring.head + len(slots))

    def _admit(self, emptied: Array, length: int, first: int, end: int) -> None:
        ring, leaves, found = self._ring, self.tree.leaves, np.empty(end - first, np.int64)
        leaves[emptied] = 0.0
        count = kernels.admit_starts(
            ring.links, ring.backward, self._priorities.leaves, leaves,
            ring.tail, first, end, length, bool(self._form[_CROSS]), found,
        )  # fmt: skip
        self.tree.refresh(np.concatenate([emptied, found[:count]]))

    def mirror(self, slots: Array) -> None:
        """Copy these slots' new masses from the first tree."""
        slots = slots[self.tree.leaves[slots] > 0]
        self.tree.leaves[slots] = self._priorities.leaves[slots]
        self.tree.refresh(slots)


class Priorities(Extension):
    """Gives each of a ring's rows a mass."""

    def __init__(self, ring: Ring) -> None:
        super().__init__(ring)
        rows, starts = ring.layout.trees
        self.tree = Tree(ring, rows)
        self.starts = StartIndex(self.ring, self.tree, starts)
        self._largest: Any = ring.meta.array(rows.state, (1,), np.float64).data
        self._updates = ring.meta.array(rows.state + 8, (1,), np.int64).data
        self._shift = ring.layout.spec.ids.shift

    @property
    def updates(self) -> int:
        """How often `set_masses` has run, in any process."""
        return self._updates[0]

    @property
    def largest(self) -> float:
        """The largest mass since the ring was made or cleared."""
        return float(self._largest[0])

    def raise_largest(self, mass: float) -> None:
        """Count `mass` among the masses so far."""
        if mass > self._largest[0] and mass > kernels.TINY:
            self._largest[0] = mass

    def set_masses(self, ids: Array, masses: Array) -> None:
        """Set the masses of those ids that are this shard's and not evicted."""
        ring, addresses, slots = self.ring, self.tree.addresses, np.empty(len(ids), np.int64)
        ring.lock()
        try:
            ring.set_dirty(True)
            count, top = kernels.set_leaves(addresses, self._shift, ring.shard, ids, masses, slots)
            if self.starts.length:
                self.starts.mirror(slots[:count])
            kernels.refresh_tree(addresses, slots, count)
            self.raise_largest(top)
            self._updates[0] += 1
            ring.set_dirty(False)
        finally:
            ring.unlock()

    def set_drawable(self, serials: Array, drawable: Array) -> None:
        """Take the mass from rows that must not be drawn. One that may be again counts as new."""
        ring, leaves = self.ring, self.tree.leaves
        wrong = (leaves[serials % ring.capacity] > 0) != drawable
        if not wrong.any():
            return
        with ring.locked():
            wrong &= serials >= ring.tail
            slots = serials[wrong] % ring.capacity
            ring.set_dirty(True)
            leaves[slots] = drawable[wrong] * (self.largest or 1.0)
            if drawable[wrong].any():
                self.starts.drop()
            elif self.starts.length:
                self.starts.mirror(slots)
            self.tree.refresh(slots)
            self._updates[0] += 1
            ring.set_dirty(False)

    def masses(self, slots: Array) -> Array:
        """These rows' masses, for a checkpoint. A row that has lost its own counts as new."""
        masses = self.tree.leaves[slots]
        return np.where(masses > 0, masses, self.largest or 1.0)

    def on_insert(self, write: Write, slots: Array) -> None:
        masses = (self.largest or 1.0) if write.masses is None else write.masses
        self.tree.leaves[slots] = masses
        self.tree.refresh(slots.copy())
        self.raise_largest(masses if isinstance(masses, float) else masses.max(initial=0.0))
        if self.starts.length:
            self.starts.extend(slots)

    def repair(self) -> None:
        ring = self.ring
        self.starts.drop()
        self.tree.leaves[ring.slots(ring.head, ring.tail + ring.capacity)] = 0.0
        self.tree.refresh(np.arange(ring.capacity))
        if ring.head == ring.tail:
            self._largest[0] = 0.0

    def status(self, status: Status) -> Status:
        return status._replace(mass=self.tree.total, least=self.tree.least, largest=self.largest)
