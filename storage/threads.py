"""Keeping blocking work off the caller's event loop, and work that has begun from being cancelled.

These use daemon threads, not executors: executors refuse work once the interpreter starts to
exit, which is when a pipeline that was left open has to close its envs.
"""

import asyncio
import atexit
import contextlib
import os
import threading
import types
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from time import monotonic
from typing import Any, ParamSpec, TypeVar, TypeVarTuple

import uvloop

P = ParamSpec("P")
T = TypeVar("T")
Args = TypeVarTuple("Args")

QUICK_BYTES = 32 << 20  # Up to here a copy takes a few milliseconds, and may run on a loop.
_AT_EXIT = 2.0  # Seconds that an exit waits for threads that are at work.
_TURNS = 64  # Of a loop, for the tasks that are ready then, such as samples that are drawn ahead.


class _Daemon(threading.Thread):
    loop: asyncio.AbstractEventLoop | None = None  # The one that it runs, until told to stop.

    def come_to_rest(self, seconds: float) -> None:
        """Wait until it has ended, or its loop has done the work at hand."""

        async def turn() -> None:
            for _ in range(_TURNS):
                await asyncio.sleep(0)

        if loop := self.loop:
            with contextlib.suppress(Exception):  # It is stuck, or was stopped meanwhile.
                asyncio.run_coroutine_threadsafe(turn(), loop).result(seconds)
        if not self.loop:
            self.join(seconds)


@atexit.register
def _let_threads_rest() -> None:
    """Python ends a daemon thread wherever it is. Inside PyTorch, that aborts the process."""
    deadline = monotonic() + _AT_EXIT
    for thread in threading.enumerate():
        if isinstance(thread, _Daemon) and thread.is_alive():
            thread.come_to_rest(max(0, deadline - monotonic()))


def start_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    """Call `function` in a new thread. It runs to its end even if nobody waits for it."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    _Daemon(target=work, name="headrace-work", daemon=True).start()
    return future


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Await `start_thread`."""
    return await shielded(start_thread(function, *args, **kwargs))


class WouldBlockError(BaseException):
    """Ends a `try_on_loop`. It is no `Exception`, so that no handler on the way swallows it."""


class _Trial(threading.local):
    on_loop = False


_trial = _Trial()


def may_block() -> None:
    """Call this before a step that may wait or take long, while nothing has changed yet.

    Storage is plain synchronous code, and to its direct callers this does nothing. Under
    `run_blocking` it moves the call from the event loop to a thread, where it begins again.
    """
    if _trial.on_loop:
        raise WouldBlockError


def try_on_loop(function: Callable[[*Args], T], *args: *Args) -> T:
    """Call `function` here, or raise WouldBlockError if it reaches a `may_block`."""
    outer, _trial.on_loop = _trial.on_loop, True
    try:
        return function(*args)
    finally:
        _trial.on_loop = outer


async def run_blocking(function: Callable[[*Args], T], *args: *Args) -> T:
    """Call `function` on the event loop if it is quick, and otherwise in a thread."""
    try:
        return try_on_loop(function, *args)
    except WouldBlockError:
        pass
    return await in_thread(function, *args)


def settled(future: Future[Any]) -> asyncio.Future[None]:
    """Is done, on the running loop, when `future` is. Cancelling it leaves `future` alone."""
    signal: Future[None] = Future()
    signal.set_running_or_notify_cancel()
    future.add_done_callback(lambda _: signal.set_result(None))
    return asyncio.wrap_future(signal)


async def shielded(work: Future[T] | Coroutine[Any, Any, T], *, grace: float | None = 0) -> T:
    """Await work that runs to its end even if this wait is cancelled.

    Args:
        work: A future, or a coroutine for the background loop.
        grace: Seconds that a cancelled caller still waits for the end, or None for no limit.
    """
    future = work if isinstance(work, Future) else background().submit(work)
    try:
        await settled(future)
    except asyncio.CancelledError:
        if grace != 0:
            try:
                await asyncio.wait_for(settled(future), grace)
            except TimeoutError:
                raise asyncio.CancelledError from None
        raise
    return future.result()


async def stop(*tasks: asyncio.Future[Any]) -> None:
    """Cancel tasks, and wait until they have ended."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def together(*work: Awaitable[T]) -> list[T]:
    """Like `gather`, but the first error ends the others before it is raised."""
    if len(work) == 1:  # A task would cost two more turns of the loop.
        return [await work[0]]
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        await stop(*tasks)
        raise


async def finish_all(*work: Awaitable[object]) -> None:
    """Let all of the work end, so that none of it still runs when its first error is raised."""
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


class LoopThread:
    """An event loop of its own, which goes on while the caller computes without awaiting."""

    def __init__(self, name: str) -> None:
        self.loop = uvloop.new_event_loop()
        self._thread = _Daemon(target=self._serve, name=name, daemon=True)
        self._thread.loop = self.loop
        self._thread.start()

    def _serve(self) -> None:
        try:
            self.loop.run_forever()
            while tasks := asyncio.all_tasks(self.loop):
                self.loop.run_until_complete(stop(*tasks))
            self.loop.run_until_complete(asyncio.sleep(0))  # Tasks that just ended pass on results.
        finally:
            self.loop.close()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        try:
            return asyncio.run_coroutine_threadsafe(work, self.loop)
        except RuntimeError:
            work.close()
            raise

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work` from any loop. Cancelling the wait cancels it."""
        return await asyncio.wrap_future(self.submit(work))

    def stop(self) -> None:
        """Cancel the loop's tasks and end the thread, without waiting for either."""
        self._thread.loop = None
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self.loop.stop)


_lasting: dict[tuple[int, str], LoopThread] = {}  # By process, as a fork inherits no thread.


def background(name: str = "headrace") -> LoopThread:
    """This process's loop for supervision and for work that must not be cut short.

    Each other `name` is another such loop.
    """
    if (key := (os.getpid(), name)) not in _lasting:
        thread = LoopThread(name)
        if _lasting.setdefault(key, thread) is not thread:  # Another thread was quicker.
            thread.stop()
    return _lasting[key]


_after_fork: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def after_fork(method: Callable[[], None]) -> None:
    """Call a bound method in each child that is forked while its object lives."""
    assert isinstance(method, types.MethodType)
    _after_fork[method.__self__] = method.__func__


def _forked() -> None:
    for instance, function in list(_after_fork.items()):
        function(instance)


os.register_at_fork(after_in_child=_forked)
