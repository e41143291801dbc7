"""A collector's place in a pipeline: how it is filled, watched, refilled and given up.

Invariant: no actor takes steps beyond the place's `quota`. So a quota falls only with the actor's
consent, or while the place is vacant and the consumer has said what it has stored.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from headrace.actors.collect.collector import Assignment, Collector, Job, Ready, Standing
from headrace.actors.collect.monitor import Fault
from headrace.actors.envs.steering import Request
from headrace.actors.runtime.deadline import answered
from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.heartbeat import HEARTBEAT, in_time
from headrace.actors.transport.queue import QueueAddress
from headrace.control.workers import STOP, Member
from headrace.storage.errors import HeadraceError
from headrace.storage.threads import stop, together

if TYPE_CHECKING:
    from headrace.control.crew import Crew
    from headrace.control.monitors import MonitorWorker

_CLOSE = 30.0  # Seconds for one env to close.


class CollectorWorker(Member[Collector]):
    """Counts are of the place's own steps, over all its actors.

    Attributes:
        writer: The number under which its rollouts are stored, the same after a restart.
        stream: The present actor's own number, which tops its episodes' ids.
        random_until: The position up to which it acts at random.
        heard: The number of the present actor's newest report.
        started: Whether the present actor has been told to collect.
        leaving: Whether `scale` has retired it.
        ended: Whether it has then taken its last step.
    """

    role = "collector"
    ready: Ready

    def __init__(self, crew: "Crew", index: int, job: Job) -> None:
        super().__init__(crew, index)
        self.position = self.quota = self.random_until = 0
        self.writer = self.stream = self.heard = 0
        self.started = self.leaving = self.ended = False
        self._job = job
        self._standing: tuple[Any, ...] | None = None
        self._attributes: list[Request] = []
        self._monitor: MonitorWorker | None = None
        self._failure: Failure | None = None
        self._vacant, self._renews = True, False
        self._assigning, self._woken = asyncio.Lock(), asyncio.Event()

    @property
    def done(self) -> bool:
        return self.position >= self.quota

    @property
    def standing(self) -> Standing | None:
        """The present actor's, as last heard."""
        return Standing._make(self._standing) if self._standing else None

    @property
    def rollout_steps(self) -> int:
        return self.ready.envs * self._plan.rollout_length

    def source(self, queue: str) -> QueueAddress:
        return QueueAddress(self.actor, queue, self.ready.addresses[queue])

    async def launch(self) -> None:
        crew, job, index = self._crew, self._job, self.index
        self.heard, self.started, self._standing, self._failure = 0, False, None, None
        device = job.policy.acting.device if job.policy and not job.central else "cpu"
        await self._spawn(partial(Collector, job), crew.wanted, device)
        if self._plan.runtime.may_wait("collector", device):
            crew.move_up(self)
        if self.index != index:
            await self.ask(self.actor.call(Collector.renumber, self._context(crew.wanted)), "start")
        self._attributes = list(crew.steering.attributes.values())
        self.ready = await self.ask(self.actor.call(Collector.setup, self._attributes), "set up")

    @property
    def missed(self) -> list[Request]:
        """What `set_attr` has set since the envs were built, for a collector that is joining."""
        given = self._crew.steering.attributes.values()
        return [] if self._failure else [each for each in given if each not in self._attributes]

    async def catch_up(self) -> None:
        for request in self.missed:
            await self.ask(self.actor.call(Collector.steer, request), "set an attribute")
            self._attributes.append(request)

    async def connect(self, stream: int) -> None:
        """Give a new actor its consumer, its weights and its steps."""
        crew, self.stream = self._crew, stream
        stored = await crew.feed.connect(self.writer, self.source("rollouts"))
        self.position = max(self.position, stored)
        self.store = await crew.stores.on(self.actor.node)
        async with self._assigning:
            self._vacant = False
            assignment = Assignment(
                self.store,
                self.ready.signature or crew.signature,
                sum(each.ready.envs for each in (crew.collectors + crew.joining)[: self.index]),
                stream,
                self.position,
                self.quota,
                self.random_until,
            )
            schema = await self.ask(self.actor.call(Collector.plan, assignment), "set up")
        if schema:
            await crew.feed.expect(schema)

    async def restart(self) -> None:
        await together(self._vacate(), self.launch())
        self._crew.place()
        await self.connect((await self._crew.feed.new_writers(1))[0])
        await self.meet_server()

    async def meet_server(self) -> None:
        if self._crew.servers:
            await self._crew.server_of(self).introduce(self)

    async def _vacate(self) -> None:
        """With the actor gone, learn how many of its steps were stored."""
        self.position = max(self.position, await self._crew.feed.disconnect(self.writer))
        self._vacant = True

    async def heartbeat(self) -> None:
        """Its node's monitor keeps the real one. This waits until there is something to do."""
        if self._renews:
            self._renews, self.restarting = False, True
            await self.retire()
            await self.restart()
            self.restarting = False
        if not self._failure and (self._monitor is None or self._monitor.dropped):
            self.started = True  # Here, as its first step may end or hang it.
            await self.ask(self.actor.call(Collector.start), "take one step", HEARTBEAT)
            self._monitor = await self._crew.monitors.on(self.actor.node)
            await self._monitor.watch(self)
        elif not self._failure:
            await self._woken.wait()
            self._woken.clear()
        if self._failure:
            raise self._failure.error()
        self._check_weights()
        with contextlib.suppress(HeadraceError):  # It is woken again while it needs to follow.
            await self._crew.feed.follow(self.writer)

    def wake(self) -> None:
        self._woken.set()

    def note(self, number: int, standing: tuple[Any, ...]) -> None:
        self.heard, self._standing = number, standing
        self.position = max(self.position, standing[0])
        if self.position >= self.quota:
            self.wake()

    def fail(self, fault: Fault) -> None:
        self._failure, self._answers = fault.failure, self._answers and fault.answers
        self.wake()

    async def unless_lost(self, work: Awaitable[None]) -> None:
        """Leave to the supervisor a failure that a restart may mend."""
        try:
            await work
        except (HeadraceError, ConnectionError) as error:
            if (failure := Failure.of(error)).permanent:
                raise
            self.fail(Fault(failure, answers=True))

    async def limit(self, quota: int) -> bool:
        """Move the quota as near to this as the actor allows. Returns whether it could be asked."""
        async with self._assigning:
            try:
                if self._vacant:
                    self.quota = max(quota, self.position)
                    return True
                if self.restarting:
                    return False
                self.quota = max(quota, self.quota)  # If the answer is lost, it may have agreed.
                call = self.actor.call(Collector.limit, quota)
                self.quota = await in_time(call, str(self), "answer", self._plan.step_timeout, 1.0)
            except HeadraceError:
                return False
            finally:
                self.wake()
        return True

    def renew(self, steps: int) -> None:
        """Give further steps to one that has finished. They need new envs, and so a new actor."""
        self.quota, self.started = self.position + steps, False
        self._renews = self._vacant = True

    async def act_at_random(self, steps: int) -> None:
        self.random_until = self.position + steps
        async with self._assigning:
            if not self._vacant:
                with contextlib.suppress(HeadraceError):
                    call = self.actor.call(Collector.act_at_random, steps)
                    await in_time(call, str(self), "answer", self._plan.step_timeout, 1.0)

    async def wind_down(self) -> None:
        """In the supervisor's place: have it finish its rollout, and close its envs."""
        if self.started and not (self.done or self.restarting or self._renews):
            ending = asyncio.ensure_future(self.actor.call(Collector.retire))
            ending.add_done_callback(lambda _: self.wake())
            with contextlib.suppress(HeadraceError):
                try:
                    if await self._keep(ending.done, unless=self._crew.is_stalled):
                        self.quota, self.ended = ending.result(), True
                        await self._close_envs()
                        return
                finally:
                    ending.cancel() or ending.exception()
        await self.give_up()

    async def drain(self) -> None:
        """Keep the actor until its last rollouts are stored, which may be up to the learner."""
        with contextlib.suppress(HeadraceError):
            await self._keep(lambda: self.done, unless=self._crew.needs_room)

    async def _keep(self, until: Callable[[], bool], *, unless: Callable[[], bool]) -> bool:
        """Watch a retired actor. Returns False early if another may be waiting for its room."""

        async def watch() -> None:
            while not until():
                await self.heartbeat()

        watching = asyncio.ensure_future(watch())
        try:
            while not (await asyncio.wait([watching], timeout=HEARTBEAT))[0]:
                if unless():
                    return False
            watching.result()
            return True
        finally:
            await stop(watching)

    async def give_up(self) -> None:
        """End the actor. The steps that it hasn't stored are left to the others."""
        self.ended = True
        await self.retire()
        await self._vacate()
        self.quota = self.position

    async def retire(self) -> None:
        if self._monitor:
            self._monitor.collectors.pop(self.stream, None)
        self._monitor = None
        await super().retire()

    async def _close(self) -> None:
        warnings = await answered(self.actor.call(Collector.stop), str(self), "stop", STOP)
        for cause, message in warnings.items():
            self._crew.warnings.once(cause, message)
        await self._close_envs()

    async def _close_envs(self) -> None:
        while await answered(self.actor.call(Collector.close), str(self), "close an env", _CLOSE):
            pass
