"""A lock in shared memory that the kernel frees when its holder dies.

It is a robust POSIX mutex. It belongs to a thread, so release it where it was taken, and never
await while holding it. What it guards needs its own dirty flag.
"""

import ctypes
import logging
import os
import time

from headrace.storage.shm.memory import Segment
from headrace.storage.threads import may_block

NBYTES = 64
_BUSY, _TIMED_OUT, _OWNER_DIED = 16, 110, 130
_PROCESS_SHARED = _ROBUST = 1
_LOG_EVERY = 30.0
BRIEFLY = 0.25  # Seconds that a thread waits for a lock before it tells its caller why.

_log = logging.getLogger("headrace")
_quick = ctypes.PyDLL(None)  # Keeps the GIL, which the holder would have to win back.
_blocking = ctypes.CDLL(None)


class BusyError(Exception):
    """Something else is in the way, and nothing has changed. The message ends "waited for"."""


class Mutex:
    """The lock at `offset` in `segment`. The segment's maker passes `create`."""

    def __init__(self, segment: Segment, offset: int, what: str, *, create: bool = False) -> None:
        self._segment = segment
        self._reason = f"{what}, which a stopped or slow process holds."
        self._pointer = ctypes.c_void_p(segment.address + offset)
        if create:
            attributes = ctypes.create_string_buffer(NBYTES)
            _quick.pthread_mutexattr_init(attributes)
            _quick.pthread_mutexattr_setpshared(attributes, _PROCESS_SHARED)
            _quick.pthread_mutexattr_setrobust(attributes, _ROBUST)
            _quick.pthread_mutex_init(self._pointer, attributes)

    def acquire(self, limit: float | None = BRIEFLY) -> None:
        """Take the lock, or raise BusyError after `limit` seconds. With None, wait and log why."""
        result = _quick.pthread_mutex_trylock(self._pointer)
        while result in (_BUSY, _TIMED_OUT):
            if limit == 0 or (limit and result == _TIMED_OUT):
                raise BusyError(self._reason)
            may_block()
            if result == _TIMED_OUT:
                _log.warning("Waiting for %s", self._reason)
            until = divmod(time.time_ns() + int((limit or _LOG_EVERY) * 1e9), 10**9)
            result = _blocking.pthread_mutex_timedlock(self._pointer, (ctypes.c_long * 2)(*until))
        if result == _OWNER_DIED:
            result = _quick.pthread_mutex_consistent(self._pointer)
        if result:
            raise OSError(result, f"Could not take a lock in shared memory: {os.strerror(result)}")

    def release(self) -> None:
        _quick.pthread_mutex_unlock(self._pointer)
