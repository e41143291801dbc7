"""Compact observations: each distinct frame once, in a pool to which rows point.

Invariant: a frame's use count is the number of references to it from valid rows and from the
write in progress, and only a frame with none is reused. A reader therefore needs no check beyond
the ring's own. Everything here runs under the ring's write lock.

Sharing is found by comparing bytes, never assumed. Rows that share nothing are stored whole, and
the pool grows to hold them.
"""

from dataclasses import dataclass

import numpy as np

from headrace.storage.errors import CapacityError, DiskError
from headrace.storage.ring import kernels
from headrace.storage.ring.columns import Columns, NewFrames
from headrace.storage.ring.layout import Pool
from headrace.storage.ring.rows import Rows
from headrace.storage.schema import Array
from headrace.storage.shm.memory import Segment

_GROWN, _TOUCHED, _FREE = range(3)


@dataclass
class Matches:
    """The frames of a write: `codes` and `fresh` as `kernels.match_frames` gives them."""

    codes: Array
    fresh: Array
    new: NewFrames

    @property
    def shared(self) -> Array:
        shared: Array = self.codes[self.codes >= 0]
        return shared


class Frames:
    """One ring's pool for one observation key. `data` is None for a pool that can't grow."""

    def __init__(
        self, pool: Pool, capacity: int, meta: Segment, data: Segment | None, columns: Columns
    ) -> None:
        self.pool = pool
        self.refs = meta.array(pool.refs, (capacity, 2 * pool.stack), np.int32)
        self._state = meta.array(pool.state, (3,), np.int64)
        self._uses, self._free = meta.array(pool.state + 64, (2, pool.limit), np.int32)
        self._data = data
        self._columns = columns

    @property
    def grown_bytes(self) -> int:
        return int(self._state[_GROWN]) * self.pool.frame.nbytes

    @property
    def reserved(self) -> int:
        return self.pool.initial + int(self._state[_GROWN])

    @property
    def available(self) -> int:
        return self.reserved - int(self._state[_TOUCHED] - self._state[_FREE])

    def match(self, rows: Rows, select: Array, chains: Array, last_slots: Array) -> Matches:
        """Compare new rows with each other and with their chains' stored rows. Changes nothing."""
        stack = self.pool.stack
        known = np.flatnonzero(last_slots >= 0)
        last_codes = np.zeros((len(last_slots), stack), np.int64)
        last_frames = np.zeros_like(last_codes)
        last_codes[known] = self.refs[last_slots[known], stack:]
        new = self._columns.new_frames(self.pool, rows.leaves, select, last_codes[known].ravel())
        last_frames[known] = new.stored.reshape(-1, stack)
        codes = np.empty((len(select), 2 * stack), np.int64)
        fresh = np.empty(codes.size, np.int64)
        count = kernels.match_frames(
            new.current, new.following, chains, last_frames, last_codes, new.nbytes, codes, fresh
        )
        return Matches(codes, fresh[:count], new)

    def grow(self, shortfall: int) -> bool:
        """Reserve at least `shortfall` more frames. Returns whether there was room."""
        room, nbytes = self.pool.limit - self.reserved, self.pool.frame.nbytes
        if self._data is None or shortfall > room:
            return False
        count = min(room, max(shortfall, self.reserved // 128))
        try:
            self._data.reserve(self.pool.data + self.reserved * nbytes, count * nbytes)
        except (CapacityError, DiskError):
            return False
        self._state[_GROWN] += count
        return True

    def hold(self, matches: Matches) -> None:
        """Keep the stored frames that new rows share, though their old rows may be evicted."""
        np.add.at(self._uses, matches.shared, np.int32(1))

    def release(self, slots: Array) -> None:
        """Drop the references of evicted rows."""
        numbers = self.refs[slots].ravel()
        np.subtract.at(self._uses, numbers, np.int32(1))
        freed = np.unique(numbers[self._uses[numbers] == 0])
        count = int(self._state[_FREE])
        self._free[count : count + len(freed)] = freed
        self._state[_FREE] += len(freed)

    def write(self, matches: Matches, slots: Array) -> None:
        """Copy the new frames into free places, and point the rows at theirs."""
        free, touched = int(self._state[_FREE]), int(self._state[_TOUCHED])
        reused = min(free, len(matches.fresh))
        untouched = np.arange(touched, touched + len(matches.fresh) - reused)
        numbers = np.concatenate([self._free[free - reused : free], untouched])
        self._state[_FREE] -= reused
        self._state[_TOUCHED] += len(untouched)
        self._columns.write_frames(self.pool, matches.new, matches.fresh, numbers)
        codes, new = matches.codes, matches.codes < 0
        codes[new] = numbers[-1 - codes[new]]
        np.add.at(self._uses, codes[new], np.int32(1))
        self.refs[slots] = codes

    def rebuild(self, slots: Array) -> None:
        """Recount from the valid rows, after a writer died or the ring was cleared."""
        touched = int(self._state[_TOUCHED])
        self._uses[:touched] = np.bincount(self.refs[slots].ravel(), minlength=touched)
        free = np.flatnonzero(self._uses[:touched] == 0)
        self._free[: len(free)] = free
        self._state[_FREE] = len(free)
