"""How the actors that run the user's code are started, watched and replaced.

A successor gets the current weights, a fresh seed, and the steps that its predecessor left undone.
"""

import contextlib
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from headrace.actors.collect.collector import Collector, Job
from headrace.actors.options import Context
from headrace.actors.policy.server import InferenceServer
from headrace.actors.policy.spec import Signature
from headrace.actors.policy.weights import Address
from headrace.actors.runtime.deadline import answered
from headrace.actors.runtime.failure import ActorLostError, Failure
from headrace.actors.runtime.heartbeat import HEARTBEAT, IDLE_HEARTBEAT, in_time
from headrace.actors.runtime.runtime import Actor, Demand
from headrace.control.supervisor import Worker
from headrace.storage.errors import (
    CapacityError,
    DeviceError,
    DiskError,
    HeadraceError,
    OptionError,
    StallError,
    WorkerError,
)

if TYPE_CHECKING:
    from headrace.control.collectors import CollectorWorker
    from headrace.control.crew import Crew

A = TypeVar("A", Collector, InferenceServer)
T = TypeVar("T")

STOP = 5.0  # Seconds for an actor to finish its step when it is closed.
_SET_UP = 60.0  # Seconds beyond `step_timeout` for imports, factories and compiling.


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

    def _context(self, count: int) -> Context:
        return Context(self.index, count, self._crew.new_seed(self.role, self.index))

    async def _spawn(self, factory: Callable[[Context], A], count: int, device: str) -> None:
        self.actor = await self._plan.runtime.spawn(
            self.role,
            partial(factory, self._context(count)),
            index=self.index,
            device=device,
            on_pending=self._note_pending,
        )
        self._answers = True

    def _note_pending(self, demand: Demand | None) -> None:
        self.pending = demand
        self._crew.note_pending(self)

    async def ask(self, call: Awaitable[T], what: str, spare: float = _SET_UP) -> T:
        """Await the actor's answer, for up to `spare` seconds beyond `step_timeout`."""
        try:
            return await in_time(call, str(self), what, self._plan.step_timeout, spare)
        except ActorLostError:
            self._answers = False
            raise
        except StallError as error:
            self._answers = False
            raise WorkerError(str(error)) from None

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


class InferenceWorker(Member[InferenceServer]):
    role = "inference"
    signature: Signature

    def __init__(self, crew: "Crew", index: int, job: Job) -> None:
        super().__init__(crew, index)
        assert job.policy is not None
        assert crew.plan.central is not None
        self._factory = partial(InferenceServer, job.policy, crew.plan.central)
        self._serves = False

    async def launch(self) -> None:
        self._serves = False
        await self._spawn(self._factory, len(self._crew.servers), self._plan.acting.device)
        await self.ask(self.actor.call(InferenceServer.setup), "set up")

    async def probe(self) -> None:
        crew, interface = self._crew, self._crew.collectors[0].ready.interface
        call = self.actor.call(InferenceServer.probe, interface)
        crew.signature = await self.ask(call, "try the policy")

    async def connect(self) -> None:
        crew = self._crew
        self.store = await crew.stores.on(self.actor.node)
        await self.ask(self.actor.call(InferenceServer.start, self.store), "start")
        self._serves = True
        stepping = [each for each in crew.leaving if each.started and not each.ended]
        for collector in stepping + crew.collectors:
            if crew.server_of(collector) is self:
                await self.introduce(collector)

    async def introduce(self, collector: "CollectorWorker") -> None:
        """If either side is down now, this is done again when that side restarts."""
        if self._serves and self._answers:
            source, node = collector.source("requests"), self.actor.node
            with contextlib.suppress(WorkerError):
                call = self.actor.call(InferenceServer.serve, collector.index, source, node)
                await self.ask(call, "take a collector's requests", HEARTBEAT)

    async def restart(self) -> None:
        await self.launch()
        await self.probe()
        await self.connect()

    async def heartbeat(self) -> None:
        call = self.actor.call(InferenceServer.heartbeat, HEARTBEAT, IDLE_HEARTBEAT)
        await self.ask(call, "take one step", IDLE_HEARTBEAT)
        self._check_weights()

    async def _close(self) -> None:
        await answered(self.actor.call(InferenceServer.stop), str(self), "stop", STOP)


async def first_start(member: Member[Any], work: Awaitable[None]) -> None:
    try:
        await work
    except (OptionError, DeviceError, CapacityError, DiskError):
        raise
    except HeadraceError as error:
        raise (
            Failure.of(error).blame(f"{str(member).capitalize()} failed to start").error()
        ) from None
