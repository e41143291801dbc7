"""The rings on this machine, as samplers and windows read them."""

import copy
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from headrace.storage.columns.gather import Gathers
from headrace.storage.ring import kernels
from headrace.storage.ring.layout import Layout
from headrace.storage.ring.priorities import Priorities
from headrace.storage.ring.ring import Ring, address_table
from headrace.storage.sample.batch import on_host
from headrace.storage.schema import Array, Key


class Reached(NamedTuple):
    """Where walks along the links ended: after how many hops, at which ids, with which flags."""

    hops: Array
    ids: Array
    flags: Array


class StepsAround(NamedTuple):
    """The rows around each anchor, with a column for each step.

    Attributes:
        ids: A step outside the episode has the id of its first or last row.
        is_pad: Which steps are outside.
        oldest: The oldest row on the way to them, or -1 if one was evicted meanwhile.
        stops: For each anchor, the kernels' MISSING and UNLINKED.
    """

    ids: Array
    is_pad: Array
    oldest: Array
    stops: Array


class Rings:
    """Nothing here takes a lock, so check with `valid` afterwards that the rows were still there.

    Attributes:
        by_shard: The rings, in shard order.
        priorities: Their priorities, by shard, if they have any.
        trees: The trees that draws by priority go through, by shard.
        addresses: The table of addresses that the kernels take.
    """

    def __init__(self, layout: Layout, rings: Mapping[int, Ring]) -> None:
        self.layout, self.shift = layout, layout.spec.ids.shift
        self.by_shard = dict(sorted(rings.items()))
        prioritized = self.by_shard if layout.spec.alpha is not None else {}
        self.priorities = {shard: Priorities.of(ring) for shard, ring in prioritized.items()}
        self.trees = {shard: priorities.tree for shard, priorities in self.priorities.items()}
        self.addresses = address_table(layout, self.by_shard)
        for shard, tree in self.trees.items():
            self.addresses[shard] = tree.addresses
        self.gathers = Gathers(layout, self.by_shard)
        self._narrowed: dict[tuple[int, ...], Self] = {}

    def narrowed(self, length: int, cross: bool) -> Self:
        """The same, with each ring's index of starts as its tree if that covers such sequences."""
        indexed = {
            shard: priorities.starts.tree
            for shard, priorities in self.priorities.items()
            if priorities.starts.covers(length, cross)
        }
        if not indexed:
            return self
        if (shards := tuple(indexed)) not in self._narrowed:
            view = copy.copy(self)
            view.trees, view.addresses = self.trees | indexed, self.addresses.copy()
            view._narrowed = {}
            for shard, tree in indexed.items():
                view.addresses[shard] = tree.addresses
            self._narrowed = {shards: view}
        return self._narrowed[shards]

    def valid(self, ids: Array) -> tuple[Array, int]:
        """Which of the rows are still there, and how many are not."""
        valid = np.empty(len(ids), bool)
        return valid, kernels.mark_valid(self.addresses, self.shift, ids, valid)

    def follow(self, starts: Array, length: int, *, cross: bool = False) -> tuple[Array, Array]:
        """`length` linked ids from each start, -1 past the last, and the last one's flags."""
        windows, flags = np.empty((len(starts), length), np.int64), np.zeros(len(starts), np.uint8)
        kernels.follow(self.addresses, self.shift, starts, cross, windows, flags)
        return windows, flags

    def around(self, anchors: Array, steps: Array) -> StepsAround:
        """The rows at these steps from each anchor. They rise, and the last is at least 0."""
        ids = np.empty((len(anchors), len(steps)), np.int64)
        found = StepsAround(
            ids, np.empty(ids.shape, bool), np.empty_like(anchors), np.empty(len(anchors), np.uint8)
        )
        kernels.around(self.addresses, self.shift, anchors, steps, *found)
        return found

    def reach(self, starts: Array, most: Array | int, *, cross: bool = False) -> Reached:
        """Follow up to `most` links from each start, without noting the rows on the way."""
        hops, ids = np.empty(len(starts), np.int64), np.empty(len(starts), np.int64)
        hops[...], flags = most, np.empty(len(starts), np.uint8)
        kernels.reach(self.addresses, self.shift, starts, cross, hops, ids, flags)
        return Reached(hops, ids, flags)

    def column(self, key: Key, ids: Array) -> Array:
        """One key's values, on the host."""
        return on_host(self.gathers.to(None)(ids, (key,))[key])
