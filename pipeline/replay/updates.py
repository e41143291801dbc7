"""Checking the arguments of `update`."""

from functools import partial
from typing import Any

import numpy as np
import torch

from headrace.replay.orders import BOUNDARIES, as_array, as_ids, of_sequences
from headrace.storage import allocation, checks
from headrace.storage.columns.cuda import read_in_thread
from headrace.storage.columns.device_rows import DeviceLeaf, settle, stays
from headrace.storage.errors import OptionError, SchemaError, key_name, missing_key
from headrace.storage.ring.layout import Layout
from headrace.storage.ring.rows import Leaf, Rows
from headrace.storage.sample.reader import QUICK_BYTES
from headrace.storage.sample.update import Update
from headrace.storage.schema import (
    DONE,
    IS_INIT,
    MASK,
    PRIORITY,
    TERMINATED,
    TRAJ_IDS,
    TRUNCATED,
    Array,
    Key,
    check_fits,
)
from headrace.storage.tensors import field_of, to_array

_EPISODE_KEYS = (DONE, TERMINATED, TRUNCATED, IS_INIT, TRAJ_IDS)


async def update_of(
    layout: Layout, index: Any, data: Any, boundary: str, mask: Any
) -> Update | None:
    """None if there is no row to change."""
    from headrace.storage.tensordicts import leaves_of  # See `import_tensordict`.

    checks.one_of("boundary", boundary, BOUNDARIES)
    leaves = leaves_of(data)
    if sum(leaf.numel() * leaf.element_size() for leaf in leaves.values()) > QUICK_BYTES:
        return await read_in_thread(partial(_checked, layout, index, leaves, boundary, mask))
    return _checked(layout, index, leaves, boundary, mask)


def _checked(
    layout: Layout, index: Any, leaves: dict[Key, torch.Tensor], boundary: str, mask: Any
) -> Update | None:
    ids = as_ids(index)
    if isinstance(index, torch.Tensor) and index.ndim == 2 and index.shape[1] > 1:
        _check_unsliced(index, ids)
    if MASK in leaves and MASK not in layout.schema:
        given = leaves.pop(MASK)
        mask = given if mask is None else mask
    if not leaves:
        raise SchemaError("The data has no key to rewrite.")
    values = {key: _values(layout, key, value) for key, value in leaves.items()}
    shapes = {k: tuple(v.shape)[: v.ndim - len(layout.schema[k].shape)] for k, v in values.items()}
    shape = next(iter(shapes.values()))
    starts, steps = _starts(ids, shapes)
    if mask is not None and (mask := as_array("mask", mask)).shape not in (shape, (*shape, 1)):
        raise SchemaError(f"mask is {list(mask.shape)}, but the data's rows are {list(shape)}.")
    if mask is None and steps > 1 and boundary in ("pad", "episode"):
        raise OptionError(
            f"boundary={boundary!r} needs mask=batch['collector', 'mask']: a window may have grown "
            "since it was sampled, and its padding must not be written."
        )
    grid = len(starts), steps
    if not all(grid):
        return None
    rows, kept = Rows({}, grid), allocation.device_type(layout.spec)
    for key, value in values.items():
        field = layout.schema[key]
        if kept and stays([value], kept):
            rows.leaves[key] = DeviceLeaf(field, grid, [value])
        else:
            rows.leaves[key] = Leaf.dense(to_array(value).reshape(grid + field.shape), field)
    if kept:
        settle(rows.leaves)
    mask = None if mask is None else mask.astype(bool).reshape(grid)
    update = Update(starts, rows, boundary == "cross", mask)
    shards = starts & (1 << layout.spec.shift) - 1
    if starts.min() >= 0 and shards.max() < layout.spec.shards:
        return update
    known = np.flatnonzero((starts >= 0) & (shards < layout.spec.shards))
    return update.select(known) if len(known) else None


def _check_unsliced(index: torch.Tensor, ids: Array) -> None:
    """A sequence's index names only its first row, so a later part would pass for its start."""
    length, step = index.stride()
    sliced = step and length > step and (step > 1 or index.storage_offset() % length)
    if sliced and of_sequences(ids):
        raise OptionError(
            "This index is a later part of sequences, but names their first rows. Pass the whole "
            "sequences, and leave steps such as a burn-in out with mask=."
        )


def _values(layout: Layout, key: Key, value: torch.Tensor) -> torch.Tensor:
    """A key's new values, in its stored type."""
    if key == PRIORITY and layout.spec.alpha is not None:
        raise SchemaError("update() can't set 'priority'. Use update_priority().")
    if (field := layout.schema.get(key)) is None:
        raise missing_key(key, "update() rewrites only stored keys, so it", layout.schema)
    if key in _EPISODE_KEYS:
        raise SchemaError(f"update() can't rewrite {key_name(key)}: it defines the episodes.")
    if key not in layout.columns:
        raise SchemaError(
            f"update() can't rewrite {key_name(key)}: with compact=True, rows share its frames."
        )
    if value.dtype == torch.bfloat16 and field.dtype in ("float32", "float64"):
        value = value.float()
    given = field_of(key, value, max(0, value.ndim - len(field.shape)))
    if given == field:
        return value
    if given.shape != field.shape:
        raise SchemaError(
            f"{key_name(key)} is stored as {field} for each row, so its new values must be "
            f"[rows, {', '.join(map(str, field.shape))}], but they are {list(value.shape)}."
        )
    check_fits({key: given}, {key: field})
    return value.detach().to(getattr(torch, field.dtype))


def _starts(ids: Array, shapes: dict[Key, tuple[int, ...]]) -> tuple[Array, int]:
    """The first row of each window, and how many steps the data has for each."""
    (first, shape), *others = shapes.items()
    for key, other in others:
        if other != shape:
            raise SchemaError(
                f"{key_name(key)} has values for {list(other)} rows, but {key_name(first)} for "
                f"{list(shape)}."
            )
    if of_sequences(ids):
        if len(shape) in (1, 2) and shape[0] == len(ids):
            return ids[:, 0].copy(), shape[1] if shape[1:] else 1
    elif shape == ids.shape:
        return ids.ravel(), 1
    raise SchemaError(
        f"index is {list(ids.shape)}, but {key_name(first)} has values for {list(shape)} rows."
    )
