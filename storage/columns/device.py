"""A ring's data as torch tensors: in GPU memory, or in pinned memory that a GPU reads.

Invariant: no copy is in flight when the ring moves `head` or its version, when a writer hands back
its source, or when a reader checks `tail`. Copies run on a side stream, and `finish` and every
gather end by waiting on its event. Counters, links and priorities stay on the host, so all samplers
work as they do there. The indexing is plain torch and runs on CPU tensors too.

The shards on a card share one allocation, in which each key is one matrix of all their rows.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch

from headrace.storage.columns import cuda, words
from headrace.storage.columns.device_rows import DeviceLeaf
from headrace.storage.ring import kernels
from headrace.storage.ring.columns import NewFrames, Seat, frames_on_host
from headrace.storage.ring.layout import Layout, Pool
from headrace.storage.ring.rows import Leaf
from headrace.storage.schema import Array, Field, Key, Schema, aligned


def allocation_bytes(layout: Layout, shards: int) -> int:
    """Their data, and after it a redo record for each."""
    return shards * (layout.data_bytes + _record_bytes(layout))


def _record_bytes(layout: Layout) -> int:
    return aligned(layout.redo.nbytes) + aligned(1) * len(layout.schema)  # Each key is aligned.


class DeviceColumns:
    """One shard's columns in a flat uint8 tensor.

    Attributes:
        columns: Each key's matrix of words, with the rows of every shard in the allocation.
        pools: The same for frames.
    """

    def __init__(self, layout: Layout, memory: torch.Tensor, seat: Seat) -> None:
        self.memory, self.seat = memory, seat
        self.stream = cuda.Stream(memory.device)
        self._first_row, count = seat.number * layout.rows, seat.of
        self._record = count * layout.data_bytes + seat.number * _record_bytes(layout)
        self.columns = {
            key: self._matrix(count * c.offset, c.stride, count * layout.rows, layout.schema[key])
            for key, c in layout.columns.items()
        }
        self.pools = {
            p.key: self._matrix(count * p.data, p.frame.nbytes, count * p.limit, p.frame)
            for p in layout.pools
        }

    def _matrix(self, offset: int, stride: int, rows: int, field: Field) -> torch.Tensor:
        word = words.word_for(offset, stride, field.nbytes)
        flat = self.memory.narrow(0, offset, (rows - 1) * stride + field.nbytes).view(word)
        return flat.as_strided((rows, field.nbytes // word.itemsize), (stride // word.itemsize, 1))

    def write(self, leaves: Mapping[Key, Leaf], select: Array, slots: Array) -> None:
        before_end = int(np.count_nonzero(slots >= slots[0]))
        for some, slot in ((select[:before_end], int(slots[0])), (select[before_end:], 0)):
            if len(some):
                first = self._first_row + slot
                targets = {k: c.narrow(0, first, len(some)) for k, c in self.columns.items()}
                self.copy(leaves, some, targets)

    def copy(
        self, leaves: Mapping[Key, Leaf], select: Array, targets: Mapping[Key, torch.Tensor]
    ) -> None:
        """Start copying the selected rows into contiguous matrices of that many."""
        selection = _Selection(select, self.memory.device)
        for key, target in targets.items():
            if (leaf := leaves[key]).field.nbytes:
                self.stream.run(partial(selection.copy, leaf, target))

    def record(self, fields: Schema, rows: int, values: Array) -> "DeviceRecord":
        matrices, offset = {}, self._record
        for key, field in fields.items():
            if field.nbytes:
                matrices[key] = self._matrix(offset, field.nbytes, rows, field)
                offset += aligned(rows * field.nbytes)
        return DeviceRecord(self, matrices)

    def new_frames(
        self, pool: Pool, leaves: Mapping[Key, Leaf], select: Array, stored: Array
    ) -> NewFrames:
        twins = leaves[pool.key], leaves["next", *pool.key]
        if not (pool.frame.nbytes and all(isinstance(leaf, DeviceLeaf) for leaf in twins)):
            return frames_on_host(self, pool, leaves, select, stored)
        place, held = self.memory.device, self.pools[pool.key]
        selection, count = _Selection(select, place), len(select) * pool.stack

        def line_up() -> torch.Tensor:
            frames = held.new_empty(2 * count + len(stored), held.shape[1])
            for number, leaf in enumerate(twins):
                selection.copy(leaf, frames.narrow(0, number * count, count).view(len(select), -1))
            numbers = words.sent(self._in_pool(pool, stored), place)
            torch.index_select(held, 0, numbers, out=frames.narrow(0, 2 * count, len(stored)))
            return frames

        frames = cuda.finished(self.stream, line_up)
        labels = cuda.finished(self.stream, partial(_labels, frames))
        at = labels.ctypes.data + np.arange(len(labels)) * labels.itemsize
        current, following = at[: 2 * count : pool.stack].reshape(2, -1).copy()
        return NewFrames(current, following, at[2 * count :], labels.itemsize, (labels, frames))

    def write_frames(self, pool: Pool, new: NewFrames, sources: Array, numbers: Array) -> None:
        if not len(sources):
            return
        held, place, nbytes = self.pools[pool.key], self.memory.device, pool.frame.nbytes

        def fresh() -> torch.Tensor:
            if isinstance(new.owner, tuple):
                labels, frames = new.owner
                places = (sources - labels.ctypes.data) // labels.itemsize
                return torch.index_select(frames, 0, words.sent(places, place))
            copy = np.empty((len(sources), nbytes), np.uint8)
            kernels.scatter(sources, copy.ctypes.data, nbytes, nbytes, np.arange(len(sources)))
            return words.of_array(copy, held.dtype).to(place, non_blocking=True)

        targets = self._in_pool(pool, numbers)
        self.stream.run(lambda: held.index_copy_(0, words.sent(targets, place), fresh()))

    def read_frames(self, pool: Pool, numbers: Array) -> Array:
        held, places = self.pools[pool.key], self._in_pool(pool, numbers)
        frames = cuda.finished(
            self.stream, lambda: held.index_select(0, words.sent(places, held.device)).cpu()
        )
        result: Array = frames.numpy().view(np.uint8)
        return result

    def _in_pool(self, pool: Pool, numbers: Array) -> Array:
        return numbers.astype(np.int64) + self.seat.number * pool.limit

    def in_columns(self, slots: Array) -> Array:
        return slots + self._first_row

    def finish(self) -> None:
        self.stream.wait()


class _Selection:
    """Some rows of a write, for a ring on `device`."""

    def __init__(self, select: Array, device: torch.device) -> None:
        self._select, self._device = select, device
        self._in_order = bool((np.diff(select) == 1).all())
        self._index: torch.Tensor | None = None

    def copy(self, leaf: Leaf, target: torch.Tensor) -> None:
        """Call it on the ring's stream."""
        select, first = self._select, int(self._select[0])
        if not isinstance(leaf, DeviceLeaf):
            rows = leaf.flat()[first : first + len(select)] if self._in_order else leaf.take(select)
            target.copy_(words.of_array(rows, target.dtype), non_blocking=True)
        elif leaf.device != self._device:
            target.copy_(words.take(leaf.matrix, select).view(target.dtype))
            cuda.settle(self._device)  # Before that copy's memory is used again.
        elif self._in_order and len(select) == leaf.grid[0] * leaf.grid[1]:
            leaf.stack_into(target)
        else:
            if self._index is None:
                self._index = words.sent(select, self._device)
            torch.index_select(leaf.matrix.view(target.dtype), 0, self._index, out=target)


