"""Running a user's `postprocess` on a rollout, and putting the result in a queue slot."""

from collections.abc import Callable
from typing import Any

import torch

from headrace.actors.collect.rollout import FLAGS, STEP, fill_time_major
from headrace.actors.options import Context, call
from headrace.actors.transport.queue import Slot
from headrace.storage.errors import SchemaError
from headrace.storage.schema import DONE, TERMINATED, Arrays, Schema
from headrace.storage.tensors import tensordicts
from headrace.storage.tensors.arrays import field_of, to_array


def postprocess(
    function: Callable[..., Any], context: Context, block: Arrays, schema: Schema, slot: Slot
) -> bool:
    """Returns whether the result is still `[envs, time]`, and so went in as `[time, envs]`."""
    flags, steps = block.pop(FLAGS), block.pop(STEP)
    with torch.no_grad():
        data = tensordicts.from_arrays(block, {key: schema[key] for key in block}, flags.shape)
        result = call(function, context, data)
    if len(shape := tuple(getattr(result, "batch_size", ()))) not in (1, 2):
        raise SchemaError(
            "postprocess must return a TensorDict of batch size [envs, time] or [rows], not "
            f"{type(result).__name__}{f' {list(shape)}' if hasattr(result, 'batch_size') else ''}."
        )
    leaves = tensordicts.flatten(result)
    fields = {key: field_of(key, value, len(shape)) for key, value in leaves.items()}
    arrays = {key: to_array(value) for key, value in leaves.items()}
    if shape != flags.shape:
        for key, array in slot.fit(fields, shape).items():
            array[...] = arrays[key]
        return False
    if DONE in arrays and TERMINATED in arrays:  # It may have ended episodes, as on a lost life.
        done, terminated = (arrays[key].reshape(*shape, -1).any(-1) for key in (DONE, TERMINATED))
        flags = flags & 1 | done | terminated * 3
    hidden = {FLAGS: flags, STEP: steps}
    fill_time_major(slot, arrays | hidden, fields | {key: schema[key] for key in hidden})
    return True
