"""Keeping the rows that a save has yet to copy from eviction."""

import time

import numpy as np

from headrace.storage.ring.ring import Extension, Ring, Status
from headrace.storage.schema import Array
from headrace.storage.shm.mutex import BusyError

_LEASE_NS = 30 * 10**9
_OLDEST, _EXPIRY = range(2)


class Pins(Extension):
    """The pinned rows of one save at a time. The pins expire unless the save renews them."""

    def __init__(self, ring: Ring) -> None:
        super().__init__(ring)
        self._words = ring.meta.array(ring.layout.pins, (2,), np.int64).data

    def pin(self) -> tuple[range | Array, Status]:
        """Keep the present rows from eviction. Returns their serials, and the status then."""
        ring = self.ring
        with ring.locked():
            self.check(0, ring.head + 1)
            self.release(ring.tail)
            return ring.held(), ring.status()

    def release(self, before: int | None = None) -> None:
        """Unpin the rows before a serial, which renews the lease on the rest. None unpins all."""
        self._words[_OLDEST] = before or 0
        self._words[_EXPIRY] = 0 if before is None else time.monotonic_ns() + _LEASE_NS

    def evictable(self, tail: int) -> int:
        """How far toward `tail` the ring may evict."""
        oldest = self._words[_OLDEST]
        return oldest if tail > oldest and time.monotonic_ns() < self._words[_EXPIRY] else tail

    def check(self, count: int, tail: int) -> None:
        if self._words[_EXPIRY] and self.evictable(tail) < tail:
            raise BusyError(f"a save to copy the oldest rows of shard {self.ring.shard}.")
