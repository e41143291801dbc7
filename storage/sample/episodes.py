"""Whole episodes as items."""

import weakref
from dataclasses import dataclass

import numpy as np

from headrace.storage.errors import missing_key
from headrace.storage.ring.ring import NO_IDS, Ring
from headrace.storage.sample.rings import Rings
from headrace.storage.sample.windows import Padded
from headrace.storage.schema import ENDS, IS_INIT, Array, Schema
from headrace.storage.shm.mutex import BusyError

_AT_A_TIME = 1 << 16

# For each ring, the serials of its episodes' first rows, and the serial up to which they are known.
_firsts: weakref.WeakKeyDictionary[Ring, tuple[Array, int]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class WholeEpisode(Padded):
    """A finished episode from its first step, padded or cut to `length`."""

    selective = True

    def check(self, schema: Schema) -> None:
        if IS_INIT not in schema:
            raise missing_key(IS_INIT, "boundary='episode', to tell where episodes begin,", schema)

    def can_start(self, rings: Rings, starts: Array) -> Array:
        whole = _begins(rings, starts)
        whole[whole] = rings.reach(starts[whole], rings.layout.rows).flags & ENDS
        return whole

    def candidates(self, rings: Rings, ring: Ring, wait: bool) -> Array:
        known, seen = _firsts.get(ring, (NO_IDS, 0))
        found, head = [known], ring.head
        unseen = range(max(seen, ring.tail), head, _AT_A_TIME)
        if len(unseen) > 1 and not wait:
            raise BusyError
        for first in unseen:
            serials = np.arange(first, min(first + _AT_A_TIME, head))
            found.append(serials[_begins(rings, ring.ids(serials))])
        known = np.concatenate(found) if unseen else known
        known = known[known.searchsorted(ring.tail) :]
        _firsts[ring] = known, head
        return known

    def lacking(self, size: int) -> str:
        return (
            "writers to finish an episode, which boundary='episode' needs; the "
            f"{size:,} rows hold none from its first step to its last. If first steps are "
            "evicted before their episodes end, raise capacity. Rows from extend() form episodes "
            "only as [envs, time] or with ('collector', 'traj_ids')."
        )


def _begins(rings: Rings, ids: Array) -> Array:
    if not len(ids):
        return np.empty(0, bool)
    return np.asarray(rings.column(IS_INIT, ids).reshape(len(ids), -1).any(1))
