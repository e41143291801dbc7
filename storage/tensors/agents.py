"""Giving a group of agents its axis: in TorchRL's layout, it is part of the group's batch size.

Rows are stored as flat keys, so a group is known by them: it has an action, and a reward or a mask.
"""

from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

from headrace.storage.schema import Key

if TYPE_CHECKING:
    from tensordict import TensorDictBase

T = TypeVar("T", bound="TensorDictBase")


def with_agent_axes(data: T, keys: tuple[Key, ...]) -> T:
    """`data`, whose leaves are `keys`, after setting the batch size of each group in it."""
    for name in _groups(keys):
        levels = [data[at] for at in (name, ("next", name)) if at in data.keys(True)]
        shapes = {leaf.shape[: data.ndim + 1] for at in levels for leaf in at.values(True, True)}
        if len(shapes) == 1 and len(shape := shapes.pop()) > data.ndim:
            for level in levels:
                level.batch_size = shape
    return data


@lru_cache(64)
def _groups(keys: tuple[Key, ...]) -> list[str]:
    acting = dict.fromkeys(key[0] for key in keys if key[1:2] == ("action",))
    return [name for name in acting if {(name, "mask"), ("next", name, "reward")} & {*keys}]
