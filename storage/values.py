"""A user's values that aren't plain tensors: Python numbers, lists, arrays, text and ragged rows.

Each is converted once, here, to the type that the buffer stores, and only if that loses nothing.
The one exception is that a Python float is rounded to float32, unless its key is stored wider.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy as np
import torch

from headrace.storage.errors import SchemaError, key_name
from headrace.storage.ring.layout import Layout, Spec
from headrace.storage.ring.rows import Leaf, VariableLeaf, naming, object_array
from headrace.storage.schema import CARRIERS, PRIORITY, Array, Field, Key, Schema
from headrace.storage.tensors import field_of, to_array
from headrace.storage.threads import may_block

# The most that is done on an event loop: bytes of one key that are copied, and members of a lazy
# stack or a list that are looked at.
QUICK_COPY, QUICK_MEMBERS = 4 << 20, 4096
_WHOLE_IN_FLOAT32 = 1 << 24


@dataclass(frozen=True)
class Expected:
    """What is known of rows before they are read.

    Attributes:
        fields: The stored keys, if there are any yet.
        is_ragged: Tells the ragged keys, if there are any.
        batch_dims: How many leading axes number the rows.
    """

    fields: Schema = field(default_factory=dict)
    is_ragged: Callable[[Key], bool] | None = None
    batch_dims: int = 1


_known: weakref.WeakKeyDictionary[Layout, Expected] = weakref.WeakKeyDictionary()


def expected_by(spec: Spec, layout: Layout | None) -> Expected:
    """What a buffer expects. It has no layout before its first write."""
    if layout is not None and (known := _known.get(layout)):
        return known
    fields = dict(layout.schema) if layout else {}
    if spec.alpha is not None:
        fields[PRIORITY] = Field((), "float64")
    expected = Expected(fields, spec.ragged_in(fields))
    if layout is not None:
        _known[layout] = expected
    return expected


def allow_copy(nbytes: int) -> None:
    if nbytes > QUICK_COPY:
        may_block()


def convert(key: Key, value: Any, expected: Expected) -> torch.Tensor | Array:
    """A tensor, or an object array: of `str` for text, and of tensors for a ragged key."""
    stored = expected.fields.get(key)
    if expected.is_ragged and expected.is_ragged(key) and not isinstance(_first(value), str):
        return _ragged(key, value, stored and stored.item, expected.batch_dims)
    return _dense(key, value, stored)


def _first(value: Any) -> Any:
    """The first element of nested lists, or of an array of objects or of strings."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUT" and value.size:
        return value[(0,) * value.ndim]
    return _first(value[0]) if isinstance(value, list | tuple) and value else value


