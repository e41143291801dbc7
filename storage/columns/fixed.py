"""Keys of a fixed size, in host memory or a file. A write has landed when it returns."""

from collections.abc import Mapping

import numpy as np

from headrace.storage.ring import kernels
from headrace.storage.ring.column import FixedColumn, RedoRecord, Write
from headrace.storage.ring.layout import Layout
from headrace.storage.ring.rows import Leaf
from headrace.storage.schema import Array, Key, Schema
from headrace.storage.shm.memory import Segment


class HostColumn(FixedColumn):
    """Copies all of a write's fixed keys in one kernel call."""

    def __init__(self, layout: Layout, segment: Segment) -> None:
        self._segment = segment
        self._targets = {
            key: (column.offset, column.stride, layout.schema[key].nbytes)
            for key, column in layout.columns.items()
        }

    def write(self, write: Write, plan: None, first: int, slots: Array) -> None:
        leaves, inner = write.rows.leaves, write.rows.grid[1]
        if copies := [leaves[key].place + target for key, target in self._targets.items()]:
            out = self._segment.bytes
            kernels.scatter_rows(np.array(copies), inner, write.select, slots, out, True)

    def redo_record(self, fields: Schema, rows: int, values: Array) -> RedoRecord:
        return HostRecord({key: self._targets[key] for key in fields}, rows, values, self._segment)


class HostRecord:
    """A redo record on the host. `targets` has each key's offset, stride and size in `data`."""

    def __init__(
        self, targets: Mapping[Key, tuple[int, int, int]], rows: int, values: Array, data: Segment
    ) -> None:
        self._values, self._data, self._order = values, data, np.arange(rows)
        stride, offset = sum(size for *_, size in targets.values()), 0
        self._places, plan = {}, []
        for key, (*target, size) in targets.items():
            self._places[key] = offset, stride, size
            plan.append((values.ctypes.data + offset, 0, 0, 0, stride, *target, size))
            offset += size
        self._plan = np.array(plan)

    def fill(self, leaves: Mapping[Key, Leaf], select: Array) -> None:
        plan = np.array([leaves[key].place + place for key, place in self._places.items()])
        inner = next(iter(leaves.values())).grid[1]
        kernels.scatter_rows(plan, inner, select, self._order, self._values, False)

    def apply(self, slots: Array) -> None:
        order, data = self._order, self._data.bytes
        kernels.scatter_rows(self._plan, len(order), order[: len(slots)], slots, data, False)
