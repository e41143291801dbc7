"""The workers that run the user's code: collectors and inference actors.

Each has one task, which starts an actor, tells it what the worker set wants of it, and replaces it
when it fails. A successor gets the current weights, a fresh seed, and the steps left undone.
"""

import asyncio
import contextlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic, Literal, TypeVar

import numpy as np

from headrace.actors.collect.collector import (
    Assignment,
    Collector,
    CollectorConfig,
    CollectorInfo,
    seeds_of,
)
from headrace.actors.collect.journal import CollectorStatus
from headrace.actors.envs.steering import Answer, EnvRequest
from headrace.actors.options import Context
from headrace.actors.policy.server import InferenceServer
from headrace.actors.policy.spec import Signature
from headrace.actors.runtime.deadline import HEARTBEAT, Deadline, answered
from headrace.actors.runtime.failure import ActorLostError, Failure
from headrace.actors.runtime.runtime import Actor
from headrace.actors.transport.queue import QueueAddress
from headrace.control.agents import AgentLink, Agents
from headrace.control.budget import Grant
from headrace.control.config import PipelineConfig
from headrace.control.routing import Consumer
from headrace.control.supervisor import Worker, WorkerState, race
from headrace.storage.errors import (
    CapacityError,
    DeviceError,
    DiskError,
    HeadraceError,
    OptionError,
    StallError,
    WorkerError,
)
from headrace.storage.threads import stop

A = TypeVar("A", Collector, InferenceServer)
T = TypeVar("T")

_STOP = 5.0  # Seconds for an actor to finish its step when it is closed.
_CLOSE = 30.0  # Seconds for one env to close.
_SET_UP = 60.0  # Seconds beyond `step_timeout` for imports, factories and compiling.
_ANSWER = 1.0  # The same for any other answer.
_COMPARED = 128  # Of each collector's envs, so many have seeds that no other env has.
_RAISE_TIMEOUT = "If that is normal, raise step_timeout."


class RunState:
    """What all workers of a run share. The worker set fills it in as the run starts.

    Attributes:
        earlier_steps: The steps of the runs that this one goes on from.
        wanted: How many collectors there should be.
        attributes: What `set_attr` has set, oldest first, for envs that are built later.
        changed: Is set when a worker's state has changed, to have the worker set look at it.
        first: The first collector that was set up, once `has_first` is set.
        opened: Is set when there are `agents`, a `consumer` and a `signature`.
        collecting: Whether the run has started, and `finished` whether its budget is stored.
    """

    first: CollectorInfo
    agents: Agents
    consumer: Consumer
    signature: Signature

    def __init__(self, config: PipelineConfig, earlier_steps: int) -> None:
        self.config, self.earlier_steps, self.wanted = config, earlier_steps, 0
        self.attributes: dict[str, EnvRequest] = {}
        self.changed, self.has_first, self.opened = (asyncio.Event() for _ in range(3))
        self.collecting = self.finished = False
        self._starts = Counter[tuple[str, int]]()
        self._env_seeds: dict[tuple[str, int], set[int]] = {}
        self._seeds_in_use: set[int] = set()

    def new_seed(self, role: str, index: int) -> int:
        """A seed for a worker's next actor. Of thousands of envs, two could share one by chance."""
        worker, envs = (role, index), min(self.config.envs_per_collector, _COMPARED)
        self._seeds_in_use -= self._env_seeds.get(worker, set())
        while True:
            place = role == "inference", index, self._starts[worker]
            entropy = [self.config.seed, self.earlier_steps, *place]
            seed = int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)
            self._starts[worker] += 1
            if self._seeds_in_use.isdisjoint(seeds := set(seeds_of(seed, envs))):
                self._env_seeds[worker] = seeds
                self._seeds_in_use |= seeds
                return seed


