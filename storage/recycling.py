"""Memory for large results, which is used again once their caller has dropped them.

The allocator gives such blocks back to the system, and the page faults of fresh ones cost several
times as much as filling them.
"""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np

from headrace.storage.schema import Array

_LARGE = 1 << 20
_MOST_SPARE = 32


class Recycler:
    """Keeps a few dropped blocks, until they fit no request or it is dropped itself."""

    def __init__(self) -> None:
        self._spare: deque[Array] = deque(maxlen=_MOST_SPARE)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """As `np.empty`. Any thread may call it."""
        count, dtype = math.prod(shape), np.dtype(dtype)
        if (nbytes := count * dtype.itemsize) < _LARGE or dtype.hasobject:
            return np.empty(shape, dtype)
        block = self._take(nbytes)
        # Through a memoryview, so that every view and tensor of the result refers to this array.
        array = np.frombuffer(block.data, dtype, count)
        weakref.finalize(array, _give_back, weakref.ref(self._spare), block).atexit = False
        return array.reshape(shape)

    def _take(self, nbytes: int) -> Array:
        for last in range(len(self._spare) - 1, -1, -1):
            try:
                block = self._spare.popleft()
            except IndexError:
                break
            if nbytes <= len(block) <= 2 * nbytes:
                return block
            if last:  # Where none fits, one goes, so that no more is kept than was in use.
                self._spare.append(block)
        return np.empty(nbytes + nbytes // 8, np.uint8)  # The next result may be a little larger.


def _give_back(spare: "weakref.ref[deque[Array]]", block: Array) -> None:
    if (blocks := spare()) is not None:
        blocks.append(block)
