"""A lock in shared memory that the kernel frees when its holder dies.

It is a robust POSIX mutex. It belongs to a thread, so release it where it was taken, and never
await while holding it. What it guards needs its own dirty flag.
"""

import ctypes
import logging
import os
import time

from headrace.storage.shm.memory import Segment

NBYTES = 64
_BUSY, _TIMED_OUT, _OWNER_DIED = 16, 110, 130
_PROCESS_SHARED = _ROBUST = 1

_log = logging.getLogger("headrace")
_quick = ctypes.PyDLL(None)  # Keeps the GIL, which the holder would have to win back.
_blocking = ctypes.CDLL(None)


class BusyError(Exception):
    """The work would have to wait. Nothing was changed; repeat it where waiting is allowed."""


class Mutex:
    """The lock at `offset` in `segment`. The segment's maker passes `create`."""

    def __init__(self, segment: Segment, offset: int, what: str, *, create: bool = False) -> None:
        self._segment = segment
        self._what = what
        self._pointer = ctypes.c_void_p(segment.address + offset)
        if create:
            attributes = ctypes.create_string_buffer(NBYTES)
            _quick.pthread_mutexattr_init(attributes)
            _quick.pthread_mutexattr_setpshared(attributes, _PROCESS_SHARED)
            _quick.pthread_mutexattr_setrobust(attributes, _ROBUST)
            _quick.pthread_mutex_init(self._pointer, attributes)

    def acquire(self, *, wait: bool) -> None:
        """Take the lock. If it is held, block when `wait` is set, else raise BusyError."""
        result = _quick.pthread_mutex_trylock(self._pointer)
        if result == _BUSY and not wait:
            raise BusyError
        while result in (_BUSY, _TIMED_OUT):
            if result == _TIMED_OUT:
                _log.warning("Waiting for %s, which a stopped or slow process holds.", self._what)
            deadline = (ctypes.c_long * 2)(int(time.time()) + 30, 0)
            result = _blocking.pthread_mutex_timedlock(self._pointer, deadline)
        if result == _OWNER_DIED:
            result = _quick.pthread_mutex_consistent(self._pointer)
        if result:
            raise OSError(result, f"Could not take {self._what}: {os.strerror(result)}")

    def release(self) -> None:
        _quick.pthread_mutex_unlock(self._pointer)
