"""The async iterators that users get."""

import os
from collections.abc import Awaitable, Callable
from typing import Generic, Self, TypeVar

from headrace.storage.errors import OptionError

T = TypeVar("T")


class Iteration(Generic[T]):
    """An async iterator that, unlike a generator, goes on after a step is cancelled.

    `step` is given a function to call while it waits, which ends it if the iterator was closed.
    `at_hand` gives the next value without an event loop, if it can.
    `owner` is kept alive for as long as the iterator is.
    """

    def __init__(
        self,
        step: Callable[[Callable[[], None]], Awaitable[T]],
        close: Callable[[], None] = lambda: None,
        owner: object = None,
        at_hand: Callable[[], T | None] = lambda: None,
    ) -> None:
        self._step, self._close, self._owner, self._at_hand = step, close, owner, at_hand
        self._pid = 0
        ended = self._ended = [False]

        def check() -> None:  # It doesn't hold the iterator, which is closed when it is dropped.
            if ended[0]:
                raise StopAsyncIteration

        self._check = check

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self._check()
        if (pid := os.getpid()) != (self._pid or pid):
            raise OptionError("This iterator was begun before a fork. Make a new one in the child.")
        self._pid = pid
        try:
            return await self._step(self._check)
        except StopAsyncIteration:
            self.close()
            raise

    def _next_at_hand(self) -> T | None:
        """For `hr.sync`, which would otherwise turn to another thread."""
        return None if self._ended[0] or self._pid != os.getpid() else self._at_hand()

    def close(self) -> None:
        if not self._ended[0]:
            self._ended[0] = True
            if self._pid == os.getpid():
                self._close()

    async def aclose(self) -> None:
        self.close()

    __del__ = close
