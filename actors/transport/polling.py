"""Looking for an answer for a moment, before sleeping until it comes.

Collectors and inference actors answer each other within microseconds. Going to sleep in between
costs more than the wait: the core halts, and wakes with cold caches.
"""

import os
from collections.abc import Callable
from time import monotonic

_WINDOW = 0.001  # Seconds to look for.
_CROWDED = 0.003  # A look that took this long lost the core to another program.
_REST = 0.001, 1.0  # The least and the most seconds without looking, after a look that failed.


class Polling:
    """Gives the core to whoever else can use it, and backs off while looking doesn't pay."""

    def __init__(self, *, enabled: bool) -> None:
        self._resumes = 0.0 if enabled else float("inf")
        self._rest = _REST[0]

    def until(self, ready: Callable[[], bool]) -> bool:
        """Call `ready` until it is true, or for a millisecond. Returns its last answer."""
        if (began := monotonic()) < self._resumes:
            return ready()
        while not (found := ready()) and monotonic() - began < _WINDOW:
            os.sched_yield()
        if found and monotonic() - began < _CROWDED:
            self._rest = max(_REST[0], self._rest / 2)
        else:
            self._resumes = monotonic() + self._rest
            self._rest = min(_REST[1], self._rest * 2)
        return found
