"""Checking the arguments of the calls that read rows."""

from typing import Any, Literal, get_args

import numpy as np
import torch

from headrace.actors.replay.sampling import Order
from headrace.storage import checks
from headrace.storage.errors import OptionError, SchemaError
from headrace.storage.ring.layout import Spec
from headrace.storage.sample.episodes import WholeEpisode
from headrace.storage.sample.future import Future
from headrace.storage.sample.hindsight import Hindsight
from headrace.storage.sample.n_step import NStep
from headrace.storage.sample.request import Lookahead
from headrace.storage.sample.windows import Consecutive, Padded, Window
from headrace.storage.schema import Array, Key
from headrace.storage.tensors import to_array

Boundary = Literal["strict", "pad", "cross", "episode"]
BOUNDARIES = get_args(Boundary)


def order_of(
    spec: Spec,
    batch_size: int,
    device: torch.device,
    keys: tuple[Key, ...] | None,
    sequence_length: int | None,
    boundary: str,
    n_step: int,
    gamma: float | None,
    future: Future | None,
) -> Order:
    count = checks.whole("batch_size", batch_size, limit=checks.MAX_BATCH_ROWS)
    window = _window(spec, sequence_length, boundary)
    lookaheads: list[Lookahead] = []
    if (n_step := checks.whole("n_step", n_step, limit=checks.MAX_N_STEP)) > 1 and gamma is None:
        raise OptionError(f"n_step={n_step} needs gamma, to discount the rewards.")
    if gamma is not None:
        lookaheads.append(NStep(n_step, checks.number("gamma", gamma, maximum=1)))
    checks.instance("future", future, (Future, type(None)), "an hr.Future or an hr.Hindsight")
    if future is not None:
        lookaheads.append(future.lookahead())
    hindsight = future if isinstance(future, Hindsight) else None
    if hindsight and (n_step > 1 or window.length):
        raise OptionError(
            "hr.Hindsight relabels single steps, so it can't be used with n_step above 1 or with "
            "sequences, whose other steps would keep their old goals and rewards."
        )
    order = Order(count, window, keys, tuple(lookaheads), device, hindsight)
    checks.whole("batch_size * sequence_length", order.rows(count), limit=checks.MAX_BATCH_ROWS)
    return order


def _window(spec: Spec, length: int | None, boundary: str) -> Window:
    checks.one_of("boundary", boundary, BOUNDARIES)
    if length is None:
        if boundary != "strict":
            raise OptionError(f"boundary={boundary!r} applies to sequences: pass sequence_length.")
        return Window()
    length = checks.whole("sequence_length", length, limit=checks.MAX_BATCH_ROWS)
    if boundary in ("pad", "episode"):
        return Padded(length) if boundary == "pad" else WholeEpisode(length)
    if length > spec.shard_capacity(0):
        raise OptionError(
            f"sequence_length={length} can never be met with boundary={boundary!r}: a shard holds "
            f"{spec.shard_capacity(0)} rows."
        )
    return Consecutive(length, cross=boundary == "cross")


def as_ids(index: Any) -> Array:
    if type(index) is torch.Tensor and index.dtype is torch.int64 and index.is_cpu:
        return index.numpy().copy()  # A batch's own, with nothing to check.
    ids = as_array("index", index)
    if ids.dtype.kind not in "iu" and ids.size:
        raise SchemaError(f"index must be a sample's 'index', of integers, not {ids.dtype}.")
    return ids.astype(np.int64, order="C")  # A copy, as the kernels take only what is writable.


def of_sequences(ids: Array) -> bool:
    """Whether it is a sequence batch's `index`, which repeats each first row's id along time."""
    return bool(ids.ndim == 2 and ids.shape[1] and (ids == ids[:, :1]).all())


def row_ids(index: Any) -> Array:
    """A batch's `index` as ids. That of sequences, `[B, L]`, gives their first rows'."""
    ids = as_ids(index)
    return ids[:, 0].copy() if ids.ndim > 1 and of_sequences(ids) else ids


def priority_update(index: Any, priority: Any) -> tuple[Array, Array]:
    """The arguments of `update_priority` as two flat arrays of one length."""
    ids, priorities = row_ids(index), as_array("priority", priority)
    if ids.ndim < 2 and priorities.shape in (ids.shape, (ids.size,), (ids.size, 1), ()):
        return ids.ravel(), priorities.ravel() if priorities.ndim else np.full(ids.size, priorities)
    raise SchemaError(
        f"index and priority must be [B] or [B, 1], but they are {list(np.shape(index))} and "
        f"{list(priorities.shape)}. For sequences, reduce the priorities over time first."
    )


def as_array(name: str, values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        array = to_array(values.float() if values.dtype == torch.bfloat16 else values)
    else:
        array = np.array(values)
    if array.dtype.kind not in "biuf":
        raise SchemaError(f"{name} must be real numbers, not {values!r:.80}.")
    return array
