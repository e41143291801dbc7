"""A ring's data as torch tensors: in GPU memory, or in pinned memory that a GPU reads.

Invariant: no copy is in flight when the ring moves `head`, when a writer hands back its source, or
when a reader checks `tail`. Copies run on a side stream, and `finish` and every gather end by
waiting on its event. Counters, links and priorities stay on the host, so all samplers work as they
do there. The indexing is plain torch and runs on CPU tensors too.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch

from headrace.storage.ring import kernels
from headrace.storage.ring.layout import Layout, Pool
from headrace.storage.ring.rows import Leaf
from headrace.storage.schema import Array, Field, Key
from headrace.storage.tensors import cuda

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class DeviceColumns:
    """Columns over a flat uint8 tensor. Each is a matrix of the widest words that fit it."""

    def __init__(self, layout: Layout, memory: torch.Tensor) -> None:
        self.memory = memory
        self.stream = cuda.Stream(memory.device)
        self.columns = {
            key: self._matrix(column.offset, column.stride, layout.rows, layout.schema[key])
            for key, column in layout.columns.items()
        }
        self.pools = {
            pool.key: self._matrix(pool.data, pool.frame.nbytes, pool.limit, pool.frame)
            for pool in layout.pools
        }

    def _matrix(self, offset: int, stride: int, rows: int, field: Field) -> torch.Tensor:
        width = next(w for w in _WORDS if not (offset % w or stride % w or field.nbytes % w))
        words = self.memory[offset : offset + (rows - 1) * stride + field.nbytes]
        return words.view(_WORDS[width]).as_strided(
            (rows, field.nbytes // width), (stride // width, 1)
        )

    def write(self, leaves: Mapping[Key, Leaf], select: Array, slots: Array) -> None:
        before_end = int(np.count_nonzero(slots >= slots[0]))
        in_order = bool((np.diff(select) == 1).all())
        for key, column in self.columns.items():
            if not (leaf := leaves[key]).field.nbytes:
                continue
            rows = leaf.flat()[select[0] : select[-1] + 1] if in_order else leaf.take(select)
            source = _words(rows, column.dtype)
            for part, slot in ((source[:before_end], int(slots[0])), (source[before_end:], 0)):
                target = column[slot : slot + len(part)]
                self.stream.run(partial(target.copy_, part, non_blocking=True))

    def rewrite(self, leaves: Mapping[Key, Leaf], select: Array, slots: Array) -> None:
        slots, lasts = np.unique(
            slots[::-1], return_index=True
        )  # A GPU writes repeats in any order.
        place = self.memory.device

        def copy(column: torch.Tensor, rows: Array) -> None:
            column.index_copy_(0, _on(place, slots), _words(rows, column.dtype).to(place))

        for key, leaf in leaves.items():
            if leaf.field.nbytes:
                self.stream.run(partial(copy, self.columns[key], leaf.take(select[::-1][lasts])))

    def write_frames(self, pool: Pool, sources: Array, numbers: Array) -> None:
        if not len(sources):
            return
        frames, nbytes = self.pools[pool.key], pool.frame.nbytes
        fresh = np.empty((len(sources), nbytes), np.uint8)
        kernels.scatter(sources, fresh.ctypes.data, nbytes, nbytes, np.arange(len(sources)))
        source, place = _words(fresh, frames.dtype), frames.device
        self.stream.run(lambda: frames.index_copy_(0, _on(place, numbers), source.to(place)))

    def read_frames(self, pool: Pool, numbers: Array) -> Array:
        frames, found = self.pools[pool.key], []
        self.stream.run(lambda: found.append(frames[_on(frames.device, numbers)].cpu()))
        self.stream.wait()
        result: Array = found[0].numpy().view(np.uint8)
        return result

    def finish(self) -> None:
        self.stream.wait()


def _words(rows: Array, dtype: torch.dtype) -> torch.Tensor:
    rows = np.require(rows, requirements=["C", "W", "A"]).reshape(len(rows), -1)
    return torch.from_numpy(rows.view(np.uint8).view(f"u{dtype.itemsize}")).view(dtype)


def _typed(words: torch.Tensor, shape: tuple[int, ...], field: Field) -> torch.Tensor:
    return words.view(-1).view(getattr(torch, field.dtype)).view(shape + field.shape)


def _on(device: torch.device, array: Array) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=True)


class DeviceGather:
    """Gathers from this machine's rings on their devices, into tensors on `device`.

    `refs` has each shard's frame references, by pool.
    """

    def __init__(
        self,
        layout: Layout,
        shards: Mapping[int, DeviceColumns],
        refs: Mapping[int, Mapping[Key, Array]],
        device: torch.device,
    ) -> None:
        self._layout, self._shards, self._refs, self._device = layout, shards, refs, device
        self._stream = cuda.Stream(device)

    def __call__(self, ids: Array, keys: tuple[Key, ...] | None = None) -> dict[Key, torch.Tensor]:
        schema, spec, flat = self._layout.schema, self._layout.spec, ids.ravel()
        keys = tuple(schema) if keys is None else keys
        owners = np.where(flat >= 0, flat & ((1 << spec.shift) - 1), -1)
        shares: list[tuple[Array, dict[Key, torch.Tensor]]] = []
        for shard, columns in self._shards.items():
            if len(places := np.flatnonzero(owners == shard)):
                slots = (flat[places] >> spec.shift) % spec.shard_capacity(shard)
                shares.append((places, {}))
                columns.stream.run(partial(self._select, shard, slots, keys, shares[-1][1]))
        for columns in self._shards.values():
            columns.stream.wait()
        words = shares[0][1] if len(shares[0][0]) == ids.size else self._merge(shares, ids.size)
        return {key: _typed(words[key], ids.shape, schema[key]) for key in keys}

    def _select(
        self, shard: int, slots: Array, keys: tuple[Key, ...], out: dict[Key, torch.Tensor]
    ) -> None:
        columns = self._shards[shard]
        index = _on(columns.memory.device, slots)
        for key in keys:
            if key in columns.columns:
                rows = columns.columns[key].index_select(0, index)
            else:
                is_next = int(key[0] == "next")
                refs = self._refs[shard][key[is_next:]][slots]
                numbers = _on(columns.memory.device, np.hsplit(refs, 2)[is_next].ravel())
                rows = columns.pools[key[is_next:]].index_select(0, numbers).view(len(refs), -1)
            out[key] = rows.to(self._device)

    def _merge(
        self, shares: list[tuple[Array, dict[Key, torch.Tensor]]], count: int
    ) -> dict[Key, torch.Tensor]:
        merged: dict[Key, torch.Tensor] = {}

        def place() -> None:
            for places, words in shares:
                index = _on(self._device, places)
                for key, rows in words.items():
                    if key not in merged:
                        merged[key] = rows.new_zeros(count, rows.shape[1])
                    merged[key].index_copy_(0, index, rows)

        self._stream.run(place)
        self._stream.wait()
        return merged

    def returns(self, key: Key, windows: Array, gamma: float) -> torch.Tensor:
        rewards, total = self(windows, (key,))[key], []
        dtype = rewards.dtype if rewards.is_floating_point() else torch.float32

        def add_up() -> None:
            discounts = _on(self._device, gamma ** np.arange(windows.shape[1]))
            total.append((rewards.movedim(1, -1).double() @ discounts).to(dtype))

        self._stream.run(add_up)
        self._stream.wait()
        result: torch.Tensor = total[0]
        return result
