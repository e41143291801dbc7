"""Rows on their way into a ring, described by address, so that nothing is stacked first."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from headrace.storage.ring import kernels
from headrace.storage.schema import Array, Field, Key, Schema


@dataclass(slots=True)
class Leaf:
    """One key's values on a grid of `[outer, inner]` rows. Each row's own bytes are contiguous.

    Attributes:
        place: Five numbers. Row `(i, j)` is at `base + i * place[3] + j * place[4]`. For a dense
            leaf `base` is `place[0]`. For a lazy stack, `place[0]` is the address of a table of
            its pieces' addresses, and `base` is the entry `i * place[1] + j * place[2]` bytes in.
        owner: Keeps the memory alive. For a dense leaf it is the array, `[outer, inner, ...]`.
    """

    field: Field
    grid: tuple[int, int]
    place: tuple[int, int, int, int, int]
    owner: Any

    @classmethod
    def dense(cls, array: Array, field: Field | None = None, address: int = 0) -> "Leaf":
        """Describe an array whose first two axes are the grid. Knowing `address` saves time."""
        if not array.flags.c_contiguous and not array[:1, :1].flags.c_contiguous:
            array, address = np.ascontiguousarray(array), 0
        place = address or array.ctypes.data, 0, 0, array.strides[0], array.strides[1]
        return cls(field or Field.of(array, 2), array.shape[:2], place, array)

    def addresses(self, select: Array) -> Array:
        """Where the selected rows lie. Rows are numbered `outer index * inner + inner index`."""
        addresses = np.empty(len(select), np.int64)
        kernels.locate(np.array([self.place]), self.grid[1], select, addresses)
        return addresses

    def take(self, select: Array) -> Array:
        """Copy the selected rows into a new array."""
        nbytes = self.field.nbytes
        out, plan = np.empty(len(select) * nbytes, np.uint8), (*self.place, 0, nbytes, nbytes)
        kernels.scatter_rows(
            np.array([plan]), self.grid[1], select, np.arange(len(select)), out, False
        )
        return np.ndarray((len(select), *self.field.shape), self.field.numpy, out)

    def some(self, select: Array, grid: tuple[int, int]) -> "Leaf":
        """A copy of the selected rows, on a grid of their own."""
        return Leaf.dense(self.take(select).reshape(grid + self.field.shape), self.field)

    def flat(self) -> Array:
        """All rows as one array, to be read only. It is a view where the rows lie side by side."""
        count = self.grid[0] * self.grid[1]
        if isinstance(self.owner, np.ndarray):
            return self.owner.reshape(count, *self.field.shape)
        return self.take(np.arange(count))

    def converted(self, field: Field) -> "Leaf":
        return Leaf.dense(self.flat().astype(field.numpy).reshape(self.grid + field.shape), field)


@dataclass(slots=True)
class Rows:
    """Leaves on one grid. When `timed`, the grid is `[envs, time]`."""

    leaves: dict[Key, Leaf]
    grid: tuple[int, int]
    timed: bool = False

    @classmethod
    def of(cls, arrays: Mapping[Key, Array], schema: Schema, *, timed: bool = False) -> "Rows":
        """Describe arrays that have one or two batch axes."""
        leaves = {}
        for key, array in arrays.items():
            flat = array.ndim == len(schema[key].shape) + 1
            leaves[key] = Leaf.dense(array[None] if flat else array, schema[key])
        return cls(leaves, next(iter(leaves.values())).grid, timed)

    def __reduce__(self) -> tuple[Any, ...]:
        """Addresses mean nothing in another process."""
        arrays = {
            key: leaf.flat().reshape(self.grid + leaf.field.shape)
            for key, leaf in self.leaves.items()
        }
        return partial(Rows.of, timed=self.timed), (arrays, self.schema)

    def take(self, select: Array) -> "Rows":
        """A flat copy of some rows."""
        return Rows.of({key: leaf.take(select) for key, leaf in self.leaves.items()}, self.schema)

    def __len__(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def schema(self) -> Schema:
        return {key: leaf.field for key, leaf in self.leaves.items()}

    def put(self, key: Key, values: Array | None, field: Field) -> None:
        """Add a leaf from one number a row, or of zeros."""
        array = np.zeros(self.grid + field.shape, field.numpy)
        if values is not None:
            array.reshape(len(self), -1).T[:] = values
        self.leaves[key] = Leaf.dense(array, field)
