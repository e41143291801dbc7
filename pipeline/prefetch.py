"""The async iterators that users get."""

from collections.abc import Awaitable, Callable
from typing import Generic, Self, TypeVar

from headrace.storage.errors import OptionError
from headrace.storage.threads import after_fork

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
        self._going = self._inherited = False
        ended = self._ended = [False]

        def check() -> None:  # It doesn't hold the iterator, which is closed when it is dropped.
            if ended[0]:
                raise StopAsyncIteration

        self._check = check

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if not self._going:
            self._begin()
        try:
            return await self._step(self._check)
        except StopAsyncIteration:
            self.close()
            raise

    def _begin(self) -> None:
        self._check()
        if self._inherited:
            raise OptionError("This iterator was begun before a fork. Make a new one in the child.")
        self._going = True
        after_fork(self._forked)

    def _forked(self) -> None:
        self._going, self._inherited = False, True

    def _next_at_hand(self) -> T | None:
        """For `hr.sync`, which would otherwise turn to another thread."""
        return self._at_hand() if self._going else None

    def close(self) -> None:
        going, self._going, self._ended[0] = self._going, False, True
        if going:
            self._close()

    async def aclose(self) -> None:
        self.close()

    __del__ = close
