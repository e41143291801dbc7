"""The order of rows for sampling without replacement, in constant memory."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence

import numpy as np

from headrace.storage.ids import RowIds
from headrace.storage.ring.ring import Status
from headrace.storage.schema import Array

_BLOCK = 16384  # Places of the order that are worked out at a time.


class Epochs:
    """One caller's place in its epoch.

    An epoch's order is a keyed permutation of its rows: a Feistel network over the next even power
    of two, whose values beyond the last row are skipped. A `listed` epoch is given its rows.
    """

    def __init__(
        self,
        ids: RowIds,
        seed: int,
        statuses: Callable[[], Sequence[Status]],
        *,
        listed: bool = False,
    ) -> None:
        self.number = 0
        self._ids, self._listed = ids, listed
        self._random = np.random.default_rng(seed)
        self._statuses = statuses
        self._lock = threading.Lock()
        self._ready = np.empty(0, np.int64)
        self._withheld: list[Array] = []
        self._returned: deque[Array] = deque()
        self._place = self._half_bits = 0
        self._heads = self._ends = np.zeros(1, np.int64)

    def take(self, count: int, absent: Collection[int] = ()) -> Array:
        """Up to `count` ids, all of one epoch. Some may have been evicted since.

        The rows of `absent` shards keep their turn, and the epoch lasts until they have had it.
        """
        with self._lock:
            while self._returned:
                self._ready = np.append(self._returned.popleft(), self._ready)
            if self._withheld:
                withheld = np.concatenate(self._withheld)
                self._ready, self._withheld = np.append(self._held(withheld), self._ready), []
            while True:
                if absent:
                    away = np.isin(self._ids.shards(self._ready), list(absent))
                    self._withheld += [self._ready[away]] if away.any() else []
                    self._ready = self._ready[~away]
                if len(self._ready):
                    break
                if self._over() and (self._withheld or not self._begin()):
                    break
                self._ready = self._next_block()
            ids, self._ready = self._ready[:count], self._ready[count:]
            return ids

    def begin_with(self, ids: Array) -> bool:
        """Begin a listed epoch of these rows, if this one is over. Returns whether any is left."""
        with self._lock:
            if not (len(self._ready) or self._returned or self._withheld):
                self._ready, self.number = self._random.permutation(ids), self.number + 1
            return bool(len(self._ready) or self._returned)

    def give_back(self, ids: Array) -> None:
        """Return ids that the caller never got, so that they come next.

        It takes no lock, as the garbage collector may call it from inside `take`.
        """
        if len(ids):
            self._returned.append(ids)

    def _over(self) -> bool:
        if self._listed or not self.number or self._place >= 1 << 2 * self._half_bits:
            return True
        return all(s.tail >= h for s, h in zip(self._statuses(), self._heads, strict=True))

    def _begin(self) -> bool:
        statuses = self._statuses()
        sizes = np.array([max(0, s.head - s.tail) if s.size else 0 for s in statuses], np.int64)
        if self._listed or not sizes.any():
            return False
        self._heads = np.array([status.head for status in statuses], np.int64)
        self._ends = sizes.cumsum()
        # Small networks permute poorly, so even a few rows get 256 places.
        self._half_bits = max(4, (int(self._ends[-1] - 1).bit_length() + 1) // 2)
        self._round_keys = self._random.integers(1 << 63, size=6, dtype=np.uint64)
        self._place = 0
        self.number += 1
        return True

    def _next_block(self) -> Array:
        bits = self._half_bits
        end = min(self._place + _BLOCK, 1 << 2 * bits)
        left, right = np.divmod(np.arange(self._place, end, dtype=np.uint64), 1 << bits)
        self._place = end
        for key in self._round_keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> 32) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ mixed >> 64 - bits
        places = (left << bits | right).astype(np.int64)
        places = places[places < self._ends[-1]]
        shards = self._ends.searchsorted(places, "right")
        serials = places - self._ends[shards] + self._heads[shards]
        return self._held(self._ids.of(serials, shards))

    def _held(self, ids: Array) -> Array:
        tails = np.array([status.tail for status in self._statuses()], np.int64)
        held: Array = ids[self._ids.serials(ids) >= tails[self._ids.shards(ids)]]
        return held
