"""Gathering rows on a GPU: one operation for each key and allocation, however many shards."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch

from headrace.storage.columns import cuda, words
from headrace.storage.columns.device import DeviceColumns
from headrace.storage.ring.layout import Layout
from headrace.storage.schema import Array, Key

Words = dict[Key, torch.Tensor]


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
        self._layout, self._refs, self._device = layout, refs, device
        self._pools = {pool.key: pool for pool in layout.pools}
        self._stream = cuda.Stream(device)
        self._allocations = list({c.seat.allocation: c for c in shards.values()}.values())
        names, spec = [columns.seat.allocation for columns in self._allocations], layout.spec
        self._capacities = np.array([spec.shard_capacity(s) for s in range(spec.shards)])
        self._homes, self._seats = np.full((2, spec.shards), -1)  # By shard.
        for shard, columns in shards.items():
            self._homes[shard] = names.index(columns.seat.allocation)
            self._seats[shard] = columns.seat.number

    def __call__(self, ids: Array, keys: tuple[Key, ...] | None = None) -> dict[Key, torch.Tensor]:
        schema, shift = self._layout.schema, self._layout.spec.shift
        keys, real = tuple(schema) if keys is None else keys, np.flatnonzero(ids >= 0)
        found = ids.ravel()[real]
        shards = found & (1 << shift) - 1
        slots, homes = (found >> shift) % self._capacities[shards], self._homes[shards]
        shares: list[tuple[Array, Words, cuda.Stream]] = []
        for home, columns in enumerate(self._allocations):
            # With nothing but padding, shares of no rows still give the keys' forms.
            if len(own := np.flatnonzero(homes == home)) or not len(real):
                shares.append((real[own], out := Words(), columns.stream))
                columns.stream.run(
                    partial(self._select, columns, shards[own], slots[own], keys, out)
                )
        for *_, stream in shares:
            stream.wait()
        places, rows, _ = shares[0]
        if len(places) < ids.size:
            rows = cuda.finished(self._stream, partial(self._merge, shares, ids.size))
        return {key: words.typed(rows[key], ids.shape, schema[key]) for key in keys}

    def _select(
        self, columns: DeviceColumns, shards: Array, slots: Array, keys: tuple[Key, ...], out: Words
    ) -> None:
        place = columns.memory.device
        index = words.sent(self._seats[shards] * self._layout.rows + slots, place)
        for key in keys:
            if key in columns.columns:
                rows = columns.columns[key].index_select(0, index)
            else:
                is_next = int(key[0] == "next")
                numbers = words.sent(self._frames(key[is_next:], is_next, shards, slots), place)
                frames = columns.pools[key[is_next:]].index_select(0, numbers)
                rows = frames.view(len(slots), self._pools[key[is_next:]].stack * frames.shape[1])
            out[key] = rows if place == self._device else rows.to(self._device)

    def _frames(self, key: Key, is_next: int, shards: Array, slots: Array) -> Array:
        """The places in the allocation's pool of these rows' frames."""
        pool = self._pools[key]
        numbers = np.empty((len(slots), pool.stack), np.int64)
        for shard in np.unique(shards).tolist():
            own = shards == shard
            numbers[own] = np.hsplit(self._refs[shard][key][slots[own]], 2)[is_next]
        numbers += self._seats[shards, None] * pool.limit
        return numbers.ravel()

    def _merge(self, shares: list[tuple[Array, Words, cuda.Stream]], count: int) -> Words:
        merged = {key: rows.new_zeros(count, rows.shape[1]) for key, rows in shares[0][1].items()}
        for places, share, _ in shares:
            index = words.sent(places, self._device)
            for key, rows in share.items():
                merged[key].index_copy_(0, index, rows)
        return merged

    def returns(self, key: Key, windows: Array, gamma: float) -> torch.Tensor:
        rewards = self(windows, (key,))[key]
        dtype = rewards.dtype if rewards.is_floating_point() else torch.float32

        def add_up() -> torch.Tensor:
            discounts = words.sent(float(gamma) ** np.arange(windows.shape[1]), self._device)
            return (rewards.movedim(1, -1).double() * discounts).sum(-1).to(dtype)

        return cuda.finished(self._stream, add_up)
