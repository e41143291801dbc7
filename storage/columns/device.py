"""A ring's data as torch tensors: in GPU memory, or in pinned memory that a GPU reads.

Invariant: no copy is in flight when the ring moves `head` or its version, when a writer hands back
its source, or when a reader checks `tail`. Copies run on a side stream, and `finish` and every
gather end by waiting on its event. Counters, links and priorities stay on the host, so all samplers
work as they do there. The indexing is plain torch and runs on CPU tensors too.

The shards on a GPU share one allocation, in which each key is one matrix of all their rows.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from headrace.storage.columns import cuda
from headrace.storage.columns.device_rows import DeviceLeaf, of_array, sent, take, typed, word_for
from headrace.storage.columns.frames import FrameColumn, NewFrames
from headrace.storage.ring import kernels
from headrace.storage.ring.column import FixedColumn, Write
from headrace.storage.ring.layout import FrameLayout, Layout
from headrace.storage.ring.ring import Ring
from headrace.storage.ring.rows import Leaf
from headrace.storage.schema import Array, Field, Key, Schema, aligned
from headrace.storage.shm.memory import Segment

Words = dict[Key, torch.Tensor]


class Partition(NamedTuple):
    """A ring's share of a GPU's allocation: it is part `number`, `of` that many."""

    allocation: int
    number: int = 0
    of: int = 1


def allocation_bytes(layout: Layout, shards: int) -> int:
    """Their data, and after it a redo record for each."""
    return shards * (layout.data_bytes + _record_bytes(layout))


def _record_bytes(layout: Layout) -> int:
    return aligned(layout.redo.nbytes) + aligned(1) * len(layout.schema)  # Each key is aligned.


class DeviceColumn(FixedColumn):
    """One shard's fixed keys in a flat uint8 tensor.

    Attributes:
        columns: Each key's matrix of words, with the rows of every shard in the allocation.
        pools: The same for frames.
    """

    def __init__(self, layout: Layout, memory: torch.Tensor, partition: Partition) -> None:
        self.memory, self.partition = memory, partition
        self.stream = cuda.Stream(memory.device)
        self._first_row, count = partition.number * layout.rows, partition.of
        self._record = count * layout.data_bytes + partition.number * _record_bytes(layout)
        self.columns = {
            key: self._matrix(count * c.offset, c.stride, count * layout.rows, layout.schema[key])
            for key, c in layout.columns.items()
        }
        self.pools = {
            p.key: self._matrix(count * p.data, p.frame.nbytes, count * p.limit, p.frame)
            for p in layout.frames.values()
        }

    def _matrix(self, offset: int, stride: int, rows: int, field: Field) -> torch.Tensor:
        word = word_for(offset, stride, field.nbytes)
        flat = self.memory.narrow(0, offset, (rows - 1) * stride + field.nbytes).view(word)
        return flat.as_strided((rows, field.nbytes // word.itemsize), (stride // word.itemsize, 1))

    def write(self, write: Write, plan: None, first: int, slots: Array) -> None:
        leaves, select = write.rows.leaves, write.select
        before_end = int(np.count_nonzero(slots >= slots[0]))
        for some, slot in ((select[:before_end], int(slots[0])), (select[before_end:], 0)):
            if len(some):
                row = self._first_row + slot
                targets = {k: c.narrow(0, row, len(some)) for k, c in self.columns.items()}
                self.copy(leaves, some, targets)

    def copy(
        self, leaves: Mapping[Key, Leaf], select: Array, targets: Mapping[Key, torch.Tensor]
    ) -> None:
        """Start copying the selected rows into contiguous matrices of that many."""
        selection = _Selection(select, self.memory.device)
        for key, target in targets.items():
            if (leaf := leaves[key]).field.nbytes:
                self.stream.run(partial(selection.copy, leaf, target))

    def redo_record(self, fields: Schema, rows: int, values: Array) -> "DeviceRecord":
        matrices, offset = {}, self._record
        for key, field in fields.items():
            if field.nbytes:
                matrices[key] = self._matrix(offset, field.nbytes, rows, field)
                offset += aligned(rows * field.nbytes)
        return DeviceRecord(self, matrices)

    def in_columns(self, slots: Array) -> Array:
        return slots + self._first_row

    def finish(self) -> None:
        self.stream.wait()


class DeviceFrameColumn(FrameColumn):
    """A compact observation whose frames are in the allocation of `fixed`."""

    def __init__(
        self,
        layout: FrameLayout,
        capacity: int,
        meta: Segment,
        data: Segment | None,
        fixed: DeviceColumn,
    ) -> None:
        super().__init__(layout, capacity, meta, data)
        self._frames, self._stream = fixed.pools[layout.key], fixed.stream
        self._first_block = fixed.partition.number * layout.limit

    def new_frames(self, write: Write, stored: Array) -> NewFrames:
        """The GPU gives equal frames equal labels, and the host compares those."""
        layout, leaves, select = self.layout, write.rows.leaves, write.select
        twins = leaves[layout.key], leaves["next", *layout.key]
        if not (layout.frame.nbytes and all(isinstance(leaf, DeviceLeaf) for leaf in twins)):
            return super().new_frames(write, stored)
        place, held = self._frames.device, self._frames
        selection, count = _Selection(select, place), len(select) * layout.stack

        def line_up() -> torch.Tensor:
            frames = held.new_empty(2 * count + len(stored), held.shape[1])
            for number, leaf in enumerate(twins):
                selection.copy(leaf, frames.narrow(0, number * count, count).view(len(select), -1))
            blocks = sent(self._in_pool(stored), place)
            torch.index_select(held, 0, blocks, out=frames.narrow(0, 2 * count, len(stored)))
            return frames

        frames = cuda.finished(self._stream, line_up)
        labels = cuda.finished(self._stream, partial(_labels, frames))
        at = labels.ctypes.data + np.arange(len(labels)) * labels.itemsize
        current, following = at[: 2 * count : layout.stack].reshape(2, -1).copy()
        return NewFrames(current, following, at[2 * count :], labels.itemsize, (labels, frames))

    def write_frames(self, new: NewFrames, sources: Array, blocks: Array) -> None:
        if not len(sources):
            return
        held, place, nbytes = self._frames, self._frames.device, self.layout.frame.nbytes

        def fresh() -> torch.Tensor:
            if isinstance(new.owner, tuple):
                labels, frames = new.owner
                places = (sources - labels.ctypes.data) // labels.itemsize
                return torch.index_select(frames, 0, sent(places, place))
            copy = np.empty((len(sources), nbytes), np.uint8)
            kernels.scatter(sources, copy.ctypes.data, nbytes, nbytes, np.arange(len(sources)))
            return of_array(copy, held.dtype).to(place, non_blocking=True)

        targets = self._in_pool(blocks)
        self._stream.run(lambda: held.index_copy_(0, sent(targets, place), fresh()))

    def read_frames(self, blocks: Array) -> Array:
        held, places = self._frames, self._in_pool(blocks)
        frames = cuda.finished(
            self._stream, lambda: held.index_select(0, sent(places, held.device)).cpu()
        )
        result: Array = frames.numpy().view(np.uint8)
        return result

    def _in_pool(self, blocks: Array) -> Array:
        return blocks.astype(np.int64) + self._first_block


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
            target.copy_(of_array(rows, target.dtype), non_blocking=True)
        elif leaf.device != self._device:
            target.copy_(take(leaf.matrix, select).view(target.dtype))
            cuda.settle(self._device)  # Before that copy's memory is used again.
        elif self._in_order and len(select) == leaf.grid[0] * leaf.grid[1]:
            leaf.stack_into(target)
        else:
            if self._index is None:
                self._index = sent(select, self._device)
            torch.index_select(leaf.matrix.view(target.dtype), 0, self._index, out=target)


class DeviceRecord:
    """A redo record beside the rows, so that new values on a GPU stay there."""

    def __init__(self, columns: DeviceColumn, matrices: dict[Key, torch.Tensor]) -> None:
        self._columns, self._matrices = columns, matrices

    def fill(self, leaves: Mapping[Key, Leaf], select: Array) -> None:
        targets = {key: rows.narrow(0, 0, len(select)) for key, rows in self._matrices.items()}
        self._columns.copy(leaves, select, targets)
        self._columns.finish()

    def apply(self, slots: Array) -> None:
        columns, place = self._columns, self._columns.memory.device
        unique, from_end = np.unique(slots[::-1], return_index=True)  # A GPU keeps no order.

        def copy() -> None:
            lasts = sent(len(slots) - 1 - from_end, place)
            targets = sent(columns.in_columns(unique), place)
            for key, rows in self._matrices.items():
                columns.columns[key].index_copy_(0, targets, rows.index_select(0, lasts))

        cuda.finished(columns.stream, copy)


def _labels(frames: torch.Tensor) -> Array:
    """A number for each frame, the same only for frames whose bytes are.

    A hash proposes each frame's first equal, and the device then compares the two.
    """
    _, firsts, groups = np.unique(_hashes(frames), return_index=True, return_inverse=True)
    proposed = frames.index_select(0, sent(firsts[groups], frames.device))
    return np.where((frames == proposed).all(1).cpu().numpy(), firsts[groups], range(len(frames)))


def _hashes(frames: torch.Tensor) -> Array:
    weights = np.random.default_rng(0).integers(1 << 62, size=frames.shape[1]) * 2 + 1
    mixed = frames * sent(weights, frames.device)
    return mixed.bitwise_xor_(mixed >> 32).sum(1).cpu().numpy()


class DeviceGather:
    """Gathers from this machine's rings on their devices, into tensors on `device`.

    It takes one operation for each key and allocation, however many shards there are. `refs` has
    each shard's references to frames, by key.
    """

    def __init__(
        self,
        layout: Layout,
        shards: Mapping[int, DeviceColumn],
        refs: Mapping[int, Mapping[Key, Array]],
        device: torch.device,
    ) -> None:
        self._layout, self._refs, self._device = layout, refs, device
        self._stream = cuda.Stream(device)
        self._allocations = list({c.partition.allocation: c for c in shards.values()}.values())
        names, spec = [columns.partition.allocation for columns in self._allocations], layout.spec
        self._capacities = np.array([spec.shard_capacity(s) for s in range(spec.shards)])
        self._allocation_of, self._parts = np.full((2, spec.shards), -1)  # By shard.
        for shard, columns in shards.items():
            self._allocation_of[shard] = names.index(columns.partition.allocation)
            self._parts[shard] = columns.partition.number

    @classmethod
    def over(
        cls, layout: Layout, rings: Mapping[int, Ring], device: torch.device | None
    ) -> "DeviceGather":
        """Rings on the host are pinned, and read in place. Raises DeviceError if they can't be."""
        device, shards, refs = device or torch.device("cpu"), {}, {}
        for shard, ring in rings.items():
            refs[shard] = {c.layout.key: c.refs for c in ring.columns if isinstance(c, FrameColumn)}
            if isinstance(ring.fixed, DeviceColumn):
                shards[shard] = ring.fixed
            else:
                assert ring.data is not None
                mapped = cuda.pin_and_map(ring.data, device)
                shards[shard] = DeviceColumn(layout, mapped, Partition(shard))
        return cls(layout, shards, refs, device)

    def __call__(self, ids: Array, keys: tuple[Key, ...] | None = None) -> dict[Key, torch.Tensor]:
        schema, row_ids = self._layout.schema, self._layout.spec.ids
        keys, real = tuple(schema) if keys is None else keys, np.flatnonzero(ids >= 0)
        found = ids.ravel()[real]
        shards = row_ids.shards(found)
        slots = row_ids.serials(found) % self._capacities[shards]
        allocations = self._allocation_of[shards]
        shares: list[tuple[Array, Words, cuda.Stream]] = []
        for allocation, columns in enumerate(self._allocations):
            # With nothing but padding, shares of no rows still give the keys' forms.
            if len(own := np.flatnonzero(allocations == allocation)) or not len(real):
                shares.append((real[own], out := Words(), columns.stream))
                columns.stream.run(
                    partial(self._select, columns, shards[own], slots[own], keys, out)
                )
        for *_, stream in shares:
            stream.wait()
        places, rows, _ = shares[0]
        if len(places) < ids.size:
            rows = cuda.finished(self._stream, partial(self._merge, shares, ids.size))
        return {key: typed(rows[key], ids.shape, schema[key]) for key in keys}

    def _select(
        self, columns: DeviceColumn, shards: Array, slots: Array, keys: tuple[Key, ...], out: Words
    ) -> None:
        place = columns.memory.device
        index = sent(self._parts[shards] * self._layout.rows + slots, place)
        for key in keys:
            if key in columns.columns:
                rows = columns.columns[key].index_select(0, index)
            else:
                is_next = int(key[0] == "next")
                numbers = sent(self._frames(key[is_next:], is_next, shards, slots), place)
                frames = columns.pools[key[is_next:]].index_select(0, numbers)
                rows = frames.view(
                    len(slots), self._layout.frames[key[is_next:]].stack * frames.shape[1]
                )
            out[key] = rows if place == self._device else rows.to(self._device)

    def _frames(self, key: Key, is_next: int, shards: Array, slots: Array) -> Array:
        """The places in the allocation's pool of these rows' frames."""
        pool = self._layout.frames[key]
        numbers = np.empty((len(slots), pool.stack), np.int64)
        for shard in np.unique(shards).tolist():
            own = shards == shard
            numbers[own] = np.hsplit(self._refs[shard][key][slots[own]], 2)[is_next]
        numbers += self._parts[shards, None] * pool.limit
        return numbers.ravel()

    def _merge(self, shares: list[tuple[Array, Words, cuda.Stream]], count: int) -> Words:
        merged = {key: rows.new_zeros(count, rows.shape[1]) for key, rows in shares[0][1].items()}
        for places, share, _ in shares:
            index = sent(places, self._device)
            for key, rows in share.items():
                merged[key].index_copy_(0, index, rows)
        return merged

    def returns(self, key: Key, windows: Array, gamma: float) -> torch.Tensor:
        rewards = self(windows, (key,))[key]
        dtype = rewards.dtype if rewards.is_floating_point() else torch.float32

        def add_up() -> torch.Tensor:
            discounts = sent(float(gamma) ** np.arange(windows.shape[1]), self._device)
            return (rewards.movedim(1, -1).double() * discounts).sum(-1).to(dtype)

        return cuda.finished(self._stream, add_up)
