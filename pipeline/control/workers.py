"""How collectors and inference actors are started, watched and replaced.

A successor gets the current weights, a fresh seed, and the steps that its predecessor left undone.
"""

import contextlib
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from headrace.actors.collect.collector import Collector, Job, Ready, Report
from headrace.actors.options import Context
from headrace.actors.policy.inference import Inference
from headrace.actors.policy.weight_store import Address
from headrace.actors.runtime.deadline import answered
from headrace.actors.runtime.failure import ActorLostError, Failure
from headrace.actors.runtime.runtime import Actor
from headrace.actors.transport.queue import Source
from headrace.control.supervisor import Worker
from headrace.storage.errors import HeadraceError, StallError, WorkerError

if TYPE_CHECKING:
    from headrace.control.crew import Crew

A = TypeVar("A", Collector, Inference)
T = TypeVar("T")

HEARTBEAT = 0.25  # Seconds between an actor's answers.
_IDLE_HEARTBEAT = 1.0  # The same for a collector that has stored nothing meanwhile.
_SET_UP = 60.0  # Seconds beyond `step_timeout` for imports, factories and compiling.
_STOP = 5.0  # Seconds for a collector to finish its step when it is closed.
_CLOSE = 30.0  # Seconds for one env to close.


class Member(Worker, Generic[A]):
    """A place that runs the user's code. It is restarted up to `max_restarts` times."""

    role: Literal["collector", "inference"]
    actor: Actor[A]
    store: Address

    def __init__(self, crew: "Crew", index: int) -> None:
        self.index: int = index
        self.restarts: int = 0
        self._crew: Crew = crew
        self._plan = crew.plan
        self._answers = False

    def __str__(self) -> str:
        return f"{'inference actor' if self.role == 'inference' else self.role} {self.index}"

    @abstractmethod
    async def launch(self) -> None:
        """Start an actor, and have it build its envs or its policy."""

    @abstractmethod
    async def _close(self) -> None:
        """Let the actor end its work."""

    async def _spawn(self, factory: Callable[[Context], A], count: int, device: str) -> None:
        seed = self._crew.seed_of(self.role == "inference", self.index, self.restarts)
        self.actor = await self._plan.runtime.spawn(
            self.role,
            partial(factory, Context(self.index, count, seed)),
            index=self.index,
            device=device,
        )
        self._answers = True

    async def ask(self, call: Awaitable[T], what: str, spare: float = _SET_UP) -> T:
        """Await the actor's answer, for up to `spare` seconds beyond `step_timeout`."""
        timeout = self._plan.step_timeout
        try:
            return await answered(call, str(self), what, timeout and timeout + spare)
        except ActorLostError:
            self._answers = False
            raise
        except StallError as error:
            self._answers = False
            raise WorkerError(f"{error} If that is normal, raise step_timeout.") from None

    def _check_weights(self) -> None:
        if not self._crew.stores.serves(self.actor.node, self.store):
            raise WorkerError("The relay of its weights died or hung.")

    def before_restart(self, failure: Failure, attempt: int) -> str:
        self._crew.feed.check()  # If the buffer is gone, that is the cause.
        who, most = str(self).capitalize(), self._plan.max_restarts
        if failure.permanent:
            raise failure.blame(f"{who} failed").error()
        if self.restarts >= most:
            raise failure.blame(f"{who} failed, and max_restarts={most} is used up").error()
        self.restarts += 1
        return f"{self} ({self.restarts} of {most})"

    async def retire(self) -> None:
        try:
            if self._answers:
                self._answers = False
                with contextlib.suppress(HeadraceError):
                    await self._close()
        finally:
            if hasattr(self, "actor"):
                self.actor.kill()