class PipelineWorker(Worker, Generic[A]):
    """It is restarted up to `max_restarts` times.

    Attributes:
        actor: Its newest actor, which may have ended.
        has_run: Whether one of its actors has ever got as far as RUNNING.
        task: Supervises it. It ends with an error if the worker fails for good.
    """

    role: Literal["collector", "inference"]
    _agent: AgentLink

    def __init__(self, shared: RunState, index: int) -> None:
        self.index: int = index
        self.restarts: int = 0
        self.has_run: bool = False
        self.actor: Actor[A] | None = None
        self._shared: RunState = shared
        self._responsive: bool = False
        self._ending: asyncio.Task[None] | None = None
        self._woken: asyncio.Event = asyncio.Event()
        self._begin(self.supervise())

    def __str__(self) -> str:
        return f"{'inference actor' if self.role == 'inference' else self.role} {self.index}"

    def _begin(self, work: Awaitable[None]) -> None:
        self.task: asyncio.Future[None] = asyncio.ensure_future(work)
        self.task.add_done_callback(lambda _: self._shared.changed.set())

    def enter(self, state: WorkerState) -> None:
        self.state, self.has_run = state, self.has_run or state is WorkerState.RUNNING
        self._shared.changed.set()

    def wake(self) -> None:
        """Have it look at what is wanted of it."""
        self._woken.set()

    async def _sleep(self) -> None:
        await self._woken.wait()
        self._woken.clear()

    async def _spawn(self, factory: Callable[[], A], device: str) -> Actor[A]:
        actor = await self._shared.config.runtime.spawn(
            self.role, factory, index=self.index, device=device, on_pending=self.note_pending
        )
        self.actor, self._responsive, self._ending = actor, True, None
        self._shared.changed.set()
        return actor

    def _context(self, count: int) -> Context:
        return Context(self.index, count, self._shared.new_seed(self.role, self.index))

    async def _ask(self, call: Awaitable[T], what: str, spare: float = _SET_UP) -> T:
        """Await the actor's answer, for up to `spare` seconds beyond `step_timeout`."""
        timeout = self._shared.config.step_timeout
        try:
            return await answered(call, str(self), what, timeout and timeout + spare)
        except StallError as error:
            self._responsive = False
            raise WorkerError(f"{error} {_RAISE_TIMEOUT}") from None

    def before_restart(self, error: Exception, attempt: int) -> str | None:
        shared, failure, who = self._shared, Failure.of(error), str(self).capitalize()
        if shared.finished and self.has_run:
            return None
        if shared.collecting:
            shared.consumer.check()  # If the buffer is gone, that is the cause.
        # Before its first run, an error is the user's to mend. A death may be anybody's doing.
        died = isinstance(error, ConnectionError) or self.state is WorkerState.CONNECTING
        if not (self.has_run or (shared.collecting and died and not failure.permanent)):
            if isinstance(error, OptionError | DeviceError | CapacityError | DiskError):
                raise error
            raise failure.blame(f"{who} failed to start").error() from None
        if failure.permanent:
            raise failure.blame(f"{who} failed").error() from None
        if shared.config.repeatable:
            final = f"{who} failed, and repeatable=True allows no restart"
            raise failure.blame(final).error() from None
        if self.restarts >= (most := shared.config.max_restarts):
            used_up = f"{who} failed, and max_restarts={most} is used up"
            raise failure.blame(used_up).error() from None
        self.restarts += 1
        return f"{self} ({self.restarts} of {most})"

    async def stop(self) -> None:
        """It runs to its end even if the caller is cancelled."""
        if self.actor:
            self._ending = self._ending or asyncio.ensure_future(self._end(self.actor))
            await asyncio.shield(self._ending)

    async def _end(self, actor: Actor[A]) -> None:
        try:
            if self._responsive:
                with contextlib.suppress(HeadraceError):
                    await self._close(actor)
        finally:
            actor.kill()

    @abstractmethod
    async def _close(self, actor: Actor[A]) -> None:
        """Let the actor end its work."""


class InferenceWorker(PipelineWorker[InferenceServer]):
    """The worker set keeps `clients` up to date: its collectors' queues, by their index."""

    role = "inference"
    signature: Signature

    def __init__(self, shared: RunState, index: int, config: CollectorConfig) -> None:
        super().__init__(shared, index)
        self.clients: dict[int, QueueAddress] = {}
        self._recipe = config.policy

    async def start(self) -> None:
        shared, central = self._shared, self._shared.config.central
        assert self._recipe is not None
        assert central is not None
        factory = partial(InferenceServer, self._recipe, central, self._context(central.actors))
        actor = await self._spawn(factory, shared.config.acting.device)
        await self._ask(actor.call(InferenceServer.setup), "set up")
        await shared.has_first.wait()
        call = actor.call(InferenceServer.probe, shared.first.interface)
        self.signature = await self._ask(call, "try the policy")
        self.enter(WorkerState.READY)
        await shared.opened.wait()
        self._agent = await shared.agents.on(actor.node)
        await self._ask(actor.call(InferenceServer.start, self._agent.address), "start")
        self.enter(WorkerState.RUNNING)

    async def watch(self) -> None:
        assert self.actor is not None
        work = self._keep_asking(self.actor), self._keep_serving(self.actor)
        await race(*work, self._agent.until_lost())

    async def _keep_asking(self, actor: Actor[InferenceServer]) -> None:
        while True:
            await self._ask(actor.call(InferenceServer.check), "take one step", _ANSWER)
            await asyncio.sleep(HEARTBEAT)

    async def _keep_serving(self, actor: Actor[InferenceServer]) -> None:
        served: dict[int, QueueAddress] = {}
        while True:
            try:
                for index, queue in self.clients.items():
                    if served.get(index) is not queue:
                        await actor.call(InferenceServer.serve, index, queue, actor.node)
                        served[index] = queue
            except WorkerError:  # If either side is down, it restarts meanwhile.
                await asyncio.sleep(HEARTBEAT)
            else:
                await self._sleep()

    async def _close(self, actor: Actor[InferenceServer]) -> None:
        await answered(actor.call(InferenceServer.stop), str(self), "stop", _STOP)


