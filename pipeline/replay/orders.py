"""Checking the arguments of the calls that read rows."""

from typing import Any, Literal

import numpy as np
import torch

from headrace.actors.replay.sampling import Order
from headrace.storage import checks, limits
from headrace.storage.errors import OptionError, SchemaError
from headrace.storage.ring.layout import Spec
from headrace.storage.sample.n_step import NStep
from headrace.storage.sample.request import Lookahead
from headrace.storage.sample.windows import Consecutive, Padded, Window
from headrace.storage.schema import Array, Key
from headrace.storage.tensors.arrays import to_array

Boundary = Literal["strict", "pad", "cross"]


def order_of(
    spec: Spec,
    batch_size: int,
    device: torch.device,
    keys: tuple[Key, ...] | None,
    sequence_length: int | None,
    boundary: str,
    n_step: int,
    gamma: float | None,
) -> Order:
    count = checks.whole("batch_size", batch_size, limit=limits.BATCH_ROWS)
    window = _window(spec, sequence_length, boundary)
    lookaheads: list[Lookahead] = []
    if (n_step := checks.whole("n_step", n_step, limit=limits.N_STEP)) > 1 and gamma is None:
        raise OptionError(f"n_step={n_step} needs gamma, to discount the rewards.")
    if gamma is not None:
        lookaheads.append(NStep(n_step, checks.number("gamma", gamma, maximum=1)))
    order = Order(count, window, keys, tuple(lookaheads), device)
    checks.whole("batch_size * sequence_length", order.rows(count), limit=limits.BATCH_ROWS)
    return order


def _window(spec: Spec, length: int | None, boundary: str) -> Window:
    checks.one_of("boundary", boundary, ("strict", "pad", "cross"))
    if length is None:
        if boundary != "strict":
            raise OptionError(f"boundary={boundary!r} applies to sequences: pass sequence_length.")
        return Window()
    length = checks.whole("sequence_length", length, limit=limits.BATCH_ROWS)
    if boundary == "pad":
        return Padded(length)
    if length > spec.shard_capacity(0):
        raise OptionError(
            f"sequence_length={length} can never be met with boundary={boundary!r}: a shard holds "
            f"{spec.shard_capacity(0)} rows."
        )
    return Consecutive(length, cross=boundary == "cross")


def row_ids(index: Any) -> Array:
    """A batch's `index` as ids. That of sequences, `[B, L]`, gives their first rows'."""
    ids = _array("index", index)
    if ids.dtype.kind not in "iu" and ids.size:
        raise SchemaError(f"index must be a sample's 'index', of integers, not {ids.dtype}.")
    if ids.ndim == 2 and ids.shape[1] and (ids == ids[:, :1]).all():
        ids = ids[:, 0]
    return np.require(ids, np.int64, ["C", "W"])


def priority_update(index: Any, priority: Any) -> tuple[Array, Array]:
    """The arguments of `update_priority` as two flat arrays of one length."""
    ids, priorities = row_ids(index), _array("priority", priority)
    if ids.ndim < 2 and priorities.shape in (ids.shape, (ids.size,), (ids.size, 1), ()):
        return ids.ravel(), priorities.ravel() if priorities.ndim else np.full(ids.size, priorities)
    raise SchemaError(
        f"index and priority must be [B] or [B, 1], but they are {list(np.shape(index))} and "
        f"{list(priorities.shape)}. For sequences, reduce the priorities over time first."
    )


def _array(name: str, values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        array = to_array(values.float() if values.dtype == torch.bfloat16 else values)
    else:
        array = np.array(values)
    if array.dtype.kind not in "biuf":
        raise SchemaError(f"{name} must be real numbers, not {values!r:.80}.")
    return array
