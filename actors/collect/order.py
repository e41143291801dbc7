"""Seeing whether `postprocess` moved rows, as neighbours in its result count as consecutive steps.

Rows are told apart by their observations, and by their episode ids. Either is evidence only if
every row of the result still has a value that was given.
"""

import enum
from collections import Counter
from itertools import pairwise

import numpy as np

from headrace.storage.schema import TRAJ_IDS, Array, Arrays, Key

_SAMPLED = 256  # Numbers of a key that stand for a row. Copying whole images would cost too much.


class Order(enum.Enum):
    UNKNOWN = "no row is seen to have moved"
    MOVED = "rows have moved, but neighbours are still consecutive steps"
    BROKEN = "some neighbours aren't consecutive steps"


class Witness:
    """Made before `postprocess` runs, which may change the `[envs, time]` block in place."""

    def __init__(self, block: Arrays) -> None:
        self._given = {
            key: _sample(array).copy()
            for key, array in block.items()
            if key == TRAJ_IDS or "observation" in key
        }

    def order_of(self, result: Arrays, shape: tuple[int, ...]) -> Order:
        found = {
            key: sample
            for key, given in self._given.items()
            if key in result and 0 not in shape
            if (sample := _sample(result[key])).shape[2] == given.shape[2]
        }
        observations = [key for key in found if key != TRAJ_IDS]
        orders = [self._order(keys, found) for keys in (observations, found.keys() & {TRAJ_IDS})]
        return next((o for o in (Order.BROKEN, Order.MOVED) if o in orders), Order.UNKNOWN)

    def _order(self, keys: list[Key] | set[Key], found: Arrays) -> Order:
        if all(np.array_equal(self._given[key], found[key], equal_nan=True) for key in keys):
            return Order.UNKNOWN
        before, after = (_lines([rows[key] for key in keys]) for rows in (self._given, found))
        given, kept = (Counter(row for line in lines for row in line) for lines in (before, after))
        if not kept.keys() <= given.keys():
            return Order.UNKNOWN
        # Among few distinct observations, a changed one may well equal another row's.
        if TRAJ_IDS not in keys and 2 * len(given) < given.total() and kept != given:
            return Order.UNKNOWN
        neighbours = {pair for line in before for pair in pairwise(line)}
        intact = all(pair in neighbours for line in after for pair in pairwise(line))
        return Order.MOVED if intact else Order.BROKEN


def _sample(array: Array) -> Array:
    flat = array.reshape(*array.shape[:2], -1)
    return flat[..., :: flat.shape[2] // _SAMPLED | 1]


def _lines(samples: list[Array]) -> list[list[bytes]]:
    """Each row of each env as one value."""
    rows = np.concatenate([np.ascontiguousarray(a).view(np.uint8) for a in samples], 2)
    return [[row.tobytes() for row in line] for line in rows]
