"""A thread for one call's work on files, and the bar that shows its progress.

Invariant: steps run in the order given, and the files are closed only after the last has ended.
"""

import contextlib
import queue
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, Self, TypeVar

from headrace.storage.threads import shielded, start_thread

T = TypeVar("T")


class FileThread:
    """`stack` is closed on the thread when the block ends. A cancelled caller waits for that."""

    def __init__(self) -> None:
        self.stack = contextlib.ExitStack()
        self._steps = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()

    async def __aenter__(self) -> Self:
        self._ended = start_thread(self._serve)
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._steps.put(None)
        await shielded(self._ended, grace=None)

    def _serve(self) -> None:
        with self.stack:
            for step, future in iter(self._steps.get, None):
                try:
                    future.set_result(step())
                except BaseException as error:
                    future.set_exception(error)

    def start(self, function: Callable[..., T], *args: Any) -> Future[T]:
        future: Future[T] = Future()
        self._steps.put((partial(function, *args), future))
        return future

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        return await shielded(self.start(function, *args))

    async def each(self, items: Iterator[T]) -> AsyncIterator[T]:
        """Each item is made while the caller works on the one before."""
        ahead: Future[T | None] = self.start(next, items, None)
        while (item := await shielded(ahead)) is not None:
            ahead = self.start(next, items, None)
            yield item


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar, on terminals only. Yields a function that takes how many more rows are done."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TextColumn("{task.completed:,} of {task.total:,} rows"),
        bars.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    with bars.Progress(
        *columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda rows: bar.advance(task, rows)
