"""Watching actors from outside, and replacing those that fail.

Ray's own restarts would replay the first arguments, and miss an actor that hangs. Here each worker
has one heartbeat under way at all times. An error from it, or no answer in time, starts a
successor. What a heartbeat is, and when to give up, is each role's own policy.
"""

import asyncio
import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Collection

from headrace.actors.runtime.failure import Failure
from headrace.storage.errors import HeadraceError
from headrace.storage.threads import stop

_log = logging.getLogger("headrace")


class Worker(ABC):
    """One place in a buffer or pipeline, and the actor that fills it now."""

    restarting = False

    @property
    def done(self) -> bool:
        """Whether it needs no more watching."""
        return False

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
        """Retire the worker on closing, and watch it while `watch` runs."""
        self._watches[worker] = None
        self._changed.set()

    async def watch(self, until_done: Collection[Worker] | None = None) -> None:
        """Watch all workers, for ever or until these are done. Raises if one fails for good."""
        try:
            while until_done is None or not all(worker.done for worker in until_done):
                self._changed.clear()
                for worker, task in list(self._watches.items()):
                    if task is None:
                        task = self._watches[worker] = asyncio.ensure_future(_keep_up(worker))
                        task.add_done_callback(lambda _: self._changed.set())
                    elif task.done():
                        task.result()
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
