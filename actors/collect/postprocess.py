"""Running a user's `postprocess` on a rollout, and putting the result in a queue slot.

Invariant: a buffer links two rows of the result only if they are known to be consecutive steps.
Each row goes in with its number, which moves with the row and so shows where it came from.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from headrace.actors.collect.rollout import FLAGS, HIDDEN, TRACK, fill_time_major
from headrace.actors.envs.checks import Warnings
from headrace.actors.transport.queue import Slot
from headrace.storage import tensordicts
from headrace.storage.errors import SchemaError, missing_key
from headrace.storage.schema import (
    DONE,
    ENDS,
    IS_INIT,
    LENGTH,
    POLICY_VERSION,
    TERMINATED,
    TERMINATES,
    TRAJ_IDS,
    TRUNCATED,
    Array,
    Arrays,
    Field,
    Key,
    Schema,
    schema_of,
    with_agents,
)
from headrace.storage.tensors import field_of, to_array

_ROW: Key = ("collector", "row")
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
    visible = {key: schema[key] for key in block}
    true = {key: block[key].copy() for key in _BOOKKEEPING}
    numbers = np.arange(given[0] * given[1]).reshape(given)
    if buffered:  # Only a buffer links rows.
        block[_ROW] = numbers.copy()
    with torch.no_grad():
        data = tensordicts.from_arrays(block, schema_of(block) | visible, given)
        arrays, fields, shape = _leaves(function(data), visible)
    fields.pop(_ROW, None)
    origins = arrays.pop(_ROW, None)
    if origins is None and buffered and _holds_given_arrays(arrays, block):
        origins = block[_ROW]

    if shape == given and (not buffered or _equal(origins, numbers)):
        if buffered and _are_transitions(arrays):
            hidden |= {key: array for key, array in true.items() if key not in arrays}
        hidden[FLAGS] = _flags(hidden[FLAGS], arrays)
        fill_time_major(slot, arrays | hidden, fields | {key: schema[key] for key in hidden})
        return True
    has_neighbours = buffered and len(shape) == 2 and shape[1] > 1
    if has_neighbours and (TRACK in hidden or not _consecutive(origins, given[1])):
        warnings.once(
            "postprocess order",
            "postprocess returned [envs, time] whose neighbours aren't known to be one env's or "
            "player's consecutive steps, so its rows are stored as independent ones. If that is "
            "meant, return rollout.reshape(-1). If not, keep their order, and their key "
            "('collector', 'row').",
        )
        shape = (shape[0] * shape[1],)
    for key, array in slot.fit(fields, shape).items():
        array[...] = arrays[key].reshape(array.shape)
    return False


def _equal(origins: Array | None, numbers: Array) -> bool:
    return origins is not None and np.array_equal(origins, numbers)


def _holds_given_arrays(result: Arrays, given: Arrays) -> bool:
    """Whether a key of the result is the very array that was given, as after `select`."""
    return any(
        result[key].__array_interface__ == given[key].__array_interface__
        for key in result.keys() & given.keys()
    )


def _consecutive(origins: Array | None, length: int) -> bool:
    """Whether each line of these row numbers counts up within one env's `length` steps."""
    if origins is None or origins.ndim != 2:
        return False
    return bool((np.diff(origins) == 1).all() and (origins[:, 1:] % length).all())


def _leaves(result: Any, given: Schema) -> tuple[Arrays, Schema, tuple[int, ...]]:
    if len(shape := tuple(getattr(result, "batch_size", ()))) not in (1, 2):
        raise SchemaError(
            "postprocess must return a TensorDict of batch size [envs, time] or [rows], not "
            f"{type(result).__name__}{f' {list(shape)}' if hasattr(result, 'batch_size') else ''}."
        )
    leaves = tensordicts.flatten(result)
    fields = {key: field_of(key, value, len(shape)) for key, value in leaves.items()}
    fields = with_agents(fields, tensordicts.groups_in(result))
    arrays = {key: to_array(value) for key, value in leaves.items()}
    for key in [key for key in arrays if key in given and given[key].item]:
        if (lengths := arrays.pop(LENGTH + key, None)) is None:
            raise missing_key(LENGTH + key, "As that key is ragged, postprocess's result", arrays)
        padded, item = arrays[key], fields.pop(key)
        rows = (padded[at][: lengths[at]].copy() for at in np.ndindex(shape))
        arrays[key] = np.fromiter(rows, object, lengths.size).reshape(shape)
        fields[key] = Field((), "ragged", item=Field(item.shape[1:], item.dtype))
        del fields[LENGTH + key]
    return arrays, fields, shape


def _are_transitions(arrays: Arrays) -> bool:
    rewarded = any(key[0] == "next" and key[-1] == "reward" for key in arrays)
    return rewarded and {name for key in arrays for name in key[:2]} >= {"observation", "action"}


def _flags(flags: Array, arrays: Arrays) -> Array:
    """It may have ended episodes, as on a lost life, or changed how they end. None goes on."""

    def marked(key: tuple[str, ...]) -> Array:
        return np.asarray(arrays[key].reshape(*flags.shape, -1).any(-1))

    if TERMINATED in arrays:
        flags = flags & ENDS | np.where(marked(TERMINATED), ENDS | TERMINATES, 0).astype(np.uint8)
    for key in arrays.keys() & {DONE, TRUNCATED}:
        flags = flags | np.where(marked(key), ENDS, 0).astype(np.uint8)
    return flags
