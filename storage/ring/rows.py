"""Rows on their way into a ring, described by address, so that nothing is stacked first."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from headrace.storage import checks
from headrace.storage.errors import SchemaError, key_name
from headrace.storage.ring import kernels
from headrace.storage.schema import LENGTH, Array, Field, Key, Schema
from headrace.storage.threads import QUICK_BYTES, may_block

_QUICK_VALUES = 1 << 12


def object_array(values: Sequence[Any]) -> Array:
    """One object for each value, even if they are arrays of one shape."""
    return np.fromiter(values, object, len(values))


class Spans(NamedTuple):
    """Runs of bytes on the host. `owner` keeps them alive."""

    addresses: Array
    lengths: Array
    owner: Any = None

    @classmethod
    def of_bytes(cls, values: Sequence[bytes]) -> "Spans":
        lengths = np.array(list(map(len, values)), np.int64)
        data = np.frombuffer(b"".join(values), np.uint8)
        return cls(lengths.cumsum() - lengths + data.ctypes.data, lengths, data)

    @classmethod
    def of_stacks(cls, firsts: Sequence[Array], stack: int, nbytes: int) -> "Spans":
        """For each row, the `stack` frames that begin at its address in each of `firsts`."""
        addresses = np.hstack([first[:, None] + np.arange(stack) * nbytes for first in firsts])
        return cls(addresses, np.full_like(addresses, nbytes))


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
        if array.dtype == object:
            return VariableLeaf(array, field or Field.of(array, 2))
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


class VariableLeaf(Leaf):
    """Text or ragged values, in an object array. Making one refuses what can't be stored.

    Attributes:
        spans: Each row's bytes, as `[rows, values]`.
    """

    def __init__(self, array: Array, field: Field) -> None:
        super().__init__(field, array.shape[:2], (0, 0, 0, 0, 0), array)
        if array.size > _QUICK_VALUES:
            may_block()
        values = array.ravel().tolist()
        # Of text this is too little, and quick: a character takes a byte or more.
        sizes = [value.nbytes for value in values] if field.item else list(map(len, values))
        _check_size(max(sizes, default=0))
        if sum(sizes) > QUICK_BYTES:
            may_block()
        if field.item:
            values = [np.ascontiguousarray(value, field.item.numpy) for value in values]
            addresses = np.array([value.ctypes.data for value in values], np.int64)
            spans = Spans(addresses, np.array([v.nbytes for v in values], np.int64), values)
        else:
            spans = _encoded(values)
        _check_size(spans.lengths.max(initial=0))
        shape = self.grid[0] * self.grid[1], math.prod(field.shape)
        self.spans = Spans(
            spans.addresses.reshape(shape), spans.lengths.reshape(shape), spans.owner
        )

    def take(self, select: Array) -> Array:
        return self.flat()[select]

    def converted(self, field: Field) -> Leaf:
        return VariableLeaf(self.owner, field)


def _check_size(nbytes: int) -> None:
    if nbytes > checks.MAX_VALUE_BYTES:
        raise SchemaError(
            f"A value has {nbytes:,} bytes, which is past Headrace's limit of "
            f"{checks.MAX_VALUE_BYTES:,}. Split it among rows or keys."
        )


def _encoded(values: list[Any]) -> Spans:
    """Text as UTF-8. Each distinct value is encoded once."""
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    try:
        spans = Spans.of_bytes([v.encode() if isinstance(v, str) else v for v in numbers])
    except UnicodeEncodeError as error:
        raise SchemaError(f"Text must be valid Unicode, but {error}.") from None
    order = np.array([numbers[value] for value in values], np.int64)
    return Spans(spans.addresses[order], spans.lengths[order], spans.owner)


@contextlib.contextmanager
def naming(key: Key) -> Iterator[None]:
    """Have a leaf's refusal say whose it is."""
    try:
        yield
    except SchemaError as error:
        raise SchemaError(f"{key_name(key)} can't be stored. {error}") from None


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
            with naming(key):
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

    def with_ragged(self, is_ragged: Callable[[Key], bool]) -> "Rows":
        """The same with these keys ragged, even if they came as arrays with rows of one length.

        Where the rows have `("length", *key)`, as a padded batch does, that cuts off the padding.
        """
        leaves = dict(self.leaves)
        for key in filter(is_ragged, self.leaves):
            leaf, lengths = leaves[key], leaves.pop(LENGTH + key, None)
            if (field := leaf.field).variable and lengths is None:
                continue
            if not field.item:
                if not field.shape or field.variable:
                    raise SchemaError(
                        f"{key_name(key)} is ragged, so each row needs an axis whose length may "
                        f"differ, but it is {field}."
                    )
                field = replace(
                    field, shape=(), dtype="ragged", item=Field(field.shape[1:], field.dtype)
                )
            values = list(leaf.flat())
            if lengths is not None:
                values = _cut(key, values, lengths.flat().reshape(-1))
            with naming(key):
                leaves[key] = VariableLeaf(object_array(values).reshape(self.grid), field)
        return Rows(leaves, self.grid, self.timed)

    def put(self, key: Key, values: Array | None, field: Field) -> None:
        """Add a leaf from one number a row, or of zeros."""
        array = np.zeros(self.grid + field.shape, field.numpy)
        if values is not None:
            array.reshape(len(self), -1).T[:] = values
        self.leaves[key] = Leaf.dense(array, field)


def _cut(key: Key, values: list[Array], lengths: Array) -> list[Array]:
    fits = lengths.dtype.kind in "iu" and len(lengths) == len(values)
    if not (fits and (lengths >= 0).all() and (lengths <= list(map(len, values))).all()):
        raise SchemaError(
            f"{key_name(LENGTH + key)} must be one integer for each row: how much of "
            f"{key_name(key)} is not padding."
        )
    return [value[:length] for value, length in zip(values, lengths.tolist(), strict=True)]
