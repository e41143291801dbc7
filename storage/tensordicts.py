"""Between TensorDicts and the arrays that storage works on.

This is the one module that uses private names of tensordict. A batch that copies a blank's
attributes takes a tenth of the constructor's time. `_tensordict` reads a lazy stack's members
without a method call for each leaf, and PyTorch's `TensorGuards` compares their shapes, strides and
types in a fifth of the time that Python takes. `test_tensordicts.py` fails if any of them changes.
"""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, chain, count, starmap
from operator import attrgetter, itemgetter
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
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
    LENGTH,
    Array,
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
from headrace.storage.values import (
    QUICK_COPY,
    QUICK_MEMBERS,
    Expected,
    allow_copy,
    convert,
    variable_leaf,
)

T = TypeVar("T", bound=TensorDictBase)

_LEVEL = attrgetter("_tensordict")
_ANYTHING = Expected()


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
    """A TensorDict that shares the memory of those arrays that hold numbers."""
    leaves: dict[Key, Any] = {}
    for key, field in schema.items():
        if field.variable:
            leaves |= from_objects(key, arrays[key], field)
        else:
            leaves[key] = to_tensor(arrays[key], field)
    return set_agent_axes(nest(leaves, shape), agent_groups(schema))


def to_text(values: Array) -> Any:
    """An object array of `str`, as tensordict holds text."""
    if not values.size or not values.ndim:
        return NonTensorData(values.item() if values.size else "", batch_size=values.shape)
    return NonTensorStack.from_list(values.tolist())


def from_objects(
    key: Key, values: Array, field: Field, device: torch.device | None = None, jagged: bool = False
) -> dict[Key, Any]:
    """A batch's leaves for a text key, or for a ragged one: its values and their lengths."""
    if (item := field.item) is None:
        return {key: to_text(values)}
    rows = values.ravel().tolist()
    sizes = list(map(len, rows))
    lengths = torch.tensor(sizes, dtype=torch.int64, device=device).view(values.shape)
    if jagged:
        if (joined := getattr(values, "joined", None)) is None:
            joined = np.concatenate([np.empty((0, *item.shape), item.numpy), *rows])
        return {key: _as_jagged(to_tensor(joined, item).to(device), sizes), LENGTH + key: lengths}
    if (padded := getattr(values, "padded", None)) is None:
        padded = np.zeros((len(rows), max(sizes, default=0), *item.shape), item.numpy)
        for line, row in zip(padded, rows, strict=True):
            line[: len(row)] = row
        padded = padded.reshape(values.shape + padded.shape[1:])
    return {key: to_tensor(padded, item).to(device), LENGTH + key: lengths}