class CollectorWorker(PipelineWorker[Collector]):
    """`on_placed` is called when its actor has a node, and may still change its index.

    Attributes:
        writer: The number under which its rollouts are stored, or 0 until it is first admitted.
        stream: The newest actor's own number, which tops its episodes' ids.
        first_env: The `env_index` of its first env.
        queues: The newest actor's queues, by name.
    """

    role = "collector"
    info: CollectorInfo

    def __init__(
        self,
        shared: RunState,
        index: int,
        config: CollectorConfig,
        on_placed: Callable[["CollectorWorker"], None],
    ) -> None:
        super().__init__(shared, index)
        self.grant, self.status = Grant(), CollectorStatus()
        self.writer = self.stream = self.first_env = 0
        self.queues: dict[str, QueueAddress] = {}
        self._config, self._on_placed = config, on_placed
        self._watched_by: AgentLink | None = None
        self._told: tuple[int, int] | None = None  # The target and `random_until` that it has.
        self._faults = asyncio.Queue[str]()

    @property
    def knows_its_grant(self) -> bool:
        return self._told == (self.grant.target, self.grant.random_until)

    async def start(self) -> None:
        shared, config = self._shared, self._config
        await self._disconnect()
        actor = await self._spawn(partial(Collector, config), shared.config.collector_device)
        self._on_placed(self)
        attributes = list(shared.attributes.values())
        call = actor.call(Collector.setup, self._context(shared.wanted), attributes)
        self.info = await self._ask(call, "set up")
        self.grant.envs = self.info.envs
        self.queues = {n: QueueAddress(actor, n, at) for n, at in self.info.addresses.items()}
        self.enter(WorkerState.READY)
        while self.state is WorkerState.READY:
            await self._sleep()
        for request in shared.attributes.values():  # Those that were set while it built its envs.
            if request not in attributes:
                await self._ask(actor.call(Collector.steer, request), "set an attribute")
        await self._connect(actor)
        self.enter(WorkerState.RUNNING)

    def admit(self, stream: int) -> None:
        self.writer, self.stream = self.writer or stream, stream
        self.enter(WorkerState.CONNECTING)
        self.wake()

    async def _connect(self, actor: Actor[Collector]) -> None:
        shared, grant = self._shared, self.grant
        stored = await shared.consumer.connect(self.writer, self.queues["rollouts"])
        grant.position = max(grant.position, stored)
        self._agent = await shared.agents.on(actor.node)
        signature = self.info.signature or shared.signature
        assignment = Assignment(
            self._agent.address, signature, self.first_env, self.stream, grant.position
        )
        if schema := await self._ask(actor.call(Collector.start, assignment), "set up"):
            await shared.consumer.expect(schema)
        self.status, self._told, self._faults = CollectorStatus(), None, asyncio.Queue()
        self._watched_by = self._agent
        await self._agent.watch(self.stream, self.info.journal, self)

    async def _disconnect(self) -> None:
        """With the last actor gone, learn how many of its steps were stored, and count those."""
        stored = await self._shared.consumer.disconnect(self.writer) if self.writer else 0
        if self._watched_by:
            await asyncio.shield(self._watched_by.read({self.stream: stored}))
        self.grant.position, self._watched_by = max(self.grant.position, stored), None

    def note_status(self, status: CollectorStatus) -> None:
        grant, self.status = self.grant, status
        if status.position > grant.position:
            grant.position = status.position
            if grant.position >= grant.limit:
                self._shared.changed.set()

    def note_silence(self, seconds: float) -> None:
        timeout = self._shared.config.step_timeout
        if timeout and seconds > (limit := timeout + _ANSWER) and self._responsive:
            self._responsive = False
            self.abort(f"It hung: it took more than {limit:g} s to take one step. {_RAISE_TIMEOUT}")

    def abort(self, reason: str) -> None:
        """End the actor. The steps that it hasn't stored are taken anew."""
        self._faults.put_nowait(reason)

    async def watch(self) -> None:
        assert self.actor is not None
        await self._watch_during(self._keep_asking(self.actor))

    async def _watch_during(self, work: Awaitable[None]) -> None:
        async def until_aborted() -> None:
            raise WorkerError(await self._faults.get())

        await race(work, self._keep_telling(), until_aborted(), self._agent.until_lost())

    async def _keep_asking(self, actor: Actor[Collector]) -> None:
        """Hear at once when it fails or has used up its grant."""
        position = self.grant.position
        while True:
            position = await actor.call(Collector.wait_until_idle, position)
            await asyncio.shield(self._agent.read({}))

    async def _keep_telling(self) -> None:
        """Pass on each change of its grant, and follow its consumer to another shard."""
        while True:
            while self.state is WorkerState.RUNNING and not self.knows_its_grant:
                await self._tell_grant()
            with contextlib.suppress(HeadraceError):  # It is woken again while it has to follow.
                await self._shared.consumer.follow(self.writer)
            await self._sleep()

    async def _tell_grant(self) -> None:
        assert self.actor is not None
        grant, random = self.grant, None
        target, random_until = grant.target, grant.random_until
        if self._told is None or self._told[1] != random_until:
            random = random_until - grant.position
        limit = await self.actor.call(Collector.grant, target, random)
        if grant.target == target:
            grant.target = limit
        grant.limit, self._told = max(limit, grant.target), (limit, random_until)
        self._shared.changed.set()

    def retire(self) -> None:
        """In place of its supervision: finish the rollout, close the envs, and stop for good."""
        supervision, running = self.task, self.state is WorkerState.RUNNING
        supervision.cancel()
        self.enter(WorkerState.RETIRING)
        self._begin(self._leave(supervision, running=running))

    async def _leave(self, supervision: asyncio.Future[None], *, running: bool) -> None:
        await stop(supervision)
        if running and self.actor:
            with contextlib.suppress(HeadraceError):
                await self._watch_during(self._wind_down(self.actor))
        await self.stop()
        await self._disconnect()
        self.grant.end_at(self.grant.position)
        self.enter(WorkerState.STOPPED)

    async def _wind_down(self, actor: Actor[Collector]) -> None:
        self.grant.end_at(await actor.call(Collector.retire))
        await self._close_envs(actor)
        self.enter(WorkerState.DRAINING)
        await actor.call(Collector.wait_until_idle, -1)

    async def _close(self, actor: Actor[Collector]) -> None:
        warnings = await answered(actor.call(Collector.stop), str(self), "stop", _STOP)
        for cause, message in warnings.items():
            self._config.warnings.once(cause, message)
        await self._close_envs(actor)

    async def _close_envs(self, actor: Actor[Collector]) -> None:
        while await answered(actor.call(Collector.close), str(self), "close an env", _CLOSE):
            pass

    async def come_to_rest(self, pause: Callable[[], int]) -> None:
        """Return once it takes no step, and has stored what it can. `pause` gives its number."""
        stepping = (WorkerState.RUNNING, WorkerState.RETIRING, WorkerState.DRAINING)
        while (number := pause()) and self.state in stepping and self.has_run and self.actor:
            with contextlib.suppress(HeadraceError):
                in_flight = await self.actor.call(Collector.in_flight_at_rest, number)
                if in_flight == 0 or (in_flight and self._shared.consumer.held_up):
                    return
            await asyncio.sleep(0.005)

    async def steer(self, request: EnvRequest, guard: Callable[[], object]) -> Answer:
        """If its actor is lost, its successor is asked, but only one: the call may be the cause."""
        what = f"{'set_attr' if request.sets else 'call'}({request.name!r})"
        deadline, lost = Deadline(what), None
        while True:
            guard()
            actor, state = self.actor, self.state
            if state is WorkerState.STOPPED and self._shared.finished and not request.sets:
                raise WorkerError(f"{what} can't reach {self}, which has finished and died.")
            if self.is_retired or (state is WorkerState.PENDING and request.sets):
                return list  # It has no envs.
            if actor is None or actor is lost or state is not WorkerState.RUNNING:
                await asyncio.sleep(min(0.02, deadline.allow(f"{self} to restart.")))
                continue
            try:
                call = actor.call(Collector.steer, request)
                answer = await deadline.wait(call, f"{self} to answer.")
                if actor is self.actor and self.state is WorkerState.RUNNING:
                    return answer
            except HeadraceError as error:
                guard()
                if self.is_retired:
                    continue
                if isinstance(error, OptionError):
                    raise
                if not isinstance(error, ActorLostError):
                    others = ", though other envs may have the value now" if request.sets else ""
                    failure = Failure.of(error).blame(f"{what} failed in {self}{others}")
                    raise failure.error() from None
                if lost is not None:
                    raise WorkerError(f"{what} failed: {self} died or hung twice in it.") from None
            lost = actor

    @property
    def is_retired(self) -> bool:
        return self.state in (WorkerState.RETIRING, WorkerState.DRAINING, WorkerState.STOPPED)
