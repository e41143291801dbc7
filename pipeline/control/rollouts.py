"""Collectors' queue slots as the TensorDicts that `rollouts()` hands out."""

import itertools
from typing import Any

import numpy as np
from tensordict import LazyStackedTensorDict

from headrace.actors.collect.rollout import HIDDEN
from headrace.actors.transport.queue import Slot
from headrace.storage import tensordicts
from headrace.storage.errors import SchemaError
from headrace.storage.schema import Arrays, Schema
from headrace.storage.threads import QUICK_BYTES


def _by_env(item: Slot) -> tuple[Arrays, Schema, tuple[int, ...]]:
    """Views of a slot with envs first, as users see it."""
    schema = {key: field for key, field in item.schema.items() if key not in HIDDEN}
    if not item.note.time_major:
        return item.arrays, schema, item.shape
    return {key: item.arrays[key].swapaxes(0, 1) for key in schema}, schema, item.shape[::-1]


def _nested(arrays: Arrays, schema: Schema, shape: tuple[int, ...]) -> Any:
    return tensordicts.from_arrays(arrays, schema, shape)


def quick(items: list[Slot], lazy: bool) -> bool:
    """Whether their rollout may be made on an event loop. Lending a slot again copies nothing."""
    new = [item for item in items if not lazy or item.cache is None]
    return sum([array.nbytes for item in new for array in item.arrays.values()]) <= QUICK_BYTES


def copied(items: list[Slot]) -> Any:
    blocks, schemas, shapes = zip(*map(_by_env, items), strict=True)
    for schema, shape in zip(schemas[1:], shapes[1:], strict=True):
        if schema != schemas[0] or shape[1:] != shapes[0][1:]:
            raise SchemaError(
                "The collectors' rollouts differ in keys or shapes, so can't be joined."
            )
    shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
    arrays = {key: np.empty(shape + field.shape, field.numpy) for key, field in schemas[0].items()}
    for key, array in arrays.items():
        np.concatenate([block[key] for block in blocks], out=array)
    return _nested(arrays, schemas[0], shape)


def lent(items: list[Slot]) -> Any:
    """A lazy stack over the slots' own memory: of steps, or of envs for several collectors."""
    stack_dim = int(len(items) == 1 and len(items[0].shape) == 2)
    for item in items:
        if item.cache is None:  # Once a slot: building one takes longer than copying would.
            arrays, schema, shape = _by_env(item)
            arrays = {key: np.require(arrays[key], requirements="W") for key in schema}
            members = _nested(arrays, schema, shape).unbind(stack_dim)
            item.cache = LazyStackedTensorDict(*members, stack_dim=stack_dim).lock_()
    if len(items) == 1:
        return items[0].cache
    return LazyStackedTensorDict(*itertools.chain(*(item.cache.tensordicts for item in items)))
