"""Actors that share a process build their envs one after the other.

Constructors are seldom safe in threads. TorchRL's, for one, remove and put back methods of their
own classes. A turn lapses, so that a factory that hangs holds nobody else up for long.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

LONGEST_TURN = 10.0

_changed = threading.Condition()
_lapses_at = 0.0


@contextlib.contextmanager
def turn_to_build() -> Iterator[None]:
    global _lapses_at
    with _changed:
        while (left := _lapses_at - time.monotonic()) > 0:
            _changed.wait(left)
        mine = _lapses_at = time.monotonic() + LONGEST_TURN
    try:
        yield
    finally:
        with _changed:
            if _lapses_at == mine:
                _lapses_at = 0.0
                _changed.notify_all()
