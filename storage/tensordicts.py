"""Between TensorDicts and the arrays that storage works on.

This is the one module that uses private names of tensordict. A batch that copies a blank's
attributes takes a tenth of the constructor's time. `_tensordict` reads a lazy stack's members
without a method call for each leaf, and PyTorch's `TensorGuards` compares their shapes, strides and
types in a fifth of the time that Python takes. `test_tensordicts.py` fails if any of them changes.
"""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain, count, starmap
from operator import attrgetter, itemgetter
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    TensorDict,
    TensorDictBase,
    is_tensorclass,
)
from torch._C._dynamo.guards import TensorGuards

from headrace.storage import checks
from headrace.storage.columns.device_rows import DeviceLeaf, settle, stays
from headrace.storage.errors import SchemaError, key_name, missing_key
from headrace.storage.ring.rows import Leaf, Rows
from headrace.storage.schema import (
    Arrays,
    Field,
    Key,
    Schema,
    agent_groups,
    check_keys,
    with_agents,
)
from headrace.storage.tensors import field_of, to_array, to_tensor
from headrace.storage.threads import may_block

T = TypeVar("T", bound=TensorDictBase)

_LEVEL = attrgetter("_tensordict")
# The most that is done on an event loop: bytes of one key that are copied, and members of a lazy
# stack or a list that are looked at.
_QUICK_COPY, _QUICK_MEMBERS = 4 << 20, 4096


def nest(
    leaves: Mapping[Key, torch.Tensor], shape: Sequence[int], device: torch.device | None = None
) -> TensorDict:
    """A TensorDict of tensors that are known to start with `shape` and to be on `device`."""
    return nester(tuple(leaves), tuple(shape), device)(leaves)


@lru_cache(64)
def nester(
    keys: tuple[Key, ...], shape: tuple[int, ...], device: torch.device | None = None
) -> Callable[[Mapping[Key, torch.Tensor]], TensorDict]:
    """`nest` for these keys, with all that is alike from batch to batch worked out beforehand."""
    blank = vars(TensorDict._new_unsafe({}, torch.Size(shape), device, nested=False))
    # Each group's names in their order, with the key of each that is a leaf. Outer groups first.
    groups: dict[Key, dict[str, Any]] = {(): {}}
    for key in keys:
        for depth, name in enumerate(key):
            groups.setdefault(key[:depth], {})[name] = key if depth == len(key) - 1 else None
    numbers = {group: number for number, group in enumerate(groups)}
    plan = [
        (numbers[group[:-1]], group[-1:], names, [pair for pair in names.items() if pair[1]])
        for group, names in groups.items()
    ]

    def nested(leaves: Mapping[Key, torch.Tensor]) -> TensorDict:
        levels: list[TensorDict] = []
        for parent, own_name, names, own_leaves in plan:
            level = object.__new__(TensorDict)
            attributes = level.__dict__ = blank.copy()
            entries = attributes["_tensordict"] = names.copy()
            for name, key in own_leaves:
                entries[name] = leaves[key]
            if own_name:
                levels[parent]._tensordict[own_name[0]] = level
            levels.append(level)
        return levels[0]

    return nested


def from_arrays(arrays: Arrays, schema: Schema, shape: Sequence[int]) -> TensorDict:
    """A TensorDict that shares the arrays' memory."""
    data = nest({key: to_tensor(arrays[key], field) for key, field in schema.items()}, shape)
    return set_agent_axes(data, agent_groups(schema))


def set_agent_axes(data: T, groups: Iterable[str]) -> T:
    """Make the agents' axis part of each group's batch size, as it is in TorchRL's layout."""
    for name in groups:
        levels = [data[at] for at in (name, ("next", name)) if at in data.keys(True)]
        shapes = {leaf.shape[: data.ndim + 1] for at in levels for leaf in at.values(True, True)}
        if len(shapes) == 1 and len(shape := shapes.pop()) > data.ndim:
            for level in levels:
                level.batch_size = shape
    return data


def groups_in(data: Any) -> list[str]:
    """The groups of agents in a user's rows: TensorDicts with more batch axes than the rows."""
    while isinstance(data, LazyStackedTensorDict):
        data = data.tensordicts[0]
    if type(data) is not TensorDict:
        return []
    axes, entries = len(data._batch_size), data._tensordict.items()
    return [n for n, v in entries if type(v) is TensorDict and len(v._batch_size) > axes]


