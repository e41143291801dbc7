"""Each writer's latest write to a ring, so that one which is sent again is stored once.

Everything here runs under the ring's lock.
"""

from typing import NamedTuple

import numpy as np

from headrace.storage.ring.layout import WRITERS, Layout
from headrace.storage.shm.memory import Segment


class WriteId(NamedTuple):
    """Names a write. A writer's positions grow, from above 0."""

    writer: int
    position: int


class Writers:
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
