"""Row ids, which users see as `index`: `serial << shift | shard`, with -1 for no row.

A serial is a row's number in its shard, and is never used twice. Apart from the compiled kernels,
only this module knows how an id is made.
"""

import numpy as np

from headrace.storage.schema import Array

NO_IDS = np.empty(0, np.int64)


class RowIds:
    """Makes and splits the ids of a buffer with so many shards."""

    def __init__(self, shards: int) -> None:
        self.shift = (shards - 1).bit_length()

    def of(self, serials: Array, shards: Array | int) -> Array:
        return serials << self.shift | shards

    def shards(self, ids: Array) -> Array:
        return ids & (1 << self.shift) - 1

    def serials(self, ids: Array) -> Array:
        return ids >> self.shift

    def first_with(self, serial: int) -> int:
        """The lowest id with this serial. All ids of earlier rows are below it."""
        return serial << self.shift

    def serial_from(self, row_id: int) -> int:
        """The lowest serial whose ids, in every shard, are `row_id` or above."""
        return -(-row_id >> self.shift)


def as_array(serials: range | Array) -> Array:
    if isinstance(serials, range):
        return np.arange(serials.start, serials.stop, serials.step)
    return serials
