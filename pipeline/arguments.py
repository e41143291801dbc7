"""Checking the arguments that name rows: those of `get`, `update` and `update_priority`."""

from typing import Any

import numpy as np
import torch

from headrace.storage import allocation
from headrace.storage.columns.device_rows import DeviceLeaf, settle, stays
from headrace.storage.errors import SchemaError, key_name, missing_key
from headrace.storage.ring.layout import Layout
from headrace.storage.ring.rows import Leaf, Rows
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
from headrace.storage.table import Update
from headrace.storage.tensors import field_of, to_array

_EPISODE_KEYS = (DONE, TERMINATED, TRUNCATED, IS_INIT, TRAJ_IDS)


def as_array(name: str, values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        array = to_array(values.float() if values.dtype == torch.bfloat16 else values)
    else:
        array = np.array(values)
    if array.dtype.kind not in "biuf":
        raise SchemaError(f"{name} must be real numbers, not {values!r:.80}.")
    return array


def as_ids(index: Any) -> Array:
    """A copy of a batch's `index`, as the kernels take only what is writable."""
    if type(index) is torch.Tensor and index.dtype is torch.int64 and index.is_cpu:
        return index.numpy().copy()
    ids = as_array("index", index)
    if ids.dtype.kind not in "iu" and ids.size:
        raise SchemaError(f"index must be a sample's 'index', of integers, not {ids.dtype}.")
    return ids.astype(np.int64, order="C")


def anchors_of(index: Any) -> Array:
    """One id for each item of a batch. For sequences, it is that of the first step."""
    ids = as_ids(index)
    if ids.ndim < 2:
        return ids.ravel()
    if ids.ndim > 2 or not ids.shape[1]:
        raise SchemaError(f"index must be [B], or [B, L] for sequences, not {list(ids.shape)}.")
    return ids[:, 0].copy()


def priority_update(index: Any, priority: Any) -> tuple[Array, Array]:
    """The arguments of `update_priority` as two flat arrays of one length."""
    ids, priorities = anchors_of(index), as_array("priority", priority)
    if not priorities.ndim:
        return ids, np.full(len(ids), priorities)
    if priorities.shape not in (ids.shape, (len(ids), 1)):
        raise SchemaError(
            f"priority must be [B] or [B, 1], but it is {list(priorities.shape)} and index is "
            f"{list(np.shape(index))}. For sequences, reduce the priorities over time first."
        )
    return ids, priorities.ravel()


def row_update(layout: Layout, index: Any, leaves: dict[Key, torch.Tensor], mask: Any) -> Update:
    """The arguments of `update`. The ids of the rows that it must leave alone are -1."""
    leaves = dict(leaves)
    if MASK in leaves and MASK not in layout.schema:
        own_mask = leaves.pop(MASK)
        mask = own_mask if mask is None else mask
    if not leaves:
        raise SchemaError("The data has no key to rewrite.")
    values = {key: _values(layout, key, value) for key, value in leaves.items()}
    shapes = {k: tuple(v.shape)[: v.ndim - len(layout.schema[k].shape)] for k, v in values.items()}
    ids = _ids_for(as_ids(index), shapes)
    if mask is not None:
        if (mask := as_array("mask", mask)).shape not in (ids.shape, (*ids.shape, 1)):
            raise SchemaError(
                f"mask is {list(mask.shape)}, but the data's rows are {list(ids.shape)}."
            )
        ids = np.where(mask.reshape(ids.shape), ids, -1)
    grid = ids.size, 1
    rows, device_type = Rows({}, grid), allocation.device_type(layout.spec)
    for key, value in values.items():
        field = layout.schema[key]
        if device_type and stays([value], device_type):
            rows.leaves[key] = DeviceLeaf(field, grid, [value])
        else:
            rows.leaves[key] = Leaf.dense(to_array(value).reshape(grid + field.shape), field)
    if device_type:
        settle(rows.leaves)
    return Update(ids.ravel(), rows)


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
            f"update() can't rewrite {key_name(key)}: rows share the bytes of text, and of ragged, "
            "compressed and compact keys. Write new rows, or store it as a plain tensor."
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


def _ids_for(ids: Array, shapes: dict[Key, tuple[int, ...]]) -> Array:
    """The id of each row that the keys have values for. `shapes` has each key's leading axes."""
    (first, shape), *others = shapes.items()
    for key, other in others:
        if other != shape:
            raise SchemaError(
                f"{key_name(key)} has values for {list(other)} rows, but {key_name(first)} for "
                f"{list(shape)}."
            )
    if shape == ids.shape:
        return ids
    if ids.ndim == 2 and ids.shape[1] and shape == ids.shape[:1]:  # One value for each sequence.
        return ids[:, 0].copy()
    raise SchemaError(
        f"index is {list(ids.shape)}, but {key_name(first)} has values for {list(shape)} rows. "
        "Slice or reshape the index as you did the data."
    )
