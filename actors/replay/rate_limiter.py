"""A buffer's running totals, and the rate limit that is kept with them.

The *balance* is `samples_per_insert` times the rows charged, less the rows sampled. With a *slack*
of one write's worth plus one batch, a writer waits while its write would take the balance above the
slack, and a learner waits while its batch would take it below minus the slack. That leaves: writers
wait while the balance is above a batch; learners, while it is below minus a write's worth.

Invariant: the two never both wait, whatever the sizes, as no balance is both above and below zero.
A learner that waits for rows instead, as for a whole sequence, forgives the balance.

Each machine adds to its own totals, atomically, and sees the others' a moment late.
"""

import math

import numpy as np

from headrace.storage.ring import kernels
from headrace.storage.schema import Array
from headrace.storage.shm.memory import Segment

ADMITTED, CHARGED, SAMPLED, FORGIVEN, WRITE, BATCH = range(6)  # The last two are sizes, not totals.
NBYTES = 128
_ASSUMED_BATCH = 256  # Until a learner has asked for one.


def combined(ledgers: list[Array]) -> Array:
    stacked = np.array([np.zeros(8, np.int64), *ledgers])
    return np.concatenate([stacked[:, :WRITE].sum(0), stacked[:, WRITE:].max(0)])


class Ledger:
    """`own` has this machine's totals, and `others` those of all other machines together."""

    def __init__(self, segment: Segment, offset: int, ratio: float | None, min_size: int) -> None:
        self.own, self.others = segment.array(offset, (2, 8), np.int64)
        self._own: memoryview = self.own.data
        self._others: memoryview = self.others.data
        self._address = segment.address + offset
        self.ratio = ratio
        self._min_size = min_size

    def total(self, entry: int) -> int:
        return self._own[entry] + self._others[entry]

    def add(self, entry: int, amount: int) -> int:
        before: int = kernels.add(self._address + 8 * entry, amount)
        return before + self._others[entry]

    @property
    def balance(self) -> float:
        if self.ratio is None:
            return 0.0
        return self.ratio * self.total(CHARGED) - self.total(SAMPLED) - self.total(FORGIVEN)

    def may_write(self) -> bool:
        return self.balance <= (max(self._own[BATCH], self._others[BATCH]) or _ASSUMED_BATCH)

    def may_sample(self) -> bool:
        if self.ratio is None:
            return True
        return self.balance >= -self.ratio * max(self._own[WRITE], self._others[WRITE])

    def wrote(self, rows: int, *, counted: bool) -> None:
        free = max(0, self._min_size - self.add(ADMITTED, rows))
        if counted and self.ratio is not None and rows > free:
            self._own[WRITE] = rows - free
            self.add(CHARGED, rows - free)

    def sampled(self, rows: int) -> None:
        """Count rows as delivered. A negative number gives back those that were not, after all."""
        kernels.add(self._address + 8 * SAMPLED, rows)
        if rows > self._own[BATCH]:
            self._own[BATCH] = rows

    def set_balance(self, balance: float) -> None:
        self.add(FORGIVEN, math.ceil(self.balance - balance))

    def restart(self, rows: int, balance: float = 0.0) -> None:
        """Start over with `rows` that are free, after a clear or a restore."""
        self.add(ADMITTED, rows - self.total(ADMITTED))
        if self.ratio is not None:
            self.set_balance(balance)