def flatten(data: Any, prefix: Key = ()) -> dict[Key, torch.Tensor]:
    """The leaves of a TensorDict or a nested mapping, as tensors. Refuses anything else."""
    _check_depth(prefix)
    leaves = {}
    for name, value in _items(data):
        key = prefix + (name if isinstance(name, tuple) else (name,))
        if type(name) is not str:
            _check_depth(key[:-1])
            if not name or not all(isinstance(part, str) for part in key):
                raise SchemaError(f"Keys must be strings, not {name!r}.")
        if isinstance(value, torch.Tensor):
            leaves[key] = value
        elif _is_branch(value):
            leaves.update(flatten(value, key))
        else:
            leaves[key] = _as_tensor(key, value)
    return leaves


def _check_depth(prefix: Key) -> None:
    if len(prefix) >= checks.MAX_KEY_DEPTH:
        raise SchemaError(
            f"The keys under {prefix[0]!r} nest deeper than Headrace's limit of "
            f"{checks.MAX_KEY_DEPTH}."
        )


def _is_branch(value: Any) -> bool:
    if type(value) in (TensorDict, LazyStackedTensorDict):
        return True
    if isinstance(value, NonTensorData) or type(value).__name__ == "NonTensorStack":
        return False
    return isinstance(value, Mapping | TensorDictBase) or is_tensorclass(value)


def _items(data: Any) -> Any:
    if type(data) is TensorDict:
        return data._tensordict.items()
    if isinstance(data, LazyStackedTensorDict):  # Its own items() hides what one member lacks.
        columns = _columns(data.tensordicts, ())
        for key, pieces in columns.items():
            _check_alike(key, pieces)
            _allow_copy(pieces[0].nbytes * len(pieces))
        return [(key, torch.stack(list(pieces), data.stack_dim)) for key, pieces in columns.items()]
    return data.items()


def _allow_copy(nbytes: int) -> None:
    if nbytes > _QUICK_COPY:
        may_block()


