"""Keeping rows whose `policy_version` is too old out of batches. A queue drops its own.

Invariant: each row of an item is checked against the oldest allowed version, before and after it
is copied. The rest is for speed. Each process lists the fresh rows, so that built-in samplers draw
from those alone, and stale rows lose their priority. A row is listed once and removed once.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from headrace.storage.ids import NO_IDS
from headrace.storage.ring.ring import Ring
from headrace.storage.sample.batch import Batch
from headrace.storage.sample.rings import Rings
from headrace.storage.sample.samplers import (
    Recent,
    Sampler,
    ShardView,
    Uniform,
    WithoutReplacement,
)
from headrace.storage.sample.windows import Window
from headrace.storage.schema import POLICY_VERSION, Array
from headrace.storage.threads import may_block

_AT_A_TIME = 1 << 17  # Rows whose versions are read in one go, which a loop has time for.
_EXEMPT = np.iinfo(np.int64).max  # Stands for a version of -1, which never gets too old.


class _SerialList:
    """Ascending serials. Adding at the end and removing near the start cost only what they move."""

    def __init__(self) -> None:
        self.values = self._room = NO_IDS
        self._end = 0

    def append(self, serials: Array) -> None:
        count = len(self.values) + len(serials)
        if self._end + len(serials) > len(self._room):
            self._room, self._end = np.empty(2 * count, np.int64), len(self.values)
            self._room[: self._end] = self.values
        self._room[self._end : self._end + len(serials)] = serials
        self._end += len(serials)
        self.values = self._room[self._end - count : self._end]

    def replace_first(self, count: int, kept: Array = NO_IDS) -> None:
        """Keep only `kept` of the first `count` serials."""
        self.values[count - len(kept) : count] = kept
        self.values = self.values[count - len(kept) :]


class _FreshRows:
    """One ring's rows that aren't stale: those with a version, and the exempt ones."""

    def __init__(self, rings: Rings, ring: Ring) -> None:
        self._rings, self._ring = rings, ring
        self._begin()

    def _begin(self) -> None:
        self.versioned, self.exempt = _SerialList(), _SerialList()
        self._newest_with: dict[int, int] = {}  # The last serial of each listed version.
        self._seen = self._oldest = 0

    def update(self, oldest: int) -> None:
        """Follow the ring's writes and evictions, and the oldest allowed version."""
        if oldest < self._oldest:  # A restore has taken the versions back.
            self._begin()
        head, tail = self._ring.head, self._ring.tail
        for listed in (self.versioned, self.exempt):
            if len(listed.values) and listed.values[0] < tail:
                listed.replace_first(int(listed.values.searchsorted(tail)))
        if oldest > self._oldest or len(self._newest_with) > 2 * len(self.versioned.values):
            self._expire(oldest, tail)
        unseen = range(max(self._seen, tail), head, _AT_A_TIME)
        if len(unseen) > 1:
            may_block()
        for first in unseen:
            self._add(np.arange(first, min(first + _AT_A_TIME, head)))

    def _expire(self, oldest: int, tail: int) -> None:
        newest_with, values = self._newest_with, self.versioned.values
        last = max((newest_with[v] for v in newest_with if v < oldest), default=-1)
        if (count := int(values.searchsorted(last, "right"))) > _AT_A_TIME:
            may_block()
        if count:
            fresh = self._judged(values[:count], oldest) >= oldest
            self.versioned.replace_first(count, values[:count][fresh])
        self._newest_with = {v: s for v, s in newest_with.items() if v >= oldest and s >= tail}
        self._oldest = oldest

    def _add(self, serials: Array) -> None:
        versions = self._judged(serials, self._oldest)
        fresh = (versions >= self._oldest) & (versions != _EXEMPT)
        self.versioned.append(serials[fresh])
        self.exempt.append(serials[versions == _EXEMPT])
        distinct, places = np.unique(versions[fresh][::-1], return_index=True)
        lasts = serials[fresh][::-1][places]
        self._newest_with.update(zip(distinct.tolist(), lasts.tolist(), strict=True))
        self._seen = int(serials[-1]) + 1

    def _judged(self, serials: Array, oldest: int) -> Array:
        """These rows' versions. With priorities, just the fresh ones can be drawn afterwards."""
        ids = self._ring.ids(serials)
        versions = _versions(self._rings, ids)
        if priorities := self._rings.priorities.get(self._ring.shard):
            priorities.set_drawable(serials, versions >= oldest)
        return versions


