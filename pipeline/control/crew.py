"""A pipeline's collectors and inference actors together: starting them, and connecting them."""

import asyncio
from collections.abc import Awaitable
from typing import Any

import numpy as np

from headrace.actors.collect.collector import Assignment, Collector, Job
from headrace.actors.policy.signature import Signature
from headrace.actors.runtime.failure import Failure
from headrace.control import placement
from headrace.control.feeds import Feed
from headrace.control.plan import Plan
from headrace.control.progress import Progress
from headrace.control.relays import WeightStores
from headrace.control.steering import Steering
from headrace.control.supervisor import Supervisor
from headrace.control.workers import HEARTBEAT, CollectorWorker, InferenceWorker, Member
from headrace.storage.errors import (
    CapacityError,
    DeviceError,
    DiskError,
    HeadraceError,
    OptionError,
)
from headrace.storage.shm.notifier import Notifier
from headrace.storage.threads import together


class Crew:
    """Call `launch`, set `feed` and `stores`, call `connect_all`, then have the supervisor watch.

    Args:
        done: The steps of earlier runs, which count toward `total_steps` and `random_steps`.
        changed: Is notified when a collector has reported.
    """

    feed: Feed
    stores: WeightStores
    signature: Signature

    def __init__(self, plan: Plan, jobs: list[Job], done: int, changed: Notifier) -> None:
        self.plan, self.changed, self._done = plan, changed, done
        self.progress, self.supervisor = Progress(), Supervisor()
        self.collectors = [CollectorWorker(self, index, job) for index, job in enumerate(jobs)]
        self.steering = Steering(self.collectors)
        servers = range(plan.central.actors if plan.central else 0)
        self.servers = [InferenceWorker(self, index, jobs[index]) for index in servers]
        self._polls: dict[CollectorWorker, asyncio.Task[None]] = {}
        for member in self.members:
            self.supervisor.add(member)

    @property
    def members(self) -> list[Member[Any]]:
        return [*self.collectors, *self.servers]

    def seed_of(self, *place: int) -> int:
        entropy = [self.plan.seed, self._done, *place]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)

    async def launch(self) -> None:
        """Start all actors together, and have them build their envs and policies."""
        await together(*(_first_start(member, member.launch()) for member in self.members))
        await together(*(_first_start(server, server.probe()) for server in self.servers))
        if signature := self.collectors[0].ready.signature:
            self.signature = signature

    async def connect_all(self) -> None:
        """Share out the steps, and connect the actors. They start collecting once watched."""
        plan = self.plan
        sizes = [collector.ready.envs * plan.rollout_length for collector in self.collectors]
        steps = plan.total_steps and plan.total_steps - self._done
        quotas = placement.quotas(steps, sizes, in_rounds=plan.max_policy_lag is not None)
        writers = await self.feed.new_writers(len(sizes))
        for collector, quota, writer in zip(self.collectors, quotas, writers, strict=True):
            collector.quota, collector.writer = quota, writer
        await together(*(server.connect() for server in self.servers))
        await together(*(self.connect(each, each.writer) for each in self.collectors))

    async def connect(self, collector: CollectorWorker, id_prefix: int) -> None:
        """Give a new actor its consumer, its weights and its steps. `id_prefix` is for episodes."""
        index, envs = collector.index, [each.ready.envs for each in self.collectors]
        self.feed.placed = [(each.actor.node, each.ready.envs) for each in self.collectors]
        stored = await self.feed.connect(index, collector.writer, collector.source("rollouts"))
        collector.position = max(collector.position, stored)
        collector.store = await self.stores.on(collector.actor.node)
        random_steps = max(0, self.plan.random_steps - self._done)
        assignment = Assignment(
            collector.store,
            collector.ready.signature or self.signature,
            sum(envs[:index]),
            id_prefix,
            collector.position,
            collector.quota,
            -(-random_steps // sum(envs)) * envs[index],
        )
        if schema := await collector.ask(
            collector.actor.call(Collector.plan, assignment), "set up"
        ):
            await self.feed.expect(schema)
        if collector.restarts and self.servers:
            await self.servers[index % len(self.servers)].introduce(collector)

    async def poll(self) -> None:
        """Ask the collectors for news now, and wait a moment for it."""
        self._polls = {
            collector: task for collector, task in self._polls.items() if not task.done()
        }
        for collector in self.collectors:
            if not (collector.restarting or collector.done or collector in self._polls):
                self._polls[collector] = asyncio.ensure_future(collector.poll())
        if self._polls:
            await asyncio.wait(self._polls.values(), timeout=2 * HEARTBEAT)


async def _first_start(member: Member[Any], work: Awaitable[None]) -> None:
    try:
        await work
    except (OptionError, DeviceError, CapacityError, DiskError):
        raise
    except HeadraceError as error:
        raise (
            Failure.of(error).blame(f"{str(member).capitalize()} failed to start").error()
        ) from None
