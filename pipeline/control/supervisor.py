"""Watching actors from outside, and replacing those that fail.

Ray's own restarts would replay the first arguments, and miss an actor that hangs. Here each worker
has one heartbeat under way at all times. An error from it, or no answer in time, starts a
successor. What a heartbeat is, and when to give up, is each role's own policy.
"""

import asyncio
import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable

from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.runtime import Demand
from headrace.storage.errors import HeadraceError
from headrace.storage.threads import stop

_log = logging.getLogger("headrace")


class Worker(ABC):
    """One place in a buffer or pipeline, and the actor that fills it now.

    Attributes:
        dropped: Whether the place itself is given up.
        pending: What its next actor asks for, while that waits for a node.
    """

    restarting = dropped = False
    pending: Demand | None = None

    @property
    def done(self) -> bool:
        """Whether it needs no more watching."""
        return self.dropped

    @abstractmethod
    async def heartbeat(self) -> None:
        """Return after a moment if all is well. Raise if the actor must be replaced."""

    def before_restart(self, failure: Failure, attempt: int) -> str:
        """Count a restart, and return the name to log it under. Or raise, to give up."""
        raise failure.error()

    async def restart(self) -> None:  # noqa: B027
        """Start a successor, in place of an actor that is retired."""

    async def retire(self) -> None:  # noqa: B027
        """End the actor, if there is one."""


class Supervisor:
    """Lives on the background loop. Workers may be added at any time."""

    def __init__(self) -> None:
        self._watches: dict[Worker, asyncio.Task[None] | None] = {}
        self._changed = asyncio.Event()

    def add(self, worker: Worker) -> None:
        """Retire the worker on closing, and watch it while `watch` runs, anew if it was done."""
        task = self._watches.get(worker)
        if task is None or (task.done() and not task.cancelled() and not task.exception()):
            self._watches[worker] = None
            self._changed.set()

    async def release(self, *workers: Worker) -> None:
        """Leave these workers, and their actors, to the caller."""
        await stop(*filter(None, [self._watches.pop(worker, None) for worker in workers]))

    async def remove(self, *workers: Worker) -> None:
        try:
            await self.release(*workers)
        finally:
            await asyncio.gather(*(worker.retire() for worker in workers))

    def look_again(self) -> None:
        self._changed.set()

    async def watch(self, until: Callable[[], bool] = bool) -> None:
        """Watch all workers, for ever or until that holds. Raises if one fails for good."""
        try:
            while not until():
                self._changed.clear()
                for worker, task in list(self._watches.items()):
                    if task is None:
                        task = self._watches[worker] = asyncio.ensure_future(_keep_up(worker))
                        task.add_done_callback(lambda _: self._changed.set())
                    elif task.done():
                        task.result()
                        if worker.dropped:
                            del self._watches[worker]
                await self._changed.wait()
        finally:
            await stop(*filter(None, self._watches.values()))

    async def close(self) -> None:
        await asyncio.gather(*(worker.retire() for worker in self._watches))


async def _keep_up(worker: Worker) -> None:
    while not worker.done:
        try:
            await worker.heartbeat()
        except HeadraceError as error:
            worker.restarting = True
            await _replace(worker, Failure.of(error))
            worker.restarting = False


async def _replace(worker: Worker, failure: Failure) -> None:
    for attempt in itertools.count():
        _log.warning("Restarting %s: %s", worker.before_restart(failure, attempt), failure.message)
        _log.debug("%s", failure.trace)
        await worker.retire()
        try:
            await worker.restart()
            return
        except (HeadraceError, ConnectionError) as error:
            failure = Failure.of(error)
