"""Starting collectors and inference actors, watching them from outside, and restarting them.

Ray's own restarts would replay the first arguments and miss an actor that hangs. Here each actor
has one call outstanding at all times, its heartbeat. An error from it, or no answer in time,
starts a
successor with the current weights, a fresh seed, and the steps that its predecessor left undone.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from headrace.actors.collect.collector import Assignment, Collector, Job, Ready, Report
from headrace.actors.options import Central, Context
from headrace.actors.policy.inference import Inference
from headrace.actors.policy.signature import Signature
from headrace.actors.policy.weight_store import Address
from headrace.actors.runtime.deadline import answered
from headrace.actors.runtime.failure import ActorLostError, Failure
from headrace.actors.runtime.runtime import Actor, Runtime
from headrace.actors.transport.queue import Source
from headrace.control import placement
from headrace.control.feeds import Feed
from headrace.control.progress import Progress
from headrace.control.weights import WeightStores
from headrace.storage.errors import (
    CapacityError,
    DeviceError,
    DiskError,
    HeadraceError,
    OptionError,
    WorkerError,
)
from headrace.storage.threads import together

_HEARTBEAT = 0.25  # Seconds between an actor's answers.
_IDLE_HEARTBEAT = 1.0  # The same for a collector that has stored nothing meanwhile.
_SET_UP = 60.0  # Seconds beyond `step_timeout` for imports, factories and compiling.
_STOP = 5.0  # Seconds for a collector to finish its step when it is closed.
_CLOSE = 30.0  # Seconds for one env to close.

_log = logging.getLogger("headrace")


@dataclass(frozen=True)
class Plan:
    """A run as the supervisor needs it. Steps count from the start of this run."""

    jobs: list[Job]
    central: Central | None
    seeds: tuple[int, ...]
    total_steps: int | None
    random_steps: int
    max_restarts: int
    step_timeout: float | None


@dataclass
class Member:
    """One place in the run, and the actor that fills it now."""

    role: Literal["collector", "inference"]
    index: int
    actor: Actor | None = None
    restarts: int = 0
    store: Address | None = None
    ready: Ready | None = None
    report: Report | None = None
    position: int = 0
    quota: int = 0
    stream: int = 0
    started: bool = True
    restarting: bool = False
    hung: bool = False
    times: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{'inference actor' if self.role == 'inference' else self.role} {self.index}"

    @property
    def live(self) -> Actor:
        assert self.actor is not None
        return self.actor

    def source(self, queue: str) -> Source:
        assert self.ready is not None
        return Source(self.live, queue, self.ready.addresses[queue])


class Supervisor:
    """Call `launch`, set `feed` and `stores`, call `begin`, then run `supervise`."""

    feed: Feed
    stores: WeightStores
    signature: Signature

    def __init__(self, runtime: Runtime, plan: Plan, changed: Callable[[], None]) -> None:
        self.progress = Progress()
        self.collectors = [Member("collector", index) for index in range(len(plan.jobs))]
        count = plan.central.actors if plan.central else 0
        self.servers = [Member("inference", index) for index in range(count)]
        self._runtime, self._plan, self._changed = runtime, plan, changed
        self._polls: dict[int, asyncio.Task[None]] = {}

    async def launch(self) -> None:
        """Start all actors together, and have them build their envs and policies."""
        await together(*(self._first(m, self._spawn(m)) for m in self.collectors + self.servers))
        await together(*(self._first(member, self._probe(member)) for member in self.servers))
        if not self.servers:
            assert self.collectors[0].ready is not None
            assert self.collectors[0].ready.signature is not None
            self.signature = self.collectors[0].ready.signature

    async def _first(self, member: Member, work: Any) -> None:
        try:
            await work
        except HeadraceError as error:
            failure = Failure.of(error)
            if failure.kind in (OptionError, DeviceError, CapacityError, DiskError):
                raise
            raise failure.blame(f"{str(member).capitalize()} failed to start").error() from None

    def _context(self, member: Member) -> Context:
        peers = self.servers if member.role == "inference" else self.collectors
        entropy = [*self._plan.seeds, peers is self.servers, member.index, member.restarts]
        return Context(
            member.index, len(peers), int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)
        )

    async def _spawn(self, member: Member) -> None:
        job, context = self._plan.jobs[member.index % len(self._plan.jobs)], self._context(member)
        local = member.role == "inference" or not job.central
        device = job.policy.acting.device if job.policy and local else "cpu"
        arguments: tuple[Any, ...] = (Collector, job, context)
        if member.role == "inference":
            arguments = (Inference, job.policy, self._plan.central, context)
        member.hung, member.report, member.times = False, None, {}
        member.actor = await self._runtime.spawn(
            member.role, functools.partial(*arguments), index=member.index, device=device
        )
        member.ready = await self._ask(member, "set up", _SET_UP, "setup")

    async def _ask(self, member: Member, what: str, spare: float, method: str, *args: Any) -> Any:
        timeout = self._plan.step_timeout
        try:
            call = member.live.call(method, *args)
            return await answered(call, str(member), what, timeout and timeout + spare)
        except TimeoutError as error:
            member.hung = True
            raise WorkerError(f"{error} If that is normal, raise step_timeout.") from None

    async def _probe(self, server: Member) -> None:
        assert self.collectors[0].ready is not None
        interface = self.collectors[0].ready.interface
        self.signature = await self._ask(server, "try the policy", _SET_UP, "probe", interface)

    async def begin(self) -> None:
        """Connect the actors. They start collecting with `supervise`."""
        sizes = [envs * self._plan.jobs[0].rollout_length for _, envs in self._placed()]
        quotas = placement.quotas(
            self._plan.total_steps, sizes, in_rounds=self._plan.jobs[0].in_rounds
        )
        streams = await self.feed.new_streams(len(sizes))
        for member, quota, stream in zip(self.collectors, quotas, streams, strict=True):
            member.quota, member.stream = quota, stream
        await together(*map(self._connect_server, self.servers))
        await together(*(self._connect(member, member.stream) for member in self.collectors))

    def _placed(self) -> list[tuple[str, int]]:
        return [(member.live.node, member.ready.envs) for member in self.collectors if member.ready]

    async def _connect(self, member: Member, id_stream: int) -> None:
        assert member.ready is not None
        placed = self.feed.placed = self._placed()
        stored = await self.feed.connect(member.index, member.stream, member.source("rollouts"))
        member.position, member.started = max(member.position, stored), False
        member.store = await self.stores.on(member.live.node)
        envs = [count for _, count in placed]
        shift = Assignment(
            member.store,
            member.ready.signature or self.signature,
            sum(envs[: member.index]),
            id_stream,
            member.position,
            member.quota,
            -(-self._plan.random_steps // sum(envs)) * envs[member.index],
        )
        if schema := await member.live.call("plan", shift):
            await self.feed.expect(schema)
        if member.restarts and self.servers:
            await self._introduce(member)

    async def _connect_server(self, server: Member) -> None:
        server.store = await self.stores.on(server.live.node)
        await server.live.call("start", server.store)
        server.restarting = False
        for member in self.collectors[server.index :: len(self.servers)]:
            await self._introduce(member)

    async def _introduce(self, member: Member) -> None:
        """If either side is down now, this is done again when that side restarts."""
        server = self.servers[member.index % len(self.servers)]
        if not server.restarting:
            with contextlib.suppress(WorkerError):
                source = member.source("requests")
                await server.live.call("serve", member.index, source, server.live.node)

    @property
    def finished(self) -> bool:
        return all(member.position >= member.quota for member in self.collectors)

    async def supervise(self) -> None:
        """Returns when all steps are stored. Raises WorkerError if an actor fails for good."""
        watching = asyncio.ensure_future(together(*map(self._watch, self.collectors)))
        await together(watching, *(self._watch(server, watching) for server in self.servers))

    async def _watch(self, member: Member, until: asyncio.Future[Any] | None = None) -> None:
        while not (until.done() if until else member.position >= member.quota):
            try:
                if not member.started:  # Here, as its first step may end or hang it.
                    member.started = True
                    await self._ask(member, "take one step", _HEARTBEAT, "start")
                report = await self._ask(
                    member,
                    "take one step",
                    _IDLE_HEARTBEAT,
                    "heartbeat",
                    _HEARTBEAT,
                    _IDLE_HEARTBEAT,
                )
                if report is not None:
                    self._absorb(member, report)
                    if report.failure:
                        raise report.failure.error()
                assert member.store is not None
                if not self.stores.serves(member.live.node, member.store):
                    raise WorkerError("The relay of its weights died.")
            except HeadraceError as error:
                member.hung |= isinstance(error, ActorLostError)
                await self._restart(member, Failure.of(error))
            else:
                if member.role == "collector":
                    self.feed.check()
                    with contextlib.suppress(
                        WorkerError
                    ):  # The next heartbeat finds out what is wrong.
                        await self.feed.follow(member.index)

    def _absorb(self, member: Member, report: Report) -> None:
        times: dict[str, float] = {}
        if member.report is None or report.number > member.report.number:
            times = {name: t - member.times.get(name, 0.0) for name, t in report.times.items()}
            member.report, member.times = report, report.times
        self.progress.add(report.episodes, times)
        member.position = max(member.position, report.position)
        self._changed()

    async def poll(self) -> None:
        """Ask the collectors for news now, and wait a moment for it."""

        async def one(member: Member) -> None:
            actor = member.live
            with contextlib.suppress(HeadraceError):
                report = await actor.call("report")
                if actor is member.actor:
                    self._absorb(member, report)

        for member in self.collectors:
            if (
                not member.restarting
                and member.position < member.quota
                and member.index not in self._polls
            ):
                self._polls[member.index] = task = asyncio.ensure_future(one(member))
                task.add_done_callback(lambda _, index=member.index: self._polls.pop(index))  # type: ignore[misc]
        if self._polls:
            await asyncio.wait(list(self._polls.values()), timeout=2 * _HEARTBEAT)

    async def _restart(self, member: Member, failure: Failure) -> None:
        member.restarting, who = True, str(member).capitalize()
        while True:
            if failure.permanent:
                raise failure.blame(f"{who} failed").error()
            if member.restarts >= self._plan.max_restarts:
                limit = f"max_restarts={self._plan.max_restarts}"
                raise failure.blame(f"{who} failed, and {limit} is used up").error()
            member.restarts += 1
            _log.warning(
                "Restarting %s (%d of %d): %s",
                member,
                member.restarts,
                self._plan.max_restarts,
                failure.message,
            )
            _log.debug("%s", failure.trace)
            await self._retire(member)
            try:
                await self._spawn(member)
                if member.role == "inference":
                    await self._probe(member)
                    await self._connect_server(member)
                else:
                    await self._connect(member, (await self.feed.new_streams(1))[0])
            except (HeadraceError, ConnectionError) as error:
                failure = Failure.of(error)
            else:
                member.restarting = False
                return

    async def _retire(self, member: Member) -> None:
        """Let an actor close its envs if it still answers, and end it."""
        if (actor := member.actor) is None:
            return
        try:
            if not member.hung:
                with contextlib.suppress(HeadraceError):
                    await answered(actor.call("stop"), str(member), "stop", _STOP)
                    while await answered(actor.call("close"), str(member), "close an env", _CLOSE):
                        pass
        finally:
            actor.kill()

    async def close(self) -> None:
        await asyncio.gather(*map(self._retire, self.collectors + self.servers))