def is_jagged(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_nested


def padded_alike(pieces: list[Any], axis: int) -> list[Any]:
    """Several batches' values of one ragged key, with zeros up to the longest along `axis`."""
    if not all(isinstance(p, torch.Tensor) and not p.is_nested and p.ndim > axis for p in pieces):
        return pieces
    longest = max(piece.shape[axis] for piece in pieces)
    after = [(0, 0) * (p.ndim - 1 - axis) + (0, longest - p.shape[axis]) for p in pieces]
    return list(map(torch.nn.functional.pad, pieces, after))


def concatenate(pieces: list[Any]) -> Any:
    """Join several batches' values of one key, as `flatten` gave them."""
    if isinstance(pieces[0], np.ndarray):
        return to_text(np.concatenate(pieces))
    if is_jagged(pieces[0]):
        sizes = [size for piece in pieces for size in piece.offsets().diff().tolist()]
        return _as_jagged(torch.cat([piece.values() for piece in pieces]), sizes)
    return torch.cat(pieces)


def _as_jagged(steps: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    """PyTorch's jagged tensor of rows whose steps lie one after another."""
    offsets = torch.tensor([0, *accumulate(sizes)], device=steps.device)
    least, most = min(sizes, default=0), max(sizes, default=0)
    return torch.nested.nested_tensor_from_jagged(steps, offsets, min_seqlen=least, max_seqlen=most)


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


def flatten(data: Any, prefix: Key = (), expected: Expected = _ANYTHING) -> dict[Key, Any]:
    """The leaves of a TensorDict or a nested mapping, as `values.convert` gives them."""
    _check_depth(prefix)
    leaves: dict[Key, Any] = {}
    for name, value in _items(data, prefix, expected):
        key = prefix + (name if isinstance(name, tuple) else (name,))
        if type(name) is not str:
            _check_depth(key[:-1])
            if not name or not all(isinstance(part, str) for part in key):
                raise SchemaError(f"Keys must be strings, not {name!r}.")
        if isinstance(value, torch.Tensor) and not (expected.is_ragged and value.is_nested):
            leaves[key] = value
        elif isinstance(value, NonTensorData) and 0 in value.batch_size:
            leaves[key] = np.empty(tuple(value.batch_size), object)
        elif _is_branch(value):
            leaves.update(flatten(value, key, expected))
        else:
            leaves[key] = convert(key, _unwrapped(value), expected)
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
    if isinstance(value, NonTensorData | NonTensorStack):
        return False
    return isinstance(value, Mapping | TensorDictBase) or is_tensorclass(value)


def _unwrapped(value: Any) -> Any:
    """What tensordict holds that isn't a tensor, as nested lists with an entry for each row."""
    return value.tolist() if isinstance(value, NonTensorData | NonTensorStack) else value


def _items(data: Any, prefix: Key, expected: Expected) -> Any:
    if type(data) is TensorDict:
        return data._tensordict.items()
    if not isinstance(data, LazyStackedTensorDict):
        return data.items()
    # A lazy stack's own items() hides what one member lacks.
    items, inner_dims = [], expected.batch_dims - (data.stack_dim < expected.batch_dims)
    for key, pieces in _columns(data.tensordicts, prefix, expected, inner_dims).items():
        if isinstance(pieces[0], np.ndarray):
            items.append(
                (key[len(prefix) :], _stacked_objects(key, pieces, data.stack_dim).tolist())
            )
        else:
            _check_alike(key, pieces)
            allow_copy(pieces[0].nbytes * len(pieces))
            items.append((key[len(prefix) :], torch.stack(list(pieces), data.stack_dim)))
    return items


def _stacked_objects(key: Key, pieces: Sequence[Any], axis: int) -> Array:
    if not all(isinstance(p, np.ndarray) and p.shape == pieces[0].shape for p in pieces):
        raise SchemaError(f"{key_name(key)} differs between the members of the lazy stack.")
    return np.stack(pieces, axis)


def leaves_of(data: Any, expected: Expected = _ANYTHING) -> dict[Key, Any]:
    """`flatten`, for a user's rows."""
    _check_rows(data)
    return flatten(data, (), expected)


def _check_rows(data: Any) -> None:
    if not _is_branch(data):
        raise SchemaError(f"Rows must be a TensorDict or a dict, not {type(data).__name__}.")


def as_rows(
    data: Any, *, single: bool = False, kept: str | None = None, expected: Expected = _ANYTHING
) -> Rows:
    """Describe a user's data, copying only what can't be read in place.

    Args:
        single: It is one row, with no batch axis.
        kept: The type of device whose tensors stay there, as the rings are on one too.
    """
    rows = _rows(data, single, kept, expected)
    if rows.leaves and (groups := groups_in(data)):
        for key, field in with_agents(rows.schema, groups).items():
            rows.leaves[key].field = field
    return rows


def _rows(data: Any, single: bool, kept: str | None, expected: Expected) -> Rows:
    _check_rows(data)
    shape = None if isinstance(data, dict) else getattr(data, "batch_size", None)
    if shape is not None and len(shape) not in ((0,) if single else (1, 2)):
        wanted = "add() takes one row, []" if single else "extend() takes [rows] or [envs, time]"
        raise SchemaError(f"The data's batch_size is {list(shape)}, but {wanted}.")
    if shape is not None and 0 in shape:
        return Rows({}, (1, 0))
    if isinstance(data, LazyStackedTensorDict):
        return _lazy_rows(data, kept, expected)
    if (batch_dims := int(not single) if shape is None else len(shape)) != expected.batch_dims:
        expected = Expected(expected.fields, expected.is_ragged, batch_dims)
    leaves = flatten(data, (), expected)
    if not leaves:
        raise SchemaError("The rows have no key to store.")
    if shape is None:
        check_keys(leaves)
        shape = () if single else _common_length(leaves)
    grid = _grid(shape)
    rows = Rows({}, grid, timed=len(shape) == 2)
    for key, value in leaves.items():
        if type(value) is np.ndarray:
            rows.leaves[key] = variable_leaf(key, value, len(shape), expected.fields.get(key))
            continue
        field = field_of(key, value, len(shape))
        if kept and stays([value], kept):
            rows.leaves[key] = DeviceLeaf(field, grid, [value])
            continue
        in_place = value.is_cpu and not (value.is_conj() or value.is_neg())
        if value.nbytes > QUICK_COPY and not (in_place and _dense_rows(value, len(shape))):
            allow_copy(value.nbytes)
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


def _lazy_rows(data: LazyStackedTensorDict, kept: str | None, expected: Expected) -> Rows:
    """Point at each member's tensors. Members that are lazy stacks themselves are opened too."""
    grid = _grid(data.batch_size)
    axis, members = data.stack_dim + 2 - data.ndim, data.tensordicts
    pieces_shape, inner_dims = [1, 1], data.ndim - 1
    pieces_shape[axis] = len(members)
    if inner_dims and all(isinstance(member, LazyStackedTensorDict) for member in members):
        nested = [member.tensordicts for member in members]
        members = [row for line in (zip(*nested, strict=True) if axis else nested) for row in line]
        pieces_shape, inner_dims = list(grid), 0
    columns = _columns(members, (), expected, inner_dims)
    if not columns:
        raise SchemaError("The rows have no key to store.")
    rows = Rows({}, grid, timed=data.ndim == 2)
    stack_dim = data.stack_dim if inner_dims else 0
    leaves: dict[Key, Leaf] = {}
    for key, pieces in columns.items():
        if type(pieces[0]) is np.ndarray:
            values = _stacked_objects(key, pieces, stack_dim)
            values = values.reshape(grid + values.shape[inner_dims + 1 :])
            leaves[key] = variable_leaf(key, values, 2, expected.fields.get(key))
        elif kept and stays(pieces, kept):
            leaves[key] = DeviceLeaf(field_of(key, pieces[0], inner_dims), grid, pieces, stack_dim)
    if others := {key: pieces for key, pieces in columns.items() if key not in leaves}:
        leaves |= _by_address(others, grid, pieces_shape, axis, inner_dims)
    if kept:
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
            allow_copy(pieces[0].nbytes * len(pieces))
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


def _columns(
    members: Sequence[Any], prefix: Key, expected: Expected, batch_dims: int
) -> dict[Key, Sequence[Any]]:
    """Each key's leaf in every member. Refuses members whose keys differ."""
    if len(members) > QUICK_MEMBERS:
        may_block()
    expected = replace(expected, batch_dims=batch_dims)
    if (columns := _plain_columns(members, prefix)) is None:
        flats = [flatten(member, prefix, expected) for member in members]
        for key in dict.fromkeys(chain(*flats)):
            for place, flat in enumerate(flats):
                if key not in flat:
                    raise missing_key(
                        key, f"Like the others, member {place} of the lazy stack", flat
                    )
        columns = {key: [flat[key] for flat in flats] for key in flats[0]}
    for key in filter(expected.is_ragged, columns) if expected.is_ragged else ():
        columns[key] = [
            piece if type(piece) is np.ndarray else convert(key, _unwrapped(piece), expected)
            for piece in columns[key]
        ]
    return columns


def _plain_columns(members: Sequence[Any], prefix: Key) -> dict[Key, Sequence[Any]] | None:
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
            f"{' and '.join(sorted(kinds))}. Convert them to one shape and type. If only their "
            "lengths differ, name the key in ReplayBuffer(ragged=)."
        )
