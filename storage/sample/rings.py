"""The rings on this machine, as samplers and windows read them."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

import numpy as np

from headrace.storage.errors import missing_key
from headrace.storage.ring import kernels
from headrace.storage.ring.layout import Layout
from headrace.storage.ring.priorities import Tree
from headrace.storage.ring.ring import Ring, serials_of
from headrace.storage.sample.gathers import Gathers
from headrace.storage.sample.items import on_host
from headrace.storage.schema import Array, Key, as_key
from headrace.storage.shm.mutex import BusyError

T = TypeVar("T")

_TRIES = 3  # Copies that rewrites may overtake before the reader takes the locks.


class Reached(NamedTuple):
    """Where walks along the links ended: after how many hops, at which ids, with which flags."""

    hops: Array
    ids: Array
    flags: Array


class Rings:
    """Nothing here takes a lock, so check with `valid` afterwards that the rows were still there.

    Attributes:
        by_shard: The rings, in shard order.
        trees: Their priority trees, by shard, if they have any.
        table: Their addresses, as the kernels take them.
    """

    def __init__(self, layout: Layout, rings: Mapping[int, Ring]) -> None:
        self.layout, self.shift = layout, layout.spec.shift
        self.by_shard = dict(sorted(rings.items()))
        self._use({shard: ring.tree for shard, ring in self.by_shard.items() if ring.tree})
        self.gathers = Gathers(layout, self.by_shard, self.table)
        self._narrowed: dict[tuple[int, ...], Self] = {}

    def _use(self, trees: dict[int, Tree]) -> None:
        self.trees = trees
        self.table = np.zeros((self.layout.spec.shards, kernels.COLUMNS), np.int64)
        for shard, ring in self.by_shard.items():
            self.table[shard] = (trees[shard] if trees else ring).addresses

    def narrowed(self, length: int, cross: bool) -> Self:
        """The same, with each ring's index of starts as its tree if that covers such sequences."""
        indexed = {
            shard: ring.starts.tree
            for shard, ring in self.by_shard.items()
            if ring.starts and ring.starts.covers(length, cross)
        }
        if not indexed:
            return self
        if (shards := tuple(indexed)) not in self._narrowed:
            view = copy.copy(self)
            view._narrowed = {}
            view._use(self.trees | indexed)
            self._narrowed = {shards: view}
        return self._narrowed[shards]

    def views(self) -> list["ShardView"]:
        """Each shard as it is now."""
        views = []
        for shard, ring in self.by_shard.items():
            head = ring.head
            rows = range(min(ring.tail, head), head)
            views.append(ShardView(shard, self.layout.spec.shards, ring.capacity, rows, self))
        return views

    def valid(self, ids: Array) -> tuple[Array, int]:
        """Which of the rows are still there, and how many are not."""
        valid = np.empty(len(ids), bool)
        return valid, kernels.mark_valid(self.table, self.shift, ids, valid)

    def follow(self, starts: Array, length: int, *, cross: bool = False) -> tuple[Array, Array]:
        """`length` linked ids from each start, -1 past the last, and the last one's flags."""
        windows, flags = np.empty((len(starts), length), np.int64), np.zeros(len(starts), np.uint8)
        kernels.follow(self.table, self.shift, starts, cross, windows, flags)
        return windows, flags

    def reach(self, starts: Array, most: Array | int, *, cross: bool = False) -> Reached:
        """Follow up to `most` links from each start, without noting the rows on the way."""
        hops, ids = np.empty(len(starts), np.int64), np.empty(len(starts), np.int64)
        hops[...], flags = most, np.empty(len(starts), np.uint8)
        kernels.reach(self.table, self.shift, starts, cross, hops, ids, flags)
        return Reached(hops, ids, flags)

    def column(self, key: Key, ids: Array) -> Array:
        """One key's values, on the host."""
        return on_host(self.gathers.to(None)(ids, (key,))[key])

    def unchanged(self, copy_rows: Callable[[], T], *, wait: bool) -> T:
        """The result of a copy during which no row was rewritten."""
        for _ in range(_TRIES):
            if (before := kernels.versions(self.table)) >= 0:
                result = copy_rows()
                if kernels.versions(self.table) == before:
                    return result
        if not wait:
            raise BusyError
        with self.locked():
            return copy_rows()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep writers out."""
        with contextlib.ExitStack() as stack:
            for ring in self.by_shard.values():  # Always in shard order, so no two deadlock.
                stack.enter_context(ring.locked())
            yield


@dataclass(frozen=True)
class ShardView:
    """One shard at one moment, as a `Sampler` sees it.

    Attributes:
        index: The shard's number.
        shards: How many shards the buffer has.
        capacity: The rows that this one can hold.
        rows: The numbers of the rows that it holds, oldest first. No number is used twice.
    """

    index: int
    shards: int
    capacity: int
    rows: range
    rings: Rings

    def read(self, key: str | tuple[str, ...], rows: range | Array | None = None) -> Array:
        """A copy of one key's values in the rows with these numbers, by default in all."""
        name, rows = as_key("read()", key), self.rows if rows is None else rows
        if name not in (schema := self.rings.layout.schema):
            raise missing_key(name, "The sampler", schema)
        numbers = serials_of(rows)
        if not len(numbers):
            return np.empty((0, *schema[name].shape), schema[name].numpy)
        return self.rings.column(name, self.ids(np.asarray(numbers, np.int64)))

    def ids(self, rows: Array) -> Array:
        """What a batch's `index` holds for the rows with these numbers."""
        return rows << self.rings.shift | self.index
