"""Blocks of memory that rows share, and that are reused once those rows are evicted.

Invariant: a block's `last_use` is above the serial of every row that refers to it, and a block is
reused only once `tail` has reached that. So a reader needs no check beyond the ring's own, and an
eviction needs no work. Everything here runs under the ring's lock.
"""

from collections.abc import Callable

import numpy as np

from headrace.storage.ids import NO_IDS
from headrace.storage.ring import kernels
from headrace.storage.schema import Array
from headrace.storage.threads import may_block

_GROWN, _HAND = range(2)


class Pool:
    """Finds free blocks of one size, and reserves more when there are too few.

    Args:
        state: Two words of shared memory.
        last_use: One word of shared memory for each block that there is an address for.
        initial: How many blocks were reserved with the ring.
        reserve: Backs the blocks `[first, end)` with memory, or raises.
        step: The fewest blocks that it grows by.
    """

    def __init__(
        self,
        state: Array,
        last_use: Array,
        initial: int,
        reserve: Callable[[int, int], None],
        step: int = 1,
    ) -> None:
        self.last_use, self._step = last_use, step
        self._state, self._initial, self._reserve = state.data, initial, reserve

    @property
    def grown(self) -> int:
        return self._state[_GROWN]

    @property
    def reserved(self) -> int:
        return self._initial + self.grown

    def find(self, count: int, tail: int, kept: Array = NO_IDS) -> Array:
        """`count` blocks that no row from `tail` on refers to, and that are not among `kept`.

        They stay free until `take` is called.
        """
        blocks, reserved = np.empty(count, np.int64), self.reserved
        before = self.last_use[kept]
        self.last_use[kept] = np.maximum(before, tail + 1)
        found = kernels.find_free(self.last_use[:reserved], self._state[_HAND], tail, blocks)
        self.last_use[kept] = before
        if found < count:
            self.grow(reserved + count - found)
            blocks[found:] = np.arange(reserved, reserved + count - found)
        return blocks

    def grow(self, blocks: int) -> None:
        """Reserve at least so many blocks in all. A few more make the next search shorter."""
        if blocks > (reserved := self.reserved):
            may_block()
            blocks = max(
                blocks, min(reserved + max(self._step, reserved // 128), len(self.last_use))
            )
            self._reserve(reserved, blocks)
            self._state[_GROWN] = blocks - self._initial

    def take(self, blocks: Array) -> None:
        """Begin the next search after these blocks. The caller sets their `last_use`."""
        if len(blocks):
            self._state[_HAND] = int(blocks[-1]) + 1
