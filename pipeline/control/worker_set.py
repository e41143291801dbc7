"""The one loop that makes a pipeline's actual workers match the wanted ones.

Starting, restarting, scaling and waiting for a node are one path. A worker sets its actor up on its
own, and is then READY. The loop admits it, grants it steps, and retires it if it is not wanted.

Invariant: collectors are added at the end and retired from it, and none is added while a retired
one still has its envs. So no two live envs have one `env_index`.
"""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

from headrace.actors.collect.collector import CollectorConfig
from headrace.actors.envs.steering import Answer, EnvRequest
from headrace.actors.runtime.deadline import HEARTBEAT
from headrace.control.agents import Agents
from headrace.control.budget import Budget, whole_rollouts
from headrace.control.routing import Consumer
from headrace.control.supervisor import WorkerState, race
from headrace.control.workers import CollectorWorker, InferenceWorker, PipelineWorker, RunState
from headrace.storage.errors import ClosedError
from headrace.storage.threads import stop

STARTING, PENDING, READY, CONNECTING, RUNNING, RETIRING, DRAINING, STOPPED = WorkerState


class WorkerSet:
    """Lives on the background loop. Call `launch`, `connect`, `collect`, and at last `close`.

    Attributes:
        collectors: The wanted ones, by index. Those that were ever admitted come first.
        retired: The others, until their last rollouts are stored.
        budget: The steps of this run, from `connect` on.
    """

    budget: Budget

    def __init__(self, shared: RunState, configs: list[CollectorConfig]) -> None:
        self.collectors: list[CollectorWorker] = []
        self.retired: list[CollectorWorker] = []
        self.servers: list[InferenceWorker] = []
        self._shared, self._config, self._configs = shared, shared.config, configs
        self._reserves = shared.config.runtime.may_wait("collector", shared.config.collector_device)
        self._forgotten_restarts = self._most_wanted = 0
        self._settled = False
        self._before_scaling: int | None = None  # The number to go back to if `scale` fails.
        self._refusal: BaseException | None = None
        self._scaling, self._steering = asyncio.Lock(), asyncio.Lock()
        self._reconciled = asyncio.Event()
        self._task = asyncio.ensure_future(self._keep_reconciling())

    @property
    def admitted(self) -> list[CollectorWorker]:
        return [each for each in self.collectors if each.writer]

    @property
    def members(self) -> list[PipelineWorker[Any]]:
        """The workers that take part in the run."""
        return [*self.admitted, *self.servers]

    @property
    def everyone(self) -> list[PipelineWorker[Any]]:
        return [*self.collectors, *self.servers, *self.retired]

    @property
    def restarts(self) -> int:
        return self._forgotten_restarts + sum(each.restarts for each in self.everyone)

    async def launch(self) -> None:
        """Start the actors, and have them build their envs and policies.

        Of a pipeline that can scale, one collector is enough. The others may wait for nodes.
        """
        shared, config, servers = self._shared, self._config, self.servers
        for index in range(config.central.actors if config.central else 0):
            servers.append(InferenceWorker(shared, index, self._configs[index]))
        if self._reserves and config.runtime.may_wait("inference", config.acting.device):
            await self._until(lambda: all(each.actor for each in servers))  # Or none may fit.
        shared.wanted = len(self._configs)
        least = shared.wanted if config.why_fixed else 1
        await self._until(lambda: len(self._newly_ready()) >= least)
        shared.first = self.collectors[0].info
        shared.has_first.set()
        await self._until(lambda: all(each.state is READY for each in servers))
        shared.signature = shared.first.signature or servers[0].signature

    async def connect(self, consumer: Consumer, agents: Agents) -> None:
        """Admit the workers that are ready. They take no step yet."""
        shared, config = self._shared, self._config
        await self._until(self._newly_ready)
        first, total = self._newly_ready(), config.total_steps
        if total is not None:
            sizes = [each.info.envs * config.rollout_length for each in first]
            total = sum(
                whole_rollouts(total - shared.earlier_steps, sizes, in_rounds=config.in_rounds)
            )
        random = config.random_steps - shared.earlier_steps
        self.budget = Budget(total, random, config.rollout_length, divisible=config.buffered)
        shared.consumer, shared.agents = consumer, agents
        shared.opened.set()
        awaited: list[PipelineWorker[Any]] = [*first, *self.servers]
        await self._until(lambda: all(each.has_run for each in awaited))

    async def collect(self) -> None:
        """Grant the steps, and return when all are stored. Raises if a worker fails for good."""
        self._shared.collecting = True
        await race(self._until(lambda: self._shared.finished), self._follow_consumer())

    async def scale(self, count: int) -> None:
        """Return when the new collectors run or are pending, and the retired have no envs."""
        shared = self._shared
        async with self._scaling:
            if (more := count - shared.wanted) > 0:
                self._config.runtime.check_room("scale() by num_collectors", more, "Add fewer.")
            self._before_scaling, shared.wanted, self._settled = shared.wanted, count, False
            try:
                await self._until(lambda: self._settled)
            finally:
                refusal, self._refusal, self._before_scaling = self._refusal, None, None
            if refusal:
                raise refusal

    async def steer(self, request: EnvRequest, guard: Callable[[], object]) -> list[Answer]:
        """Each collector's answer. All collectors see requests in the same order."""
        shared = self._shared
        async with self._steering:
            before = shared.attributes
            if request.sets:  # At once, so that no collector that starts meanwhile misses it.
                others = {name: each for name, each in before.items() if name != request.name}
                shared.attributes = others | {request.name: request}
            calls = (collector.steer(request, guard) for collector in self.admitted)
            answers = []
            for answer in await asyncio.gather(*calls, return_exceptions=True):
                if isinstance(answer, BaseException):
                    shared.attributes = before
                    raise answer
                answers.append(answer)
            return answers

    async def halt(self) -> None:
        """Start and restart nothing more. The actors stay as they are."""
        await stop(self._task)

    async def close(self) -> None:
        await self.halt()
        await asyncio.gather(*(each.stop() for each in self.everyone))
        if self._shared.opened.is_set():
            await self._shared.agents.read()  # For the last warnings.
            await self._shared.agents.keep_only(())

    async def _until(self, condition: Callable[[], object]) -> None:
        """Wait for a pass of the loop after which the condition holds."""
        self._shared.changed.set()
        while not condition():
            await race(self._reconciled.wait(), asyncio.wait([self._task]))
            if self._task.cancelled():
                raise ClosedError("The pipeline is closed.")
            if self._task.done():
                self._task.result()

    async def _follow_consumer(self) -> None:
        """Notice a buffer that has failed, and shards that have restarted or lost their nodes."""
        consumer = self._shared.consumer
        while True:
            await asyncio.sleep(HEARTBEAT)
            consumer.check()
            if await consumer.refresh():
                self._shared.changed.set()

    async def _keep_reconciling(self) -> None:
        try:
            while True:
                await self._shared.changed.wait()
                self._shared.changed.clear()
                await self._reconcile()
                self._reconciled.set()
                self._reconciled = asyncio.Event()
        finally:
            await stop(*(each.task for each in self.everyone))

    async def _reconcile(self) -> None:
        shared = self._shared
        self._check_failures()
        self._resize()
        if not shared.opened.is_set():
            return
        self._release_retired()
        await self._admit()
        if shared.collecting:
            await self._grant()
        self._route()
        self._settled = self._is_settled()
        await shared.agents.keep_only({each.actor.node for each in self.everyone if each.actor})

    def _check_failures(self) -> None:
        """A worker that gives up fails the run, unless it only undoes the `scale` that added it."""
        before = self._before_scaling
        added = set[object](self.collectors[before:] if before is not None else ())
        for worker in self.everyone:
            if worker.task.done() and (error := worker.task.exception()):
                if before is None or worker not in added or worker.has_run:
                    raise error
                self._refusal, self._shared.wanted = self._refusal or error, before

    def _resize(self) -> None:
        shared, collectors = self._shared, self.collectors
        if shared.finished:  # Ask for no more nodes.
            for each in [each for each in collectors if each.state is PENDING]:
                if each.writer:
                    each.retire()
                else:
                    shared.wanted = min(shared.wanted, each.index)
        while len(collectors) > shared.wanted:
            self.retired.append(collectors.pop())
            self.retired[-1].retire()
        if not any(each.state is RETIRING for each in self.retired):
            for index in range(len(collectors), shared.wanted):
                config = self._configs[index % len(self._configs)]
                collectors.append(CollectorWorker(shared, index, config, self._move_up))
        self._most_wanted = max(self._most_wanted, shared.wanted)

    def _move_up(self, placed: CollectorWorker) -> None:
        """A new collector that has a node takes the lowest index of those that have none."""
        if self._reserves and not (placed.writer or self._config.why_fixed):
            lower = self.collectors[: placed.index]
            if other := next((each for each in lower if each.actor is None), None):
                placed.index, other.index = other.index, placed.index
                self.collectors[placed.index], self.collectors[other.index] = placed, other

    def _release_retired(self) -> None:
        """Forget those that have stopped, and end those that are in the way or pile up."""
        consumer = self._shared.consumer
        for each in [each for each in self.retired if each.state is STOPPED]:
            self.retired.remove(each)
            self._forgotten_restarts += each.restarts
            self.budget.forget(each.grant)
            consumer.forget(each.writer)
        stalled = consumer.is_pending or any(each.state is PENDING for each in self.servers)
        crowded = self._reserves and any(e.state in (STARTING, PENDING) for e in self.collectors)
        surplus = len(self.retired) - self._most_wanted
        for place, each in enumerate(self.retired):
            if stalled or (each.state is DRAINING and (crowded or place < surplus)):
                each.abort("Another actor needs its room.")

    def _newly_ready(self) -> list[CollectorWorker]:
        """The new collectors that are next in line. They wait for others that may still fail."""
        new = [each for each in self.collectors if not each.writer]
        if any(each.state is STARTING for each in new):
            return []
        return list(itertools.takewhile(lambda each: each.state is READY, new))

    async def _admit(self) -> None:
        restarted = [each for each in self.admitted if each.state is READY]
        new = self._newly_ready()
        if not (restarted or new):
            return
        streams = await self._shared.consumer.new_writers(len(restarted + new))
        first_env = max((each.first_env + each.info.envs for each in self.admitted), default=0)
        for each in new:
            each.first_env, first_env = first_env, first_env + each.info.envs
        for each, stream in zip(restarted + new, streams, strict=True):
            each.admit(stream)
        self._route()  # Before any of them connects.

    async def _grant(self) -> None:
        shared, budget, fixed = self._shared, self.budget, self._config.why_fixed

        def active() -> list[CollectorWorker]:
            return [each for each in self.admitted if fixed or each.state is not PENDING]

        if [each.grant for each in active()] != budget.active:
            await shared.agents.read()  # What is left to share depends on fresh positions.
        for each in self.admitted:
            if each.state is PENDING and not fixed:
                each.grant.end_at(each.grant.position)
        budget.share_out([each.grant for each in active()])
        shared.finished = budget.is_met(budget.stored)

    def _route(self) -> None:
        """Tell the consumer and the inference actors of the collectors, and these of changes."""
        consumer, admitted = self._shared.consumer, self.admitted
        placed = [each for each in admitted if each.state is not PENDING]
        consumer.place({e.writer: (e.actor.node, e.info.envs) for e in placed if e.actor})
        for each in admitted + self.retired:
            if each.writer in consumer.moved or not each.knows_its_grant:
                each.wake()
        stepping = (CONNECTING, RUNNING, RETIRING)
        clients = [each for each in self.retired + admitted if each.state in stepping]
        for server in self.servers:
            own = [each for each in clients if each.index % len(self.servers) == server.index]
            server.clients = {each.index: each.queues["requests"] for each in own if each.writer}
            server.wake()

    def _is_settled(self) -> bool:
        collectors = self.collectors
        if len(collectors) != self._shared.wanted or any(e.state is RETIRING for e in self.retired):
            return False
        if self._shared.consumer.is_pending:  # Nobody can connect, and scaling down may make room.
            return True
        starting = any(e.state in (STARTING, CONNECTING) and not e.has_run for e in collectors)
        untold = any(e.state is RUNNING and not e.knows_its_grant for e in collectors)
        return not (starting or untold or self._newly_ready())
