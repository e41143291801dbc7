"""The rate limit, and the running totals that it is kept with. Nothing else changes them.

The *balance* is `samples_per_insert` times the rows charged, less the rows sampled. Writers wait
while it is above one batch, and learners while it is below minus one write's worth.

Invariant: the two never both wait, whatever the sizes, as no balance is both above and below zero.
A learner that waits for rows instead, as for a whole sequence, waives the limit for one write at a
time.

Each machine adds to its own totals, atomically, and sees the others' a moment late.
"""

import math
from collections.abc import Sequence

import numpy as np

from headrace.storage.ring import kernels
from headrace.storage.schema import Array
from headrace.storage.shm.memory import Segment
from headrace.storage.shm.notifier import Notifier

NBYTES = 128
_ADMITTED, _CHARGED, _SAMPLED, _FORGIVEN, _WAIVERS, _WAIVERS_USED = range(6)  # Totals.
_WRITE, _BATCH = 6, 7  # The latest sizes.
_ASSUMED_BATCH = 256  # Until a learner has had one.


def combined(totals: Sequence[Array]) -> Array:
    """The totals of several machines as one."""
    stacked = np.array([np.zeros(8, np.int64), *totals])
    return np.concatenate([stacked[:, :_WRITE].sum(0), stacked[:, _WRITE:].max(0)])


class RateLimiter:
    """A learner calls `reserve`, draws, and then `commit` or `give_back`.

    Attributes:
        own: This machine's totals.
        others: Those of all other machines together.
    """

    def __init__(
        self, segment: Segment, offset: int, notifier: Notifier, ratio: float | None, min_size: int
    ) -> None:
        self.own, self.others = segment.array(offset, (2, 8), np.int64)
        self._own: memoryview = self.own.data
        self._others: memoryview = self.others.data
        self._address = segment.address + offset
        self._notifier, self._ratio, self._min_size = notifier, ratio, min_size

    def _total(self, entry: int) -> int:
        return self._own[entry] + self._others[entry]

    def _add(self, entry: int, amount: int) -> int:
        before: int = kernels.add(self._address + 8 * entry, amount)
        return before + self._others[entry]

    @property
    def sampled(self) -> int:
        return self._total(_SAMPLED)

    @property
    def balance(self) -> float:
        if self._ratio is None:
            return 0.0
        return self._ratio * self._total(_CHARGED) - self.sampled - self._total(_FORGIVEN)

    @property
    def sizes(self) -> tuple[int, int]:
        """The rows of the latest write that counted, and of the latest batch."""
        own, others = self._own, self._others
        return max(own[_WRITE], others[_WRITE]), max(own[_BATCH], others[_BATCH])

    @property
    def _waived(self) -> bool:
        return self._total(_WAIVERS) > self._total(_WAIVERS_USED)

    def may_write(self) -> bool:
        if self._ratio is None:
            return True
        return self.balance <= (self.sizes[1] or _ASSUMED_BATCH) or self._waived

    def inserted(self, rows: int, *, counted: bool) -> None:
        """Note a write. Rows up to `min_size` are free."""
        charged = rows - max(0, self._min_size - self._add(_ADMITTED, rows))
        if counted and self._ratio is None:
            self._own[_WRITE] = rows
        elif counted and charged > 0:
            if self._waived:
                self._add(_WAIVERS_USED, 1)
            else:
                self._own[_WRITE] = charged
                self._add(_CHARGED, charged)
        self._notifier.notify()

    def may_sample(self) -> bool:
        if self._ratio is None:
            return True
        return self.balance >= -self._ratio * self.sizes[0]

    def announce(self, write: int | None, batch: int | None) -> None:
        """Tell the other side the size of a write or a batch that is yet to come."""
        self._own[_WRITE], self._own[_BATCH] = (
            write or self._own[_WRITE],
            batch or self._own[_BATCH],
        )

    def reserve(self, rows: int) -> None:
        """Count rows as sampled before they are drawn, so that other learners see them."""
        kernels.add(self._address + 8 * _SAMPLED, rows)

    def commit(self, rows: int) -> None:
        """The reserved rows have made a batch."""
        self._own[_BATCH] = rows
        if self._ratio is not None and self.may_write():
            self._notifier.notify()

    def give_back(self, rows: int) -> None:
        """The reserved rows never reached their learner."""
        self.reserve(-rows)

    def waive(self) -> bool:
        """Let one write in for free, if writers wait. Returns whether they did."""
        if self.may_write():
            return False
        self._add(_WAIVERS, self._total(_WAIVERS_USED) - self._total(_WAIVERS) + 1)
        self._notifier.notify()
        return True

    def end_waiver(self) -> None:
        if self._waived:
            self._add(_WAIVERS_USED, 1)

    def restart(self, rows: int, *, sampled: int | None = None, balance: float = 0.0) -> None:
        """Start over with `rows` that are free, after a clear or a restore."""
        if sampled is not None:
            self._add(_SAMPLED, sampled - self.sampled)
        self._add(_ADMITTED, rows - self._total(_ADMITTED))
        if self._ratio is not None:
            self._add(_FORGIVEN, math.ceil(self.balance - balance))
        self._notifier.notify()

    def why_writers_wait(self) -> str:
        return (
            f"learners to sample: samples_per_insert={self._ratio:g} holds writes back while "
            f"{self.balance:,.0f} rows are still to be sampled."
        )

    def why_learners_wait(self) -> str:
        return (
            f"writers to insert: samples_per_insert={self._ratio:g}, and learners are "
            f"{-self.balance:,.0f} rows ahead."
        )
