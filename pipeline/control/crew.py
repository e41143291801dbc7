"""A pipeline's collectors and inference actors together, and what they share."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from headrace.actors.collect.collector import Job, seeds_of
from headrace.actors.policy.spec import Signature
from headrace.actors.runtime.heartbeat import HEARTBEAT
from headrace.control.budget import Budget
from headrace.control.collectors import CollectorWorker
from headrace.control.config import PipelineConfig
from headrace.control.feeds import Feed
from headrace.control.monitors import Monitors
from headrace.control.progress import Progress
from headrace.control.relays import WeightStores
from headrace.control.steering import Steering
from headrace.control.supervisor import Supervisor
from headrace.control.workers import InferenceWorker, Member, first_start
from headrace.storage.shm.notifier import Notifier
from headrace.storage.threads import together

_COMPARED = 128  # Of each collector's envs, whose seeds are kept apart from all others'.


class Crew:
    """Call `launch`, set `feed` and `stores`, call `connect_all`, then have the supervisor watch.

    Args:
        done: The steps of earlier runs, which count toward `total_steps` and `random_steps`.
        changed: Is notified when a collector has reported.

    Attributes:
        collectors: Those that collect, by index.
        joining: Those with the next indexes, which are starting or wait for a node.
        leaving: Those that are retired, until their last rollouts are stored.
        wanted: The number of the first two kinds together.
        stirred: Is set when a collector has started, or has to wait for a node.
    """

    feed: Feed
    stores: WeightStores
    signature: Signature

    def __init__(self, plan: PipelineConfig, jobs: list[Job], done: int, changed: Notifier) -> None:
        self.plan, self.changed, self._jobs, self._done = plan, changed, jobs, done
        self.collectors: list[CollectorWorker] = []
        self.joining: list[CollectorWorker] = []
        self.leaving: list[CollectorWorker] = []
        self.wanted, self.warnings, self.stirred = len(jobs), jobs[0].warnings, asyncio.Event()
        self.gone_steps = self.gone_restarts = 0
        self.progress, self.supervisor = Progress(), Supervisor()
        self.steering, self.budget = Steering(self.collectors), Budget(self, done)
        self.monitors = Monitors(self)
        servers = range(plan.central.actors if plan.central else 0)
        self.servers = [InferenceWorker(self, index, jobs[index]) for index in servers]
        self._starts = Counter[tuple[str, int]]()
        self._env_seeds: dict[tuple[str, int], set[int]] = {}
        self._seeds_in_use: set[int] = set()

    @property
    def members(self) -> list[Member[Any]]:
        return [*self.collectors, *self.servers]

    @property
    def steps(self) -> int:
        """Those of this run that are stored."""
        return self.gone_steps + sum(each.position for each in self.collectors + self.leaving)

    @property
    def finished(self) -> bool:
        return all(each.done for each in self.collectors + self.leaving) and not self.budget.spare

    def is_stalled(self) -> bool:
        """Whether rollouts wait for an inference actor or a shard that has yet to get a node."""
        return self.feed.homeless or any(server.pending for server in self.servers)

    def needs_room(self) -> bool:
        return self.is_stalled() or any(each.pending for each in self.collectors + self.joining)

    def job_of(self, index: int) -> Job:
        return self._jobs[index % len(self._jobs)]

    def server_of(self, collector: CollectorWorker) -> InferenceWorker:
        return self.servers[collector.index % len(self.servers)]

    def seed_of(self, *place: int) -> int:
        entropy = [self.plan.seed, self._done, *place]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)

    def new_seed(self, role: str, index: int) -> int:
        """A seed for a place's next actor. Among thousands of envs, two could get one by chance."""
        place, envs = (role, index), min(self.plan.envs_per_collector, _COMPARED)
        self._seeds_in_use -= self._env_seeds.get(place, set())
        while True:
            seed = self.seed_of(role == "inference", index, self._starts[place])
            self._starts[place] += 1
            if self._seeds_in_use.isdisjoint(seeds := set(seeds_of(seed, envs))):
                self._env_seeds[place] = seeds
                self._seeds_in_use |= seeds
                return seed

    async def launch(self, collectors: Callable[[], Awaitable[None]]) -> None:
        """Start the actors, and have them build their envs and policies.

        Inference actors that reserve resources go first, or the collectors could take all.
        """
        runtime, device = self.plan.runtime, self.plan.acting.device

        async def servers() -> None:
            await together(*(first_start(server, server.launch()) for server in self.servers))

        if runtime.may_wait("inference", device) and runtime.may_wait("collector"):
            await servers()
            await collectors()
        else:
            await together(collectors(), servers())
        first = self.collectors[0]
        await together(*(first_start(server, server.probe()) for server in self.servers))
        if signature := first.ready.signature:
            self.signature = signature

    async def connect_all(self) -> None:
        """Share out the steps, and connect the actors. They start collecting once watched."""
        self.budget.divide()
        writers = await self.feed.new_writers(len(self.collectors))
        for collector, writer in zip(self.collectors, writers, strict=True):
            collector.writer = writer
        self.place()
        await together(*(each.connect(each.writer) for each in self.collectors))
        await together(*(server.connect() for server in self.servers))
        for member in self.members:
            self.supervisor.add(member)

    def place(self) -> None:
        """Tell the feed where the collectors are."""
        present = [c for c in self.collectors + self.joining if c.writer and not c.pending]
        self.feed.place({each.writer: (each.actor.node, each.ready.envs) for each in present})

    def move_up(self, placed: CollectorWorker) -> None:
        """A new collector that Ray has placed takes the lowest index of those it hasn't."""
        if placed in self.joining and not self.plan.why_fixed:
            before = itertools.takewhile(lambda each: each is not placed, self.joining)
            if other := next((each for each in before if not hasattr(each, "actor")), None):
                placed.index, other.index = other.index, placed.index
                self.joining.sort(key=lambda each: each.index)

    def note_pending(self, member: Member[Any]) -> None:
        """A member has begun or ceased to wait for a node."""
        self.stirred.set()
        if member in self.collectors and not self.plan.why_fixed:
            self.budget.uneven = True
            if member.pending:
                self.place()

    def forget(self, collector: CollectorWorker) -> None:
        self.leaving.remove(collector)
        self.gone_steps += collector.position
        self.gone_restarts += collector.restarts
        self.feed.forget(collector.writer)
        self.budget.uneven = True
        self.stir()

    def stir(self) -> None:
        """Have those who wait for the run's end look again."""
        self.supervisor.look_again()
        self.changed.notify()

    def wake_all(self) -> None:
        for collector in self.collectors + self.leaving:
            collector.wake()

    async def follow_feed(self) -> None:
        """Wake the collectors whose rollouts must go to another shard actor."""
        while True:
            await asyncio.sleep(HEARTBEAT)
            if moved := await self.feed.moved():
                for collector in self.collectors + self.leaving:
                    if collector.writer in moved:
                        collector.wake()

    async def free_unused_nodes(self) -> None:
        """End the relays and monitors that serve nobody, so that their nodes can be scaled down."""

        def nodes() -> set[str]:
            everyone = self.members + self.joining + self.leaving
            return {each.actor.node for each in everyone if hasattr(each, "actor")}

        await self.stores.keep_only(nodes())
        await self.monitors.keep_only(nodes())