def _list_bytes(value: Any) -> int:
    """The work of converting a nested list, as bytes to copy, to judge by its first members."""
    if isinstance(value, list | tuple) and value:
        return len(value) * _list_bytes(value[0])
    return max(getattr(value, "nbytes", 0), _QUICK_COPY // _QUICK_MEMBERS)


def _as_tensor(key: Key, value: Any) -> torch.Tensor:
    try:
        if type(value) is np.ndarray and value.flags.carray and value.dtype.isnative:
            return torch.from_numpy(value)
        if hasattr(value, "__array__") and hasattr(value, "dtype"):  # As HDF5's datasets have.
            _allow_copy(getattr(value, "nbytes", _QUICK_COPY + 1))
            value = np.asarray(value)
            native = value.dtype.newbyteorder("=")
            return torch.from_numpy(np.require(value, native, ["C", "W", "E"]))
        if isinstance(value, list | tuple):
            _allow_copy(_list_bytes(value))
            if value and isinstance(value[0], np.ndarray):
                return torch.from_numpy(np.stack(value))
        if isinstance(value, bool | int | float | list | tuple):
            return torch.as_tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        pass
    kind = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
    raise SchemaError(
        f"{key_name(key)} holds {kind}, but only numbers of a fixed shape can be stored. Encode "
        "it as a tensor, or leave it out."
    )


def leaves_of(data: Any) -> dict[Key, torch.Tensor]:
    """`flatten`, for a user's rows."""
    _check_rows(data)
    return flatten(data)


def _check_rows(data: Any) -> None:
    if not _is_branch(data):
        raise SchemaError(f"Rows must be a TensorDict or a dict, not {type(data).__name__}.")


def as_rows(data: Any, *, single: bool = False, kept: str | None = None) -> Rows:
    """Describe a user's data, copying only what can't be read in place.

    Args:
        single: It is one row, with no batch axis.
        kept: The type of device whose tensors stay there, as the rings are on one too.
    """
    rows = _rows(data, single, kept)
    if rows.leaves and (groups := groups_in(data)):
        for key, field in with_agents(rows.schema, groups).items():
            rows.leaves[key].field = field
    return rows


def _rows(data: Any, single: bool, kept: str | None) -> Rows:
    _check_rows(data)
    shape = None if isinstance(data, dict) else getattr(data, "batch_size", None)
    if shape is not None and len(shape) not in ((0,) if single else (1, 2)):
        wanted = "add() takes one row, []" if single else "extend() takes [rows] or [envs, time]"
        raise SchemaError(f"The data's batch_size is {list(shape)}, but {wanted}.")
    if shape is not None and 0 in shape:
        return Rows({}, (1, 0))
    if isinstance(data, LazyStackedTensorDict):
        return _lazy_rows(data, kept)
    leaves = flatten(data)
    if not leaves:
        raise SchemaError("The rows have no key to store.")
    if shape is None:
        check_keys(leaves)
        shape = () if single else _common_length(leaves)
    grid = _grid(shape)
    rows = Rows({}, grid, timed=len(shape) == 2)
    for key, value in leaves.items():
        field = field_of(key, value, len(shape))
        if kept and stays([value], kept):
            rows.leaves[key] = DeviceLeaf(field, grid, [value])
            continue
        in_place = value.is_cpu and not (value.is_conj() or value.is_neg())
        if value.nbytes > _QUICK_COPY and not (in_place and _dense_rows(value, len(shape))):
            _allow_copy(value.nbytes)
        array = to_array(value)[(None,) * (2 - len(shape))]
        rows.leaves[key] = Leaf.dense(array, field, value.data_ptr() if in_place else 0)
    if kept:
        settle(rows.leaves)
    return rows


def _dense_rows(value: torch.Tensor, batch_dims: int) -> bool:
    return value.is_contiguous() or value[(0,) * batch_dims].is_contiguous()


def _grid(shape: Sequence[int]) -> tuple[int, int]:
    *_, outer, inner = 1, 1, *shape
    return outer, inner


def _common_length(leaves: Mapping[Key, torch.Tensor]) -> tuple[int]:
    first, length = next((key, value.shape[:1]) for key, value in leaves.items())
    for key, value in leaves.items():
        if not value.ndim:
            raise SchemaError(f"{key_name(key)} has no axis of rows. To write one row, use add().")
        if value.shape[:1] != length:
            raise SchemaError(
                f"{key_name(key)} has {len(value)} rows, but {key_name(first)} has {length[0]}."
            )
    return (length[0],)


def _lazy_rows(data: LazyStackedTensorDict, kept: str | None) -> Rows:
    """Point at each member's tensors. Members that are lazy stacks themselves are opened too."""
    grid = _grid(data.batch_size)
    axis, members = data.stack_dim + 2 - data.ndim, data.tensordicts
    pieces_shape, inner_dims = [1, 1], data.ndim - 1
    pieces_shape[axis] = len(members)
    if inner_dims and all(isinstance(member, LazyStackedTensorDict) for member in members):
        nested = [member.tensordicts for member in members]
        members = [row for line in (zip(*nested, strict=True) if axis else nested) for row in line]
        pieces_shape, inner_dims = list(grid), 0
    columns = _columns(members, ())
    if not columns:
        raise SchemaError("The rows have no key to store.")
    rows = Rows({}, grid, timed=data.ndim == 2)
    if not kept:
        rows.leaves = _by_address(columns, grid, pieces_shape, axis, inner_dims)
        return rows
    stack_dim = data.stack_dim if inner_dims else 0
    leaves: dict[Key, Leaf] = {
        key: DeviceLeaf(field_of(key, pieces[0], inner_dims), grid, pieces, stack_dim)
        for key, pieces in columns.items()
        if stays(pieces, kept)
    }
    if others := {key: pieces for key, pieces in columns.items() if key not in leaves}:
        leaves |= _by_address(others, grid, pieces_shape, axis, inner_dims)
    settle(leaves)
    rows.leaves = {key: leaves[key] for key in columns}
    return rows


def _by_address(
    columns: dict[Key, Sequence[torch.Tensor]],
    grid: tuple[int, int],
    pieces_shape: list[int],
    axis: int,
    inner_dims: int,
) -> dict[Key, Leaf]:
    """Leaves on the host, as tables of their pieces' addresses."""
    forms, members = _forms(columns, inner_dims), pieces_shape[0] * pieces_shape[1]
    table, pieces = np.empty((len(columns), members), np.int64), list(columns.values())
    struct.pack_into(f"{table.size}q", table.data, 0, *map(torch.Tensor.data_ptr, chain(*pieces)))
    outer, inner = 8 * pieces_shape[1] * (pieces_shape[0] > 1), 8 * (pieces_shape[1] > 1)
    bases: Iterable[int] = count(table.ctypes.data, table.strides[0])
    if members == 1:
        bases = table[:, 0].tolist()
    leaves, owner = {}, (table, pieces)
    for key, base, (field, step) in zip(columns, bases, forms, strict=False):
        place = (base, outer, inner, step, 0) if axis else (base, outer, inner, 0, step)
        leaves[key] = Leaf(field, grid, place, owner)
    return leaves


def _forms(columns: dict[Key, Sequence[torch.Tensor]], batch_dims: int) -> list[tuple[Field, int]]:
    """Each key's field, and the bytes between a piece's rows. Replaces pieces that need a copy."""
    memo = _memo(tuple(columns), batch_dims)
    if (known := memo[0]) and _all_match(known[0], columns):
        return known[1]
    first = [pieces[0] for pieces in columns.values()]
    fields = [field_of(key, piece, batch_dims) for key, piece in zip(columns, first, strict=True)]
    guards = TensorGuards(*first, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    alike = in_place = _all_match(guards, columns)
    forms = []
    for (key, pieces), field in zip(columns.items(), fields, strict=True):
        if not alike:
            _check_alike(key, pieces)
        if not _readable(pieces[:1] if alike else pieces, batch_dims):
            _allow_copy(pieces[0].nbytes * len(pieces))
            pieces = [p.detach().cpu().resolve_conj().resolve_neg().contiguous() for p in pieces]
            columns[key], in_place = pieces, False
        forms.append((field, pieces[0].stride(0) * field.numpy.itemsize if batch_dims else 0))
    if in_place:
        memo[0] = guards, forms
    return forms


@lru_cache(16)
def _memo(keys: tuple[Key, ...], batch_dims: int) -> list[tuple[Any, list[Any]] | None]:
    """A cell for what `_forms` last found for such columns, and the guards that it needs."""
    return [None]


def _all_match(guards: Any, columns: Mapping[Key, Sequence[torch.Tensor]]) -> bool:
    """Whether each member's tensors have the guards' shapes, strides, types and devices."""
    return all(starmap(guards.check, zip(*columns.values(), strict=True)))


def _readable(pieces: Sequence[torch.Tensor], batch_dims: int) -> bool:
    """Whether the pieces' rows can be copied from where they lie, with one step between rows."""
    for piece in pieces:
        if not piece.is_cpu or piece.is_conj() or piece.is_neg():
            return False
        if not (piece.is_contiguous() or (batch_dims and piece[0].is_contiguous())):
            return False
    return not batch_dims or len({piece.stride(0) for piece in pieces}) == 1


def _columns(members: Sequence[Any], prefix: Key) -> dict[Key, Sequence[torch.Tensor]]:
    """Each key's tensor in every member. Refuses members whose keys differ."""
    if len(members) > _QUICK_MEMBERS:
        may_block()
    if (columns := _plain_columns(members, prefix)) is not None:
        return columns
    flats = [flatten(member, prefix) for member in members]
    for key in dict.fromkeys(chain(*flats)):
        for place, flat in enumerate(flats):
            if key not in flat:
                raise missing_key(key, f"Like the others, member {place} of the lazy stack", flat)
    return {key: [flat[key] for flat in flats] for key in flats[0]}


def _plain_columns(members: Sequence[Any], prefix: Key) -> dict[Key, Sequence[torch.Tensor]] | None:
    """The same with no Python call for each member. None unless all is plain and alike."""
    if set(map(type, members)) != {TensorDict} or len(prefix) >= checks.MAX_KEY_DEPTH:
        return None
    levels = list(map(_LEVEL, members))
    if len(set(map(len, levels))) > 1:
        return None
    columns: dict[Key, Sequence[torch.Tensor]] = {}
    for name in levels[0]:
        try:
            values = list(map(itemgetter(name), levels))
        except KeyError:
            return None
        if type(values[0]) is torch.Tensor:  # The others are checked with their shapes.
            columns[*prefix, name] = values
        elif (nested := _plain_columns(values, (*prefix, name))) is not None:
            columns.update(nested)
        else:
            return None
    return columns


def _check_alike(key: Key, pieces: Sequence[torch.Tensor]) -> None:
    """Refuse pieces of different shapes or types."""
    if not all(isinstance(piece, torch.Tensor) for piece in pieces):
        raise SchemaError(f"{key_name(key)} is a tensor in only some members of the lazy stack.")
    if len(kinds := {str(field_of(key, piece, 0)) for piece in pieces}) > 1:
        raise SchemaError(
            f"{key_name(key)} differs between the members of the lazy stack: "
            f"{' and '.join(sorted(kinds))}. Pad or convert them to one shape and type."
        )
