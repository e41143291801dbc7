"""A ring's data in host memory or a file, and the gather over such rings."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from headrace.storage.ring import kernels
from headrace.storage.ring.layout import Layout, Pool
from headrace.storage.ring.rows import Leaf
from headrace.storage.schema import Array, Field, Key, Schema
from headrace.storage.shm.memory import Segment


class Seat(NamedTuple):
    """A ring's place in a GPU's allocation: it is `number`, `of` that many."""

    allocation: int
    number: int = 0
    of: int = 1


class NewFrames(NamedTuple):
    """The frames of a write, as host addresses whose `nbytes` are equal only if the frames are.

    Attributes:
        current: Each row's first frame, after which come the others of its stack.
        following: The same for its next observation.
        stored: Each stored frame that they are compared with.
        owner: Keeps that memory alive.
    """

    current: Array
    following: Array
    stored: Array
    nbytes: int
    owner: Any


class Record(Protocol):
    """The values of a rewrite, in memory that outlives the process. Its calls wait for copies."""

    def fill(self, leaves: Mapping[Key, Leaf], select: Array) -> None:
        """Copy the selected rows in."""

    def apply(self, slots: Array) -> None:
        """Give them to the rows in these slots. Where one is repeated, the last wins."""


class Columns(Protocol):
    """What a ring needs from the memory that holds its data."""

    def write(self, leaves: Mapping[Key, Leaf], select: Array, slots: Array) -> None:
        """Start copying the selected rows into consecutive slots, which may wrap once."""

    def record(self, fields: Schema, rows: int, values: Array) -> Record:
        """The redo record for `rows` of these fields. `values` is its room on the host."""

    def new_frames(
        self, pool: Pool, leaves: Mapping[Key, Leaf], select: Array, stored: Array
    ) -> NewFrames:
        """The selected rows' frames, and the `stored` ones, ready to be compared."""

    def write_frames(self, pool: Pool, new: NewFrames, sources: Array, numbers: Array) -> None:
        """Start copying some of them, given by address, into the pool."""

    def read_frames(self, pool: Pool, numbers: Array) -> Array:
        """Copy frames to the host."""

    def finish(self) -> None:
        """Return once every copy that was started has landed."""


class Gather(Protocol):
    """Copies rows out of this machine's rings. The copies have landed when a call returns."""

    def __call__(self, ids: Array, keys: tuple[Key, ...] | None = None) -> dict[Key, Any]:
        """Gather some or all keys of the rows `ids`, of any shape. Trailing -1s give zeros."""

    def returns(self, key: Key, windows: Array, gamma: float) -> Any:
        """The discounted sum of a reward over each line of ids."""


class HostColumns:
    """Columns that the CPU copies into, so that a write has landed when it returns."""

    def __init__(self, layout: Layout, segment: Segment) -> None:
        self._segment = segment
        self._targets = {
            key: (column.offset, column.stride, layout.schema[key].nbytes)
            for key, column in layout.columns.items()
        }

    def write(self, leaves: Mapping[Key, Leaf], select: Array, slots: Array) -> None:
        if plan := [leaves[key].place + target for key, target in self._targets.items()]:
            inner = next(iter(leaves.values())).grid[1]
            kernels.scatter_rows(np.array(plan), inner, select, slots, self._segment.bytes, True)

    def record(self, fields: Schema, rows: int, values: Array) -> Record:
        return HostRecord({key: self._targets[key] for key in fields}, rows, values, self._segment)

    def new_frames(
        self, pool: Pool, leaves: Mapping[Key, Leaf], select: Array, stored: Array
    ) -> NewFrames:
        return frames_on_host(self, pool, leaves, select, stored)

    def write_frames(self, pool: Pool, new: NewFrames, sources: Array, numbers: Array) -> None:
        nbytes = pool.frame.nbytes
        kernels.scatter(sources, self._segment.address + pool.data, nbytes, nbytes, numbers)

    def read_frames(self, pool: Pool, numbers: Array) -> Array:
        frames = self._segment.array(pool.data, (pool.limit, pool.frame.nbytes), np.uint8)
        return frames.take(numbers, 0)

    def finish(self) -> None:
        pass