def _versions(rings: Rings, ids: Array) -> Array:
    versions = rings.column(POLICY_VERSION, ids).reshape(ids.shape).astype(np.int64, copy=False)
    return np.where((versions < 0) | (ids < 0), _EXEMPT, versions)


class Staleness:
    """The bound on one machine's rings. `oldest` gives the oldest version that is allowed now."""

    def __init__(self, rings: Rings, oldest: Callable[[], int]) -> None:
        self.oldest, self._rings = oldest, rings
        self._fresh = {shard: _FreshRows(rings, ring) for shard, ring in rings.by_shard.items()}
        self._updating = threading.Lock()

    def update(self) -> None:
        """Bring the lists up to date. Call this before a draw, with no ring locked."""
        if self._updating.locked():
            may_block()
        with self._updating:
            oldest = self.oldest()
            for fresh in self._fresh.values():
                fresh.update(oldest)

    def serials(self, shard: int) -> tuple[Array, Array]:
        """A shard's fresh rows, as two ascending lists."""
        return self._fresh[shard].versioned.values, self._fresh[shard].exempt.values

    def sampler(self, sampler: Sampler) -> Sampler:
        """One with the same odds among the fresh rows, which draws no others if that can be."""
        if type(sampler) in (Uniform, WithoutReplacement, Recent):
            return _UniformOverFresh(self, sampler if isinstance(sampler, Recent) else None)
        return sampler

    def window(self, window: Window) -> Window:
        """The same, for which only an item of fresh rows will do."""
        return _FreshWindow(window.length, window.cross, inner=window, staleness=self)

    def versions(self, window: Window, anchors: Array) -> Array:
        """The oldest version in each of these items."""
        if not len(anchors):
            return NO_IDS
        versions = _versions(self._rings, window.rows(self._rings, anchors))
        oldest: Array = versions.reshape(len(anchors), -1).min(1)
        return oldest

    def checked(self, window: Window, batch: Batch) -> Batch:
        """A batch that was just copied, less its stale items, with its oldest version noted."""
        versions = self.versions(window, batch.ids)
        fresh = (versions >= self.oldest()) & self._rings.valid(batch.ids)[0]
        batch = batch if fresh.all() else batch.select(fresh.nonzero()[0])
        batch.version = int(versions[fresh].min(initial=_EXEMPT))
        return batch


class _UniformOverFresh(Sampler):
    """Each fresh row is as likely. With `recent`, only those that it counts as the newest."""

    def __init__(self, staleness: Staleness, recent: Recent | None) -> None:
        self._staleness, self._recent = staleness, recent

    def _lists(self, shard: ShardView) -> list[Array]:
        rows = self._recent.newest(shard) if self._recent else shard.rows
        lists = self._staleness.serials(shard.index)
        return [each[slice(*each.searchsorted((rows.start, rows.stop)))] for each in lists]

    def mass(self, shard: ShardView) -> float:
        return sum(map(len, self._lists(shard)))

    def draw(self, shard: ShardView, count: int, random: np.random.Generator) -> Array:
        first, second = self._lists(shard)
        if not (total := len(first) + len(second)):  # Another thread has just updated the lists.
            return np.full(count, shard.rows.start)
        places = random.integers(total, size=count)
        in_first = places < len(first)
        drawn = np.concatenate([first[places[in_first]], second[places[~in_first] - len(first)]])
        held: Array = np.maximum(drawn, shard.rows.start)  # That thread may move evicted ones up.
        return held

    def masses(self, shard: ShardView, rows: Array) -> Array:
        return self._recent.masses(shard, rows) if self._recent else np.ones(len(rows))


@dataclass(frozen=True, kw_only=True)
class _FreshWindow(Window):
    """What the rejection sampler needs of `inner`, with stale items rejected too."""

    inner: Window
    staleness: Staleness
    selective = True

    @property
    def narrows(self) -> bool:  # type: ignore[override]
        return self.inner.narrows

    def can_start(self, rings: Rings, anchors: Array) -> Array:
        usable = self.inner.can_start(rings, anchors)
        versions = self.staleness.versions(self.inner, anchors[usable])
        usable[usable] = versions >= self.staleness.oldest()
        return usable

    def candidates(self, rings: Rings, ring: Ring) -> range | Array:
        candidates, fresh = self.inner.candidates(rings, ring), self.staleness.serials(ring.shard)
        return candidates if len(candidates) <= sum(map(len, fresh)) else np.concatenate(fresh)

    def narrow(self, rings: Rings, *, build: bool = False) -> Rings:
        return self.inner.narrow(rings, build=build)

    def displaced(self, rings: Rings) -> int:
        return self.inner.displaced(rings)
