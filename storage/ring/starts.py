"""A second priority tree, of only those rows that can start a sequence.

A learner of sequences lowers the priorities of their first rows. The rows near an episode's end
start none, so they keep their high ones, until nearly every draw from the first tree is in vain.
A reader that sees this happen builds the index, and writers keep it up to date from then on.

Invariant: while `length` is set, a leaf holds its row's mass if `length` linked rows begin there,
and else 0. Changes take the priority lock. After a writer's death the index is dropped.
"""

import numpy as np

from headrace.storage.ring import kernels
from headrace.storage.ring.priorities import Tree
from headrace.storage.schema import Array

_LENGTH, _CROSS = range(2)


class StartIndex:
    """`form` is two words of the ring's header. `links` and `backward` are the ring's."""

    def __init__(
        self, tree: Tree, priorities: Tree, form: memoryview, links: Array, backward: Array
    ) -> None:
        self.tree = tree
        self._priorities, self._form = priorities, form
        self._links, self._backward = links, backward

    @property
    def length(self) -> int:
        """The length of the sequences that it is for, or 0 while there is no index."""
        return self._form[_LENGTH]

    def covers(self, length: int, cross: bool) -> bool:
        """Whether it holds every row that can start such a sequence, if not only those."""
        return 0 < self.length <= length and self._form[_CROSS] >= cross

    def is_for(self, length: int, cross: bool) -> bool:
        return (self.length, self._form[_CROSS]) == (length, cross)

    def drop(self) -> None:
        self._form[_LENGTH] = 0

    def build(self, length: int, cross: bool, tail: int, head: int) -> None:
        """Index the rows `[tail, head)`. It needs the ring's write lock."""
        self.drop()
        self._form[_CROSS] = cross
        self._admit(np.arange(len(self._links)), length, tail, tail, head)
        self._form[_LENGTH] = length

    def extend(self, slots: Array, tail: int, first: int) -> None:
        """Follow a write that has put rows, from the serial `first` on, into `slots`."""
        self._admit(slots, self.length, tail, first, first + len(slots))

    def _admit(self, emptied: Array, length: int, tail: int, first: int, end: int) -> None:
        tree, found = self.tree, np.empty(end - first, np.int64)
        tree.lock(wait=True, limit=None)
        try:
            tree.begin()
            tree.leaves[emptied] = 0.0
            count = kernels.admit_starts(
                self._links, self._backward, self._priorities.leaves, tree.leaves,
                tail, first, end, length, bool(self._form[_CROSS]), found,
            )  # fmt: skip
            tree.end(np.concatenate([emptied, found[:count]]), len(emptied) + count)
        finally:
            tree.unlock()

    def mirror(self, slots: Array) -> None:
        """Copy these slots' new masses from the first tree. It needs the priority lock."""
        slots = slots[self.tree.leaves[slots] > 0]
        self.tree.assign(slots, self._priorities.leaves[slots])