class HostRecord:
    """`targets` has each key's offset, stride and size in the segment."""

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


def frames_on_host(
    columns: Columns, pool: Pool, leaves: Mapping[Key, Leaf], select: Array, stored: Array
) -> NewFrames:
    """The frames themselves, to be compared by the CPU."""
    frames, nbytes = columns.read_frames(pool, stored), pool.frame.nbytes
    current, following = leaves[pool.key], leaves["next", *pool.key]
    places = frames.ctypes.data + np.arange(len(frames)) * nbytes
    return NewFrames(current.addresses(select), following.addresses(select), places, nbytes, frames)


Allocate = Callable[[], tuple[list[Any], list[int]]]
"""Makes an array or tensor for each field, and gives their addresses."""


def numpy_outputs(fields: Sequence[Field], shape: tuple[int, ...]) -> Allocate:
    def allocate() -> tuple[list[Any], list[int]]:
        arrays = [np.empty(shape + field.shape, field.numpy) for field in fields]
        return arrays, [array.ctypes.data for array in arrays]

    return allocate


class HostGather:
    """Copies rows from all of this machine's host rings in one kernel call, into `outputs`."""

    def __init__(
        self,
        layout: Layout,
        table: Array,
        outputs: Callable[[Sequence[Field], tuple[int, ...]], Allocate] = numpy_outputs,
    ) -> None:
        self._shift = layout.spec.shift
        self._record_bytes = layout.record_bytes
        self._table = table

        @lru_cache(64)
        def planned(
            shape: tuple[int, ...], keys: tuple[Key, ...] | None
        ) -> tuple[tuple[Key, ...], Array, Allocate]:
            keys = tuple(layout.schema) if keys is None else keys
            return keys, _plan(layout, keys), outputs([layout.schema[key] for key in keys], shape)

        self._planned = planned

    def __call__(self, ids: Array, keys: tuple[Key, ...] | None = None) -> dict[Key, Any]:
        keys, plan, allocate = self._planned(ids.shape, keys)
        leaves, addresses = allocate()
        if ids.ndim > 1 and -1 in ids[:, -1].tolist():
            for leaf, address in zip(leaves, addresses, strict=True):
                ctypes.memset(address, 0, leaf.nbytes)
        outputs = np.array(addresses, np.int64)
        kernels.gather(self._table, self._shift, ids.ravel(), plan, self._record_bytes, outputs)
        return dict(zip(keys, leaves, strict=True))

    def returns(self, key: Key, windows: Array, gamma: float) -> Array:
        rewards = self(windows, (key,))[key]
        rewards = rewards if isinstance(rewards, np.ndarray) else rewards.numpy()
        total: Array = np.einsum("ij...,j->i...", rewards, gamma ** np.arange(windows.shape[1]))
        return total.astype(rewards.dtype if rewards.dtype.kind == "f" else np.float32)


def _plan(layout: Layout, keys: tuple[Key, ...]) -> Array:
    pools = {pool.key: pool for pool in layout.pools}
    runs = []
    for output, key in enumerate(keys):
        size, is_next = layout.schema[key].nbytes, key[0] == "next"
        if column := layout.columns.get(key):
            runs.append((column.offset, column.stride, size, output, 0, size, 0, 0))
            continue
        pool = pools[key[is_next:]]
        nbytes = pool.frame.nbytes
        for frame in range(pool.stack):
            refs = pool.refs + (is_next * pool.stack + frame) * 4, pool.stack * 8
            runs.append((pool.data, nbytes, nbytes, output, frame * nbytes, size, *refs))
    return np.array(runs, np.int64).reshape(-1, 8)
