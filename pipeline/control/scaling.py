"""Changing the number of collectors: on `scale`, and as an autoscaler's nodes arrive.

Invariant: one change is under way at a time, and it runs to its end. Collectors are added at the
end and retired from it, and a retired one has closed its envs before the next change begins. So
no two live envs have one `env_index`.
"""

import asyncio
import logging
from collections.abc import Callable

from headrace.actors.collect.monitor import Fault
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.failure import ActorLostError, Failure
from headrace.actors.runtime.heartbeat import HEARTBEAT
from headrace.control.collectors import CollectorWorker
from headrace.control.crew import Crew
from headrace.control.workers import first_start
from headrace.storage.errors import OptionError
from headrace.storage.threads import stop, together

_DRAIN = 2.0  # Seconds that `scale` waits for retired collectors' last rollouts to be stored.

_log = logging.getLogger("headrace")


class Scaling:
    """Lives on the background loop. Call `launch`, and keep `follow` running while collecting."""

    def __init__(self, crew: Crew) -> None:
        self._crew, self._running, self._over = crew, False, False
        self._launches: dict[CollectorWorker, asyncio.Task[None]] = {}  # Of `crew.joining`.
        self._drains: dict[CollectorWorker, asyncio.Task[None]] = {}  # Of `crew.leaving`.
        self._changes: set[asyncio.Task[None]] = set()
        self._changing = asyncio.Lock()

    async def launch(self) -> None:
        """Start the first collectors. Of a pipeline that can scale, one is enough to begin."""
        crew = self._crew
        await self._launch(count := crew.wanted, least=count if crew.plan.why_fixed else 1)
        self._join(self._ready())
        self._running = True

    async def scale(self, count: int, guard: Callable[[], object]) -> None:
        """`guard` raises once the pipeline has failed or closed."""
        if reason := self._crew.plan.why_fixed:
            raise OptionError(f"scale() can't change this pipeline's collectors: {reason}")
        guard()
        self._changes.add(change := asyncio.ensure_future(self._scale(count)))
        change.add_done_callback(self._changes.discard)
        deadline = Deadline("scale()", slow=True)
        while not (await asyncio.wait([change], timeout=deadline.allow(self._holdup())))[0]:
            guard()
        failure = change.cancelled() or change.exception()
        guard()
        if failure:
            change.result()

    def _holdup(self) -> str:
        if self._crew.leaving and not self._crew.joining:
            return "the retired collectors to finish their rollouts and close their envs."
        return "the collectors to start, and to share out the steps."

    async def _scale(self, count: int) -> None:
        async with self._changing:
            crew = self._crew
            if count > crew.wanted:
                await self._grow(count)
            else:
                await self._shrink(count)
            await self._settle()
            draining = [task for each, task in self._drains.items() if each.done]
            if draining := draining if crew.feed.held_up else list(self._drains.values()):
                await asyncio.wait(draining, timeout=_DRAIN)
            if self._over:
                await self.drop_pending()

    async def _grow(self, count: int) -> None:
        crew, before, lingering = self._crew, self._crew.wanted, dict(self._drains)
        crew.plan.runtime.check_room("scale() by num_collectors", count - before, "Add fewer.")
        try:
            await self._launch(count)
            await self._admit()
        except Exception as error:
            await self._shrink(before)
            if not (isinstance(error, OptionError) and lingering):
                raise
            # Retired actors may hold the room. Others take anew the steps that those still have.
            for collector in lingering:
                await collector.retire()
                collector.fail(Fault(Failure.of(error), answers=False))
            await together(*self._drains.values())
            await self._grow(count)

    async def _launch(self, count: int, least: int = 0) -> None:
        """Return when each new collector is ready or pending, and `least` of them are ready."""
        crew, crew.wanted = self._crew, count
        for index in range(len(crew.collectors) + len(crew.joining), count):
            crew.joining.append(new := CollectorWorker(crew, index, crew.job_of(index)))
            self._launches[new] = asyncio.ensure_future(first_start(new, self._start(new)))
            self._launches[new].add_done_callback(lambda _: crew.stirred.set())
        while True:
            crew.stirred.clear()
            settled = all(each.pending or task.done() for each, task in self._launches.items())
            if len(self._ready()) >= least and settled:
                return
            await crew.stirred.wait()

    async def _start(self, collector: CollectorWorker) -> None:
        """Once the pipeline runs, a collector that dies while it starts is restarted."""
        while True:
            try:
                return await collector.launch()
            except ActorLostError as error:
                if not self._running:
                    raise
                who = collector.before_restart(Failure.of(error), collector.restarts)
                _log.warning("Restarting %s: %s", who, error)
                await collector.retire()

    def _ready(self) -> list[CollectorWorker]:
        """The first collectors that are joining, as far as all are set up. Raises if any failed."""
        for task in self._launches.values():
            if task.done():
                task.result()
        joining = self._crew.joining
        late = (place for place, each in enumerate(joining) if not self._launches[each].done())
        return joining[: next(late, None)]

    async def _admit(self) -> None:
        crew = self._crew
        if not (ready := self._ready()):
            return
        for each, writer in zip(ready, await crew.feed.new_writers(len(ready)), strict=True):
            each.writer = writer
        crew.place()
        await together(*(each.unless_lost(each.connect(each.writer)) for each in ready))
        while behind := [each for each in ready if each.missed]:
            await together(*(each.unless_lost(each.catch_up()) for each in behind))
        self._join(ready)
        crew.budget.uneven = True
        await together(*(each.meet_server() for each in ready))

    def _join(self, ready: list[CollectorWorker]) -> None:
        self._crew.collectors += ready
        del self._crew.joining[: len(ready)]
        for each in ready:
            del self._launches[each]

    async def _shrink(self, count: int) -> None:
        crew, crew.wanted = self._crew, count
        kept = max(0, count - len(crew.collectors))
        unborn, crew.joining[kept:] = crew.joining[kept:], []
        retired, crew.collectors[count:] = crew.collectors[count:], []
        crew.leaving += unborn + retired
        for each in unborn + retired:
            each.leaving = True
        await stop(*map(self._launches.pop, unborn))
        await crew.supervisor.release(*retired)
        await together(*(each.wind_down() for each in unborn + retired))
        for each in unborn + retired:
            self._drains[each] = asyncio.ensure_future(self._drain(each))
        crew.place()
        crew.budget.uneven = True

    async def _drain(self, collector: CollectorWorker) -> None:
        await collector.drain()
        await collector.give_up()
        self._crew.forget(collector)
        del self._drains[collector]

    async def _settle(self) -> None:
        if self._crew.budget.uneven:
            await self._crew.monitors.poll()
            await self._crew.budget.share_out()
            await self._crew.free_unused_nodes()
            self._crew.stir()

    async def follow(self) -> None:
        """Take in the collectors that were pending, and share out steps that have come free."""
        while True:
            await asyncio.sleep(HEARTBEAT)
            async with self._changing:
                if not self._crew.feed.homeless:  # It would keep `scale` from making room.
                    await self._admit()
                await self._settle()

    async def drop_pending(self) -> None:
        """Collecting is over, so ask for no more nodes."""
        crew = self._crew
        self._over = True
        if late := [each for each in crew.joining if each.pending or not self._changes]:
            dropped = crew.joining[(first := crew.joining.index(late[0])) :]
            del crew.joining[first:]
            crew.wanted -= len(dropped)
            await stop(*map(self._launches.pop, dropped))
            crew.stirred.set()
            await asyncio.gather(*(each.retire() for each in dropped))

    async def close(self) -> None:
        crew = self._crew
        await stop(*self._changes)
        await stop(*self._launches.values(), *self._drains.values())
        members = crew.members + crew.joining + crew.leaving
        await asyncio.gather(*(each.retire() for each in members))