class DeviceRecord:
    """A redo record beside the rows, so that new values on a GPU stay there."""

    def __init__(self, columns: DeviceColumns, matrices: dict[Key, torch.Tensor]) -> None:
        self._columns, self._matrices = columns, matrices

    def fill(self, leaves: Mapping[Key, Leaf], select: Array) -> None:
        targets = {key: rows.narrow(0, 0, len(select)) for key, rows in self._matrices.items()}
        self._columns.copy(leaves, select, targets)
        self._columns.finish()

    def apply(self, slots: Array) -> None:
        columns, place = self._columns, self._columns.memory.device
        unique, from_end = np.unique(slots[::-1], return_index=True)  # A GPU keeps no order.

        def copy() -> None:
            lasts = words.sent(len(slots) - 1 - from_end, place)
            targets = words.sent(columns.in_columns(unique), place)
            for key, rows in self._matrices.items():
                columns.columns[key].index_copy_(0, targets, rows.index_select(0, lasts))

        cuda.finished(columns.stream, copy)


def _labels(frames: torch.Tensor) -> Array:
    """A number for each frame, the same only for frames whose bytes are.

    A hash proposes each frame's first equal, and the device then compares the two.
    """
    _, firsts, groups = np.unique(_hashes(frames), return_index=True, return_inverse=True)
    proposed = frames.index_select(0, words.sent(firsts[groups], frames.device))
    return np.where((frames == proposed).all(1).cpu().numpy(), firsts[groups], range(len(frames)))


def _hashes(frames: torch.Tensor) -> Array:
    weights = np.random.default_rng(0).integers(1 << 62, size=frames.shape[1]) * 2 + 1
    mixed = frames * words.sent(weights, frames.device)
    return mixed.bitwise_xor_(mixed >> 32).sum(1).cpu().numpy()