def _list_bytes(value: Any) -> int:
    """The work of converting a nested list, as bytes to copy, to judge by its first members."""
    if isinstance(value, list | tuple) and value:
        return len(value) * _list_bytes(value[0])
    return max(getattr(value, "nbytes", 0), QUICK_COPY // QUICK_MEMBERS)


def _dense(key: Key, value: Any, stored: Field | None) -> torch.Tensor | Array:
    first = _first(value)
    if isinstance(value, list | tuple):
        allow_copy(_list_bytes(value))
    try:
        if isinstance(first, str):
            text = np.array(value, object)
            if all(isinstance(one, str) for one in text.flat):
                return text
        elif isinstance(first, torch.Tensor):
            return _stacked(value)
        elif type(first) in (int, float, complex):
            return torch.from_numpy(_numbers(key, np.array(value), stored))
        else:
            if hasattr(value, "__array__"):  # As HDF5's datasets have.
                in_place = type(value) is np.ndarray and value.flags.carray and value.dtype.isnative
                allow_copy(0 if in_place else getattr(value, "nbytes", QUICK_COPY + 1))
            array = np.asarray(value)
            return torch.from_numpy(
                np.require(array, array.dtype.newbyteorder("="), ["C", "W", "E"])
            )
    except SchemaError:
        raise
    except (TypeError, ValueError, RuntimeError):
        pass
    raise _refusal(key, value)


def _refusal(key: Key, value: Any) -> SchemaError:
    """Name the member that can't be stored. If each can, they don't fit together."""
    for member in _members(value):
        storable = hasattr(member, "__array__") or isinstance(member, str | Number)
        if member is value or not storable:
            is_array = isinstance(member, np.ndarray)
            kind = f"an array of {member.dtype}" if is_array else type(member).__name__
            return SchemaError(
                f"{key_name(key)} holds {kind}, but only text and numbers can be stored. "
                "Encode it as a tensor or as text, such as JSON, or leave it out."
            )
    return SchemaError(
        f"The rows of {key_name(key)} must be text, or numbers of one shape and type. If their "
        "lengths differ, name it in ReplayBuffer(ragged=)."
    )


def _members(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for member in value:
            yield from _members(member)
    else:
        yield value


def _stacked(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    pieces = list(map(_stacked, value))
    if len({piece.dtype for piece in pieces}) > 1:  # PyTorch would round int64 to float32.
        raise TypeError
    return torch.stack(pieces)


def _numbers(key: Key, numbers: Array, stored: Field | None) -> Array:
    """Python's numbers have no width, so they take the stored one. What won't fit stays wide."""
    # NumPy has two types of uint64, and PyTorch takes only the one that the name gives.
    given: Array = numbers.view(numbers.dtype.name)
    if stored is None:
        dtype = {"f": "float32", "c": "complex64"}.get(given.dtype.kind, given.dtype.name)
    elif (
        stored.variable or stored.dtype in CARRIERS or given.dtype.kind == "c" != stored.numpy.kind
    ):
        return given
    else:
        dtype = stored.dtype
    if given.dtype == dtype or given.dtype.kind not in "iufc":
        return given
    with np.errstate(all="ignore"):
        cast = given.astype(dtype)
        fits = (cast == given) | (given != given)
        if given.dtype.kind in "iu":
            fits &= cast.real.astype(given.dtype) == given
        elif dtype in ("float32", "complex64"):
            # Before a key has a type, a number that float32 would miss by 1 or more is ambiguous.
            fits |= np.isfinite(cast) if stored else abs(given) < _WHOLE_IN_FLOAT32
        elif cast.dtype.kind not in "fc":
            fits = cast == given
    if fits.all():
        return cast
    if stored is None:
        raise SchemaError(
            f"{key_name(key)} has the Python number {given[~fits][0]}, which {dtype} can't hold. "
            "Give the key its type with an array or a tensor, such as one of np.float64."
        )
    return given


def _ragged(key: Key, value: Any, item: Field | None, depth: int) -> Array:
    """Each row's tensor, or None for an empty list, which has no type."""
    if depth == 0:
        if value is None or (isinstance(value, list | tuple) and not value):
            value = None
        elif not isinstance(value, torch.Tensor):
            value = _dense(key, value, item)
        return object_array([value]).reshape(())
    if isinstance(value, torch.Tensor) and value.ndim:
        value = value.unbind()
    if not isinstance(value, list | tuple | np.ndarray) or getattr(value, "ndim", 1) == 0:
        raise SchemaError(f"{key_name(key)} is ragged, so it needs a list with each row's tensor.")
    if len(value) > QUICK_MEMBERS:
        may_block()
    if depth == 1 and all(type(row) is torch.Tensor for row in value):
        return object_array(list(value))
    rows = [_ragged(key, row, item, depth - 1) for row in value]
    return np.stack(rows) if rows else object_array([])


def variable_leaf(key: Key, values: Array, batch_dims: int, stored: Field | None) -> Leaf:
    """The leaf of an object array from `convert`."""
    grid, shape = (1, 1, *values.shape[:batch_dims])[-2:], values.shape[batch_dims:]
    rows, form = values.ravel().tolist(), Field(shape, "text")
    if not all(isinstance(row, str) for row in rows):
        item = _item_of(key, rows, stored and stored.item)
        if not all(row is None or row.is_cpu for row in rows):
            may_block()
        empty = np.empty((0, *item.shape), item.numpy)
        values = object_array([empty if r is None or not r.shape[0] else to_array(r) for r in rows])
        form = Field(shape, "ragged", item=item)
    with naming(key):
        return VariableLeaf(values.reshape(grid + shape), form)


def _item_of(key: Key, rows: list[Any], stored: Field | None) -> Field:
    """The form that a ragged key's rows share. Empty rows count only if all are."""
    tensors = [row for row in rows if row is not None]
    if not all(isinstance(row, torch.Tensor) and row.ndim for row in tensors):
        raise SchemaError(
            f"{key_name(key)} must be text in every row, or always a tensor with a first axis."
        )
    kinds = {(row.shape[1:], row.dtype, row.layout): row for row in tensors if row.shape[0]}
    items = {field_of(key, row, 1) for row in kinds.values()}
    items = items or ({stored} if stored else {field_of(key, row, 1) for row in tensors})
    if not items:
        raise SchemaError(
            f"{key_name(key)} has only empty lists, which have no type. Pass tensors."
        )
    if len(items) > 1:
        raise SchemaError(
            f"The rows of {key_name(key)} may differ only in their first axis, but their items are "
            f"{' and '.join(sorted(map(str, items)))}."
        )
    return items.pop()
