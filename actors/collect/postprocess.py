"""Running a user's `postprocess` on a rollout, and putting the result in a queue slot."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from headrace.actors.collect.order import Order, Witness
from headrace.actors.collect.rollout import FLAGS, HIDDEN, TRACK, fill_time_major
from headrace.actors.envs.checks import Warnings
from headrace.actors.transport.queue import Slot
from headrace.storage import tensordicts
from headrace.storage.errors import SchemaError
from headrace.storage.schema import (
    DONE,
    IS_INIT,
    POLICY_VERSION,
    TERMINATED,
    TRAJ_IDS,
    TRUNCATED,
    Array,
    Arrays,
    Schema,
)
from headrace.storage.tensordicts import with_agent_axes
from headrace.storage.tensors import field_of, to_array

_BOOKKEEPING = (IS_INIT, TRAJ_IDS, POLICY_VERSION)


def postprocess(
    function: Callable[[Any], Any],
    block: Arrays,
    schema: Schema,
    slot: Slot,
    buffered: bool,
    warnings: Warnings,
) -> bool:
    """Returns whether the result is still `[envs, time]`, and so went in as `[time, envs]`."""
    hidden = {key: block.pop(key) for key in HIDDEN if key in block}
    given = hidden[FLAGS].shape
    true = {key: block[key].copy() for key in _BOOKKEEPING}
    witness = Witness(block) if buffered else None  # Only a buffer links rows.
    with torch.no_grad():
        data = tensordicts.from_arrays(block, {key: schema[key] for key in block}, given)
        arrays, fields, shape = _leaves(function(with_agent_axes(data, (*block,))))

    order = witness.order_of(arrays, shape) if witness and len(shape) == 2 else Order.UNKNOWN
    if shape == given and order is Order.UNKNOWN:
        if buffered and _are_transitions(arrays):
            hidden |= {key: array for key, array in true.items() if key not in arrays}
        hidden[FLAGS] = _flags(hidden[FLAGS], arrays)
        fill_time_major(slot, arrays | hidden, fields | {key: schema[key] for key in hidden})
        return True
    if witness and len(shape) == 2 and (order is Order.BROKEN or TRACK in hidden):
        warnings.once(
            "postprocess order",
            "postprocess returned [envs, time] in which neighbours aren't one env's or player's "
            "consecutive steps, so its rows are stored as independent ones, with no sequences or "
            "n-step windows. If that is meant, return rollout.reshape(-1).",
        )
        shape = (shape[0] * shape[1],)
    for key, array in slot.fit(fields, shape).items():
        array[...] = arrays[key].reshape(array.shape)
    return False


def _leaves(result: Any) -> tuple[Arrays, Schema, tuple[int, ...]]:
    if len(shape := tuple(getattr(result, "batch_size", ()))) not in (1, 2):
        raise SchemaError(
            "postprocess must return a TensorDict of batch size [envs, time] or [rows], not "
            f"{type(result).__name__}{f' {list(shape)}' if hasattr(result, 'batch_size') else ''}."
        )
    leaves = tensordicts.flatten(result)
    fields = {key: field_of(key, value, len(shape)) for key, value in leaves.items()}
    return {key: to_array(value) for key, value in leaves.items()}, fields, shape


def _are_transitions(arrays: Arrays) -> bool:
    rewarded = any(key[0] == "next" and key[-1] == "reward" for key in arrays)
    return rewarded and {name for key in arrays for name in key[:2]} >= {"observation", "action"}


def _flags(flags: Array, arrays: Arrays) -> Array:
    """It may have ended episodes, as on a lost life, or changed how they end. None goes on."""

    def marked(key: tuple[str, ...]) -> Array:
        return np.asarray(arrays[key].reshape(*flags.shape, -1).any(-1))

    if TERMINATED in arrays:
        flags = flags & 1 | marked(TERMINATED) * 3
    for key in arrays.keys() & {DONE, TRUNCATED}:
        flags = flags | marked(key)
    return flags
