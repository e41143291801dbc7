"""Waking waiters in any process, thread or event loop of this machine.

Invariant: no notification is missed. A waiter takes a `mark()`, then tests its condition, then
waits with that mark. Whoever changes the condition notifies afterwards. The notifier is a futex, so
nobody registers, and a process that dies leaves nothing behind.
"""

import asyncio
import contextlib
import ctypes
import platform
import threading
import time

import numpy as np

from headrace.storage.shm.memory import Segment
from headrace.storage.threads import after_fork

NBYTES = 64
_FUTEX = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221}[platform.machine()]
_WAIT, _WAKE, _EVERYONE = 0, 1, 2**31 - 1
_LINGER = 1.0  # Seconds that the listening thread stays without a waiter.

_quick = ctypes.PyDLL(None)
_blocking = ctypes.CDLL(None)


class Notifier:
    """The notifier at `offset` in `segment`."""

    def __init__(self, segment: Segment, offset: int) -> None:
        self._word = segment.array(offset, (1,), np.int32).data
        self._pointer = ctypes.c_void_p(segment.address + offset)
        self._forget_waiters()
        after_fork(self._forget_waiters)

    def _forget_waiters(self) -> None:
        self._waiters: dict[asyncio.Future[None], int] = {}
        self._changed = threading.Condition()
        self._listening = False

    def mark(self) -> int:
        return self._word[0]

    def notify(self) -> None:
        # A clock reading, unlike a counter, stays new when two notifications race.
        self._word[0] = time.monotonic_ns() & _EVERYONE
        _quick.syscall(_FUTEX, self._pointer, _WAKE, _EVERYONE, None, None, 0)

    async def wait(self, mark: int, timeout: float) -> None:
        """Return once there has been a notification since `mark`, or after `timeout` seconds."""
        if mark != self.mark():
            await asyncio.sleep(0)
            return
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        timer = loop.call_later(timeout, _wake, waiter)
        with self._changed:
            self._waiters[waiter] = mark
            self._changed.notify()
            if not self._listening:
                self._listening = True
                threading.Thread(target=self._listen, name="headrace-notifier", daemon=True).start()
        try:
            await waiter
        finally:
            timer.cancel()
            with self._changed:
                self._waiters.pop(waiter, None)

    def _listen(self) -> None:
        """One thread sleeps on the futex for all of this object's waiters."""
        timeout = (ctypes.c_long * 2)(int(_LINGER), 0)
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._waiters, _LINGER):
                    self._listening = False
                    return
                now = self.mark()
                for waiter in [w for w, mark in self._waiters.items() if mark != now]:
                    del self._waiters[waiter]
                    with contextlib.suppress(RuntimeError):  # Its loop has closed.
                        waiter.get_loop().call_soon_threadsafe(_wake, waiter)
                if not self._waiters:
                    continue
            _blocking.syscall(_FUTEX, self._pointer, _WAIT, now, timeout, None, 0)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