class CollectorWorker(Member[Collector]):
    """A collector's place. Counts are of its own steps.

    Attributes:
        writer: The number under which its rollouts are stored, the same after a restart.
        report: The present actor's newest.
    """

    role = "collector"
    ready: Ready

    def __init__(self, crew: "Crew", index: int, job: Job) -> None:
        super().__init__(crew, index)
        self.position = self.quota = self.writer = 0
        self.report: Report | None = None
        self._job, self._started = job, False

    @property
    def done(self) -> bool:
        return self.position >= self.quota

    def source(self, queue: str) -> Source:
        return Source(self.actor, queue, self.ready.addresses[queue])

    async def launch(self) -> None:
        job, self.report, self._started = self._job, None, False
        device = job.policy.acting.device if job.policy and not job.central else "cpu"
        await self._spawn(partial(Collector, job), len(self._crew.collectors), device)
        attributes = list(self._crew.steering.attributes.values())
        self.ready = await self.ask(self.actor.call(Collector.setup, attributes), "set up")

    async def restart(self) -> None:
        await self.launch()
        await self._crew.connect(self, (await self._crew.feed.new_writers(1))[0])

    async def heartbeat(self) -> None:
        if not self._started:  # Here, as its first step may end or hang it.
            self._started = True
            await self.ask(self.actor.call(Collector.start), "take one step", HEARTBEAT)
        call = self.actor.call(Collector.heartbeat, HEARTBEAT, _IDLE_HEARTBEAT)
        self._absorb(report := await self.ask(call, "take one step", _IDLE_HEARTBEAT))
        if report.failure:
            raise report.failure.error()
        self._check_weights()
        with contextlib.suppress(HeadraceError):  # The next heartbeats find out what is wrong.
            await self._crew.feed.follow(self.index)

    async def poll(self) -> None:
        """Ask for a report now."""
        actor = self.actor
        with contextlib.suppress(HeadraceError):
            report = await actor.call(Collector.report)
            if actor is self.actor:
                self._absorb(report)

    def _absorb(self, report: Report) -> None:
        times: dict[str, float] = {}
        if self.report is None or report.number > self.report.number:
            before = self.report.times if self.report else {}
            times = {
                name: seconds - before.get(name, 0.0) for name, seconds in report.times.items()
            }
            self.report = report
        self._warn(report.warnings)
        self._crew.progress.add(report.episodes, times)
        self.position = max(self.position, report.position)
        self._crew.changed.notify()

    def _warn(self, warnings: Mapping[Hashable, str]) -> None:
        for cause, message in warnings.items():
            self._job.warnings.once(cause, message)

    async def _close(self) -> None:
        self._warn(await answered(self.actor.call(Collector.stop), str(self), "stop", _STOP))
        while await answered(self.actor.call(Collector.close), str(self), "close an env", _CLOSE):
            pass


class InferenceWorker(Member[Inference]):
    role = "inference"

    def __init__(self, crew: "Crew", index: int, job: Job) -> None:
        super().__init__(crew, index)
        assert job.policy is not None
        assert crew.plan.central is not None
        self._factory = partial(Inference, job.policy, crew.plan.central)

    async def launch(self) -> None:
        await self._spawn(self._factory, len(self._crew.servers), self._plan.acting.device)
        await self.ask(self.actor.call(Inference.setup), "set up")

    async def probe(self) -> None:
        call = self.actor.call(Inference.probe, self._crew.collectors[0].ready.interface)
        self._crew.signature = await self.ask(call, "try the policy")

    async def connect(self) -> None:
        crew = self._crew
        self.store = await crew.stores.on(self.actor.node)
        await self.ask(self.actor.call(Inference.start, self.store), "start")
        self.restarting = False
        for collector in crew.collectors[self.index :: len(crew.servers)]:
            await self.introduce(collector)

    async def introduce(self, collector: CollectorWorker) -> None:
        """If either side is down now, this is done again when that side restarts."""
        if not self.restarting:
            source, node = collector.source("requests"), self.actor.node
            with contextlib.suppress(WorkerError):
                call = self.actor.call(Inference.serve, collector.index, source, node)
                await self.ask(call, "take a collector's requests", HEARTBEAT)

    async def restart(self) -> None:
        await self.launch()
        await self.probe()
        await self.connect()

    async def heartbeat(self) -> None:
        call = self.actor.call(Inference.heartbeat, HEARTBEAT, _IDLE_HEARTBEAT)
        await self.ask(call, "take one step", _IDLE_HEARTBEAT)
        self._check_weights()

    async def _close(self) -> None:
        await answered(self.actor.call(Inference.stop), str(self), "stop", _STOP)
