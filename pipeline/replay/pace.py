"""Timing a learner's loop, to decide how far to draw ahead of it, and on which thread.

A *lot* is the batches that are drawn together.
"""

from statistics import median
from time import perf_counter
from typing import NamedTuple

_AHEAD = 0.05  # Seconds of the learner's own work that one lot should last.
_HAND_OVER = 200e-6  # Seconds that a thread adds to a batch, at the least.
_COOLING = 100e-6  # Seconds of work a batch, below which the caches stay warm by themselves.
_TRIAL, _KEPT = 7, 300  # Batches for which a way is tried, and for which the faster one is kept.
_UNTIMED = 100  # Batches after which a loop that gains nothing from lots is timed again.
_MARGIN = 0.97  # The thread must be clearly faster, as its batches are older.


class Lap(NamedTuple):
    """The learner's seconds from the beginning of one lot to that of the next."""

    worked: float
    waited: float


class Pace:
    """Ask it one of its questions whenever a lot begins.

    Attributes:
        waited: Seconds that the learner has waited for batches since then. The caller adds to it.
        untimed: Batches to draw one by one before asking again, as even asking has a cost. The
            caller counts them off, and then calls `restart`.
    """

    def __init__(self) -> None:
        self.restart()
        self.untimed, self._size = 0, 1
        self._laps: list[Lap] = []
        self._threaded, self._spell = False, _TRIAL  # The present way, and for how many laps.
        self._to_beat: float | None = None  # During a trial, the other way's seconds a batch.

    def restart(self) -> None:
        self.waited, self._began = 0.0, perf_counter()

    def _lap(self) -> Lap:
        began, waited = self._began, self.waited
        self.restart()
        return Lap(max(self._began - began - waited, 1e-9), waited)

    def lot_size(self, most: int) -> int:
        """How many batches to draw together. It grows by doubling, and shrinks at once."""
        lasting = int(self._size * _AHEAD / self._lap().worked)
        self._size = max(1, min(lasting, 2 * self._size, most))
        return self._size

    def run_length(self, most: int) -> int:
        """`lot_size` for batches that are only drawn in a row."""
        if most == 1 or perf_counter() - self._began - self.waited < self._size * _COOLING:
            self.untimed, most = _UNTIMED, 1
        return self.lot_size(most)

    def thread_pays(self) -> bool:
        """Whether to draw the next batch on a thread.

        That depends on spare cores and on who holds the GIL, so now and then both ways are tried.
        """
        self._laps.append(self._lap())
        if len(self._laps) >= self._spell:
            laps, self._laps = self._laps[-_TRIAL:], []
            self._judge(laps)
        return self._threaded

    def _judge(self, laps: list[Lap]) -> None:
        """After a spell of one way, try the other. After that trial, keep the faster."""
        period = median(lap.worked + lap.waited for lap in laps)
        if self._threaded:
            period /= _MARGIN
        if self._to_beat is not None:
            if period > self._to_beat:
                self._threaded = not self._threaded
            self._keep()
        elif self._threaded or median(map(min, laps)) > _HAND_OVER:
            self._threaded, self._to_beat, self._spell = not self._threaded, period, _TRIAL
        else:  # There is too little to overlap.
            self._keep()

    def _keep(self) -> None:
        self._to_beat = None
        if self._threaded:
            self._spell = _KEPT
        else:
            self._spell, self.untimed = _TRIAL, _KEPT
