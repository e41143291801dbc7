"""Updating some keys of rows that are already stored.

Invariant: a reader sees each row all old or all new. The ring's version is odd while rows change,
and a reader that finds it odd, or changed, copies again. New values first go into a redo record,
so whoever takes the lock after a death finds the version odd, and finishes the change.

Everything here runs under the ring's lock.
"""

from functools import lru_cache, partial

import numpy as np

from headrace.storage.ring import kernels
from headrace.storage.ring.column import FixedColumn, RedoRecord
from headrace.storage.ring.layout import Layout
from headrace.storage.ring.rows import Rows
from headrace.storage.schema import Array, Key
from headrace.storage.shm.memory import Segment


class Updater:
    """Changes one ring's rows through its redo record."""

    def __init__(self, layout: Layout, meta: Segment, column: FixedColumn) -> None:
        self._schema = layout.schema
        self._version = meta.address + kernels.VERSION
        redo, keys = layout.redo, len(layout.schema)
        self._count = meta.array(redo.count, (1,), np.int64).data
        self._keys = meta.array(redo.keys, (keys,), bool)  # Which ones the record holds.
        self._slots = meta.array(redo.slots, (redo.rows,), np.int64)
        values = meta.array(redo.values, (redo.nbytes,), np.uint8)
        # A cached method would be a cycle, and keep the rows until the next garbage collection.
        self._record = lru_cache(16)(partial(_lay_record, layout, column, values))

    def update(self, rows: Rows, select: Array, slots: Array) -> None:
        """Give the selected rows' values to the rows in `slots`. Of repeats, the last wins."""
        record, step, flags = self._record(tuple(rows.leaves))
        self._keys[:] = flags
        for first in range(0, len(select), step):
            record.fill(rows.leaves, some := select[first : first + step])
            self._slots[: len(some)], self._count[0] = slots[first : first + step], len(some)
            kernels.add(self._version, 1)
            self._apply(record)

    def finish(self) -> None:
        """Apply the record of an update whose process died."""
        keys = tuple(key for key, held in zip(self._schema, self._keys, strict=True) if held)
        self._apply(self._record(keys)[0])

    def _apply(self, record: RedoRecord) -> None:
        record.apply(self._slots[: self._count[0]])
        kernels.add(self._version, 1)


def _lay_record(
    layout: Layout, column: FixedColumn, values: Array, keys: tuple[Key, ...]
) -> tuple[RedoRecord, int, Array]:
    """The record for these keys, how many rows it has room for, and the keys' flags."""
    fields = {key: field for key, field in layout.schema.items() if key in keys}
    row_bytes = max(1, sum(field.nbytes for field in fields.values()))
    rows = min(layout.redo.rows, len(values) // row_bytes)
    flags = np.array([key in fields for key in layout.schema])
    return column.redo_record(fields, rows, values), rows, flags
