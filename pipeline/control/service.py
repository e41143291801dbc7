"""Starting and closing, as buffers and pipelines both do.

Both run on the background loop, so that they don't depend on the caller's loop or thread. Closing
always runs to its end, even through Ctrl-C, and the interpreter waits for it before it exits.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import importlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, Generic, Self, TypeVar

from headrace.actors.runtime.runtime import Runtime
from headrace.storage.errors import ClosedError
from headrace.storage.threads import background, in_thread, shielded, start_thread, stop

T = TypeVar("T")

_open: dict["Service", int] = {}  # With the process that opened each: a fork must not close them.


class Service(ABC):
    """Something with actors. `_open` registers on `self._undo` how to take each step back."""

    _what: str

    def __init__(self) -> None:
        self._undo = contextlib.AsyncExitStack()
        self._transition = threading.Lock()
        self._starting: concurrent.futures.Future[None] | None = None
        self._closing: concurrent.futures.Future[None] | None = None
        self._opener: asyncio.Task[None] | None = None
        self._running = False

    @abstractmethod
    async def _open(self) -> None: ...

    async def start(self) -> Self:
        """Start the actors. A second call does nothing. A start that fails leaves nothing."""
        with self._transition:
            if self._closing:
                raise ClosedError(f"The {self._what} is closed. Make a new one.")
            if self._starting is None:
                self._starting = background().submit(self._start())
        try:
            await shielded(self._starting)
        except BaseException:
            if self._starting.cancelled():
                raise ClosedError(f"The {self._what} was closed while it started.") from None
            await self.close()
            raise
        return self

    async def _start(self) -> None:
        self._opener = asyncio.current_task()
        await self._open()
        self._running = True

    async def close(self) -> None:
        """End the actors and free the memory. Calls that are waiting raise ClosedError."""
        await shielded(self._begin_closing())

    def _begin_closing(self) -> concurrent.futures.Future[None]:
        with self._transition:
            self._closing = self._closing or background().submit(self._close())
            return self._closing

    async def _close(self) -> None:
        if self._opener and not self._opener.done():
            self._opener.cancel()
            await asyncio.wait([self._opener])
        self._running = False
        try:
            await self._undo.aclose()
        finally:
            _open.pop(self, None)

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _not_running(self) -> ClosedError:
        if self._closing:
            return ClosedError(f"The {self._what} is closed.")
        return ClosedError(f"The {self._what} isn't started. Use `async with`, or await start().")

    async def _acquire(self, runtime: Runtime) -> None:
        """Hold the runtime until closing. What holds none, as a buffer's copy, can be dropped."""
        _open[self] = os.getpid()
        acquiring = start_thread(runtime.acquire)

        def release() -> None:
            if acquiring.exception() is None:
                runtime.release()

        self._undo.push_async_callback(in_thread, release)
        await shielded(acquiring)
        atexit.unregister(_close_all)
        atexit.register(_close_all)  # After Ray's own hook is registered, so that it runs first.

    def _keep(self, work: Awaitable[None]) -> None:
        """Run a task until closing."""
        self._undo.push_async_callback(stop, asyncio.ensure_future(work))


def _close_all() -> None:
    """Buffers close last, as pipelines write to them."""
    newest_first = reversed(list(_open.items()))
    for service, pid in sorted(newest_first, key=lambda item: item[0]._what == "buffer"):
        if pid == os.getpid():
            service._begin_closing().exception()


async def import_tensordict(runtime: Runtime) -> concurrent.futures.Future[Any]:
    """Begin importing `storage.tensors`. That takes seconds, in which Ray can start.

    Actors that share this process would import alongside it, so for them it comes first.
    """
    imported = start_thread(lambda: importlib.import_module("headrace.storage.tensors.tensordicts"))
    if runtime.shares_process:
        await shielded(imported)
    return imported


class Stream(Generic[T]):
    """An async iterator that, unlike a generator, goes on after a step is cancelled."""

    def __init__(
        self, step: Callable[[], Awaitable[T]], close: Callable[[], None] = lambda: None
    ) -> None:
        self._step, self._close = step, close
        self._ended = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if self._ended:
            raise StopAsyncIteration
        try:
            return await self._step()
        except StopAsyncIteration:
            self.close()
            raise

    def close(self) -> None:
        if not self._ended:
            self._ended = True
            self._close()

    async def aclose(self) -> None:
        self.close()

    __del__ = close
