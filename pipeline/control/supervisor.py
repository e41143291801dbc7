"""Watching an actor from outside, and replacing it when it fails.

Ray's own restarts would replay the first arguments, and miss an actor that hangs. How an actor is
watched, and when to give up, is each kind of worker's own policy.
"""

import asyncio
import enum
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable

from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.runtime import Demand
from headrace.storage.errors import HeadraceError
from headrace.storage.threads import stop

_log = logging.getLogger("headrace")


class WorkerState(enum.Enum):
    """A worker goes through these in order, and back to STARTING when its actor fails.

    Only collectors have all of them.
    """

    STARTING = enum.auto()  # Its actor is being placed, or builds its envs and its policy.
    PENDING = enum.auto()  # Its actor waits for an autoscaler to add a node.
    READY = enum.auto()  # It is set up, and waits to be admitted to the run.
    CONNECTING = enum.auto()  # It is getting its consumer and its weights.
    RUNNING = enum.auto()
    RETIRING = enum.auto()  # It finishes its rollout, and closes its envs.
    DRAINING = enum.auto()  # It only holds its last rollouts, until they are stored.
    STOPPED = enum.auto()


class Worker(ABC):
    """One role in a buffer or pipeline, and the actors that fill it one after the other.

    It lives on the background loop.

    Attributes:
        demand: What its actor asks for, while it is PENDING.
    """

    state = WorkerState.STARTING
    demand: Demand | None = None

    @abstractmethod
    async def start(self) -> None:
        """Start an actor, and end by entering RUNNING."""

    @abstractmethod
    async def watch(self) -> None:
        """Wait until the actor fails, and raise why."""

    @abstractmethod
    async def stop(self) -> None:
        """End the actor, if there is one."""

    @abstractmethod
    def before_restart(self, error: Exception, attempt: int) -> str | None:
        """Count a restart, and return the name to log it under. Raise to give up.

        None means that no successor is needed. `attempt` counts the starts that have just failed.
        """

    def enter(self, state: WorkerState) -> None:
        self.state = state

    def note_pending(self, demand: Demand | None) -> None:
        """The runtime calls this when the actor begins or ceases to wait for a node."""
        self.demand = demand
        if self.state in (WorkerState.STARTING, WorkerState.PENDING):
            self.enter(WorkerState.STARTING if demand is None else WorkerState.PENDING)

    async def supervise(self) -> None:
        """Keep an actor running, and start the first one if need be. Raises if it gives up."""
        attempt = 0
        while self.state is not WorkerState.STOPPED:
            try:
                if self.state is not WorkerState.RUNNING:
                    await self.start()
                attempt = 0
                await self.watch()
            except (HeadraceError, ConnectionError) as error:
                if who := self.before_restart(error, attempt):
                    failure, attempt = Failure.of(error), attempt + 1
                    _log.warning("Restarting %s: %s", who, failure.message)
                    _log.debug("%s", failure.trace)
                self.enter(WorkerState.STARTING if who else WorkerState.STOPPED)
            await self.stop()


async def race(*work: Awaitable[object]) -> None:
    """Run all until the first returns or raises. The others have ended when this does the same."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await stop(*tasks)
    next(task for task in tasks if task in done).result()
