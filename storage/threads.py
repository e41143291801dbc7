"""Keeping blocking work off the caller's event loop.

These use daemon threads, not executors: executors refuse work once the interpreter starts to
exit, which is when a pipeline that was left open has to close its envs.
"""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


def start_thread(function: Callable[..., T], *args: Any) -> concurrent.futures.Future[T]:
    """Call `function` in a new thread. It runs to its end even if nobody waits for it."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="headrace-work", daemon=True).start()
    return future


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Await `start_thread`."""
    return await asyncio.wrap_future(start_thread(function, *args))


class LoopThread:
    """An event loop of its own, which goes on while the caller computes without awaiting."""

    def __init__(self, name: str) -> None:
        self.loop = uvloop.new_event_loop()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def _serve(self) -> None:
        try:
            self.loop.run_forever()
            while tasks := asyncio.all_tasks(self.loop):
                for task in tasks:
                    task.cancel()
                self.loop.run_until_complete(asyncio.wait(tasks))
            self.loop.run_until_complete(asyncio.sleep(0))  # Tasks that just ended pass on results.
        finally:
            self.loop.close()

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        try:
            return asyncio.run_coroutine_threadsafe(work, self.loop)
        except RuntimeError:
            work.close()
            raise

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work` from any loop. Cancelling the wait cancels it."""
        return await asyncio.wrap_future(self.submit(work))

    async def finish(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work` from any loop. It runs to its end even if the wait is cancelled."""
        return await outcome(self.submit(work))

    def stop(self) -> None:
        """Cancel the loop's tasks and end the thread, without waiting for either."""
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self.loop.stop)


async def outcome(future: concurrent.futures.Future[T]) -> T:
    """Await a future from any loop, without ever cancelling it."""
    relay: concurrent.futures.Future[T] = concurrent.futures.Future()
    relay.set_running_or_notify_cancel()

    def copy(done: concurrent.futures.Future[T]) -> None:
        try:
            relay.set_result(done.result())
        except BaseException as error:
            relay.set_exception(error)

    future.add_done_callback(copy)
    return await asyncio.wrap_future(relay)


_background: list[LoopThread] = []
_starting = threading.Lock()


def background() -> LoopThread:
    """This process's loop for supervision and for work that must not be cut short."""
    with _starting:
        if not _background:
            _background.append(LoopThread("headrace"))
        return _background[0]
