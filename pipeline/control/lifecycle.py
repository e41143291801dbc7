"""Starting and closing, as buffers and pipelines both do.

Both run on the background loop, so that they don't depend on the caller's loop or thread. Closing
always runs to its end, even through Ctrl-C, and the interpreter waits for it before it exits.

Users hold a `Handle`. The `Service` behind it never refers back to it, so a handle that its user
has dropped is garbage collected, and its service is then closed.
"""

import asyncio
import atexit
import contextlib
import importlib
import inspect
import logging
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Collection
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from headrace.actors.runtime.runtime import Runtime
from headrace.storage.errors import ClosedError, OptionError
from headrace.storage.threads import background, in_thread, shielded, start_thread, stop

S = TypeVar("S", bound="Service")
T = TypeVar("T", bound=type)

_open: dict["Service", None] = {}  # Oldest first.

_log = logging.getLogger("headrace")


class Service(ABC):
    """Something with actors. `_open` registers on `undo` how to take each step back."""

    what: str

    def __init__(self) -> None:
        self.undo = contextlib.AsyncExitStack()
        self.running = False
        self._transition = threading.Lock()
        self._starting: Future[None] | None = None
        self._closing: Future[None] | None = None
        self._opener: asyncio.Task[None] | None = None
        self._wanted_by = 0  # Callers of `start` that haven't given up.
        self._pid = 0

    @abstractmethod
    async def _open(self) -> None: ...

    @property
    def started(self) -> bool:
        return self._starting is not None

    @property
    def closed(self) -> bool:
        return self._closing is not None

    @property
    def inherited(self) -> bool:
        """Whether it was started by the process that this one was forked from."""
        return self._pid not in (0, os.getpid())

    @property
    def reachable_elsewhere(self) -> bool:
        """Whether other processes may be using it."""
        return False

    async def start(self) -> None:
        """A start that fails leaves nothing, and so does one that all its callers give up."""
        if self.inherited and not self.running:
            raise self.fork_error("start()")
        with self._transition:
            if self._closing:
                raise ClosedError(f"The {self.what} is closed. Make a new one.")
            if self._starting is None:
                self._pid, self._starting = os.getpid(), background().submit(self._start())
            self._wanted_by += 1
        try:
            await shielded(self._starting)
        except BaseException:
            if self._starting.cancelled():
                raise ClosedError(f"The {self.what} was closed while it started.") from None
            with self._transition:
                self._wanted_by -= 1
            if not self._wanted_by or (self._starting.done() and self._starting.exception()):
                await self.close()
            raise

    async def _start(self) -> None:
        self._opener = asyncio.current_task()
        await self._open()
        self.running = True

    async def close(self) -> None:
        if not self.inherited:
            await shielded(self._begin_closing())

    def abandon(self) -> None:
        """Its user can no longer reach it, so close it."""
        if self.running and not (self.closed or self.inherited or self.reachable_elsewhere):
            _log.warning(
                "A %s was dropped while it ran, so it is closed now. Call close(), or use `with`.",
                self.what,
            )
            self._begin_closing()

    def _begin_closing(self) -> Future[None]:
        with self._transition:
            self._closing = self._closing or background().submit(self._close())
            return self._closing

    async def _close(self) -> None:
        if self._opener:
            await stop(self._opener)
        self.running = False
        try:
            await self.undo.aclose()
        finally:
            _open.pop(self, None)

    def not_running(self) -> ClosedError:
        if self._closing:
            return ClosedError(f"The {self.what} is closed.")
        return ClosedError(
            f"The {self.what} isn't started. Use `async with` (in hr.sync, `with`), or start()."
        )

    def fork_error(self, call: str) -> OptionError:
        return OptionError(
            f"{call} can't be used in a process that was forked from the {self.what}'s. Call it in "
            "the parent, or give the child a name= to connect to, and start it with 'spawn'."
        )

    async def acquire(self, runtime: Runtime) -> None:
        """Hold the runtime until closing. What holds none, as a buffer's copy, can be dropped."""
        _open[self] = None
        acquiring = start_thread(runtime.acquire)

        def release() -> None:
            if acquiring.exception() is None:
                runtime.release()

        self.undo.push_async_callback(in_thread, release)
        await shielded(acquiring)
        atexit.unregister(_close_all)
        atexit.register(_close_all)  # After Ray's own hook is registered, so that it runs first.

    def keep(self, work: Awaitable[None]) -> None:
        """Run a task until closing."""
        self.undo.push_async_callback(stop, asyncio.ensure_future(work))


def _close_all() -> None:
    """Buffers close last, as pipelines write to them."""
    newest_first = reversed(list(_open))
    for service in sorted(newest_first, key=lambda service: service.what == "buffer"):
        if not service.inherited:
            service._begin_closing().exception()


async def import_tensordict(runtime: Runtime) -> Future[Any]:
    """Begin importing tensordict. That takes seconds, in which Ray can start.

    Actors that share this process would import alongside it, so for them it comes first.
    """
    imported = start_thread(importlib.import_module, "headrace.storage.tensordicts")
    if runtime.shares_process:
        await shielded(imported)
    return imported


class Lifeline:
    """Closes a service when the last reference to this is gone."""

    def __init__(self, service: Service) -> None:
        finalizer = weakref.finalize(self, service.abandon)
        finalizer.atexit = False
        service.undo.callback(finalizer.detach)


class FixedOptions:
    """Refuses to set an attribute named as an option, which would only seem to work."""

    _options: ClassVar[Collection[str]] = ()

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        own = cls.__module__.partition(".")[0] == "headrace"  # A subclass may keep its arguments.
        cls._options = set(inspect.signature(cls).parameters) if own else ()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (kind := type(self))._options:
            raise AttributeError(
                f"{name} is fixed when a {kind.__name__} is made. Pass it as "
                f"{kind.__name__}(..., {name}={value!r:.40})."
            )
        super().__setattr__(name, value)


def inherited(base: T) -> T:
    """Keep a base's name, which users never see, out of the TypeError of a wrong call."""
    for method in filter(inspect.isfunction, vars(base).values()):
        method.__qualname__ = method.__name__
    return base


@inherited
class Handle(FixedOptions, Generic[S]):
    _service: S
    _lifeline: Lifeline | None = None

    async def start(self) -> Self:
        """Start the actors. A second call does nothing. A start that fails leaves nothing."""
        if not self._service.started:
            self._lifeline = Lifeline(self._service)
        await self._service.start()
        return self

    async def close(self) -> None:
        """End the actors and free the memory. Calls that are waiting raise ClosedError."""
        await self._service.close()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    if not TYPE_CHECKING:  # So that type checkers still refuse a plain `with`.

        def __enter__(self, *exception):
            raise TypeError(
                f"This {type(self).__name__} is asynchronous, so it needs `async with`. For a "
                "plain `with`, and calls without `await`, make it through hr.sync."
            )

        __exit__ = __enter__
