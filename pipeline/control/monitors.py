"""The driver's side of the monitors, which gather the collectors' heartbeats on each node."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any

from headrace.actors.collect.monitor import Digest, Monitor
from headrace.actors.runtime.deadline import answered
from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.heartbeat import HEARTBEAT, IDLE_HEARTBEAT
from headrace.actors.runtime.runtime import Actor, Answer
from headrace.control.supervisor import Worker
from headrace.storage.errors import HeadraceError

if TYPE_CHECKING:
    from headrace.control.collectors import CollectorWorker
    from headrace.control.crew import Crew

FEW = 8  # Up to so many collectors, the driver is their monitor, which spares a process a node.
_DIGEST_EVERY = 1.0  # Seconds.
_SILENT = 30.0
_DRIVER = "driver"


class _InDriver(Actor[Monitor]):
    """A monitor on the caller's own loop."""

    node = _DRIVER

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    async def _send(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], *, repeatable: bool
    ) -> Answer:
        return await getattr(self._monitor, method)(*args, **kwargs), None

    def kill(self) -> None:
        self._monitor.close()


class Monitors:
    """Starts a node's monitor with its first collector."""

    def __init__(self, crew: "Crew") -> None:
        self.by_node: dict[str, MonitorWorker] = {}
        self._crew = crew
        self._starting = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def on(self, node: str) -> "MonitorWorker":
        crew, runtime = self._crew, self._crew.plan.runtime
        if runtime.shares_process or len(crew.collectors) + len(crew.joining) <= FEW:
            node = _DRIVER
        async with self._starting[node]:
            if node not in self.by_node:
                make = partial(Monitor, crew.plan.step_timeout)
                actor: Actor[Monitor]
                if node == _DRIVER:
                    actor = _InDriver(make())
                else:
                    actor = await runtime.spawn("monitor", make, node=node)
                self.by_node[node] = MonitorWorker(crew, actor)
                crew.supervisor.add(self.by_node[node])
            return self.by_node[node]

    async def poll(self) -> None:
        """Ask the collectors for news now, and wait a moment for it."""
        if polls := [monitor.poll() for monitor in self.by_node.values() if monitor.collectors]:
            await asyncio.wait(polls, timeout=4 * HEARTBEAT)

    async def keep_only(self, nodes: Collection[str]) -> None:
        unused = self.by_node.keys() - {*nodes, _DRIVER}
        await self._crew.supervisor.remove(*map(self.by_node.pop, unused))


class MonitorWorker(Worker):
    """A monitor that fails is dropped. Its collectors go on, and get a new one."""

    def __init__(self, crew: "Crew", actor: Actor[Monitor]) -> None:
        self.collectors: dict[int, CollectorWorker] = {}  # By their actors' streams.
        self._crew, self._actor, self._heard = crew, actor, 0
        self._polls: set[asyncio.Task[None]] = set()
        timeout = crew.plan.step_timeout
        self._least = 0.0 if actor.node == _DRIVER else _DIGEST_EVERY
        self._limit = timeout and min(timeout, _SILENT) + IDLE_HEARTBEAT

    def __str__(self) -> str:
        return f"the monitor on node {self._actor.node[:8]}"

    async def watch(self, collector: "CollectorWorker") -> None:
        self.collectors[key := collector.stream] = collector
        with contextlib.suppress(HeadraceError):  # Its own heartbeat finds out what is wrong.
            arguments = key, collector.actor, str(collector), collector.heard
            await self._actor.call(Monitor.watch, *arguments)

    async def heartbeat(self) -> None:
        call = self._actor.call(Monitor.heartbeat, self._heard, self._least)
        self._absorb(await answered(call, str(self), "answer", self._limit))

    def poll(self) -> asyncio.Task[None]:
        async def ask() -> None:
            with contextlib.suppress(HeadraceError):
                self._absorb(await self._actor.call(Monitor.poll, self._heard))

        self._polls.add(task := asyncio.ensure_future(ask()))
        task.add_done_callback(self._polls.discard)
        return task

    def _absorb(self, digests: dict[int, Digest]) -> None:
        crew, collectors = self._crew, self.collectors
        for number, digest in digests.items():
            if number <= self._heard or self.dropped:
                continue
            self._heard = number
            for cause, message in digest.warnings.items():
                crew.warnings.once(cause, message)
            crew.progress.add(digest.episodes, digest.times)
            for key, standing in digest.standings.items():
                if collector := collectors.get(key):
                    collector.note(*standing)
            for key, fault in digest.faults.items():
                if collector := collectors.get(key):
                    collector.fail(fault)
        crew.changed.notify()

    def before_restart(self, failure: Failure, attempt: int) -> str:
        return str(self)

    async def retire(self) -> None:
        self.dropped = True
        self._actor.kill()
        if (by_node := self._crew.monitors.by_node).get(self._actor.node) is self:
            del by_node[self._actor.node]
        for collector in self.collectors.values():
            collector.wake()
