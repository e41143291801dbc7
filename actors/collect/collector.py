"""The collector actor: it steps envs, and emits each rollout as a slot of its queue.

The supervisor calls `setup`, connects the consumers, calls `start`, then `heartbeat` again and
again, and at last `stop` and `close`. Everything runs on one loop, so an unanswered heartbeat means
that an env or the policy is stuck, while a wait for a full queue answers as usual.
"""

import asyncio
import functools
import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from headrace.actors.collect.rollout import Finished, Header
from headrace.actors.collect.rollout_worker import Rollout, RolloutWorker, Stopwatch
from headrace.actors.envs import steering
from headrace.actors.envs.checks import Warnings
from headrace.actors.envs.env_set import EnvSet
from headrace.actors.envs.source import EnvSource
from headrace.actors.envs.spaces import Interface
from headrace.actors.options import Context, PolicyRecipe, Recording, call, wants_context
from headrace.actors.policy.action_source import ActionSource, RemoteSource
from headrace.actors.policy.spec import Signature
from headrace.actors.policy.weights import PAUSED, ROUNDS, Address, WeightStore
from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.heartbeat import HEARTBEAT, IDLE_HEARTBEAT, Heartbeat, Unheard
from headrace.actors.transport.queue import Producer, Sender, Slot
from headrace.storage.schema import Arrays, Schema
from headrace.storage.threads import stop

if TYPE_CHECKING:
    from headrace.actors.policy.torch_policy import TorchPolicy

DEPTH = 2  # Slots of the rollout queue: one being filled, one being written.


@dataclass(frozen=True)
class Job:
    """What a collector is to do. The callables give the actor its copies of the user's objects.

    Attributes:
        overlap: Whether half the envs step while the others wait for central inference.
        buffered: Whether a shard takes the rollouts, rather than the learner.
        in_rounds: Whether `max_policy_lag` is set.
    """

    env: Callable[[], EnvSource]
    reset_options: Callable[[], Any]
    envs: int
    rollout_length: int
    policy: PolicyRecipe | None
    central: bool
    overlap: bool
    recording: Recording
    postprocess: Callable[[], Any] | None
    buffered: bool
    in_rounds: bool
    shares_process: bool
    warnings: Warnings


@dataclass(frozen=True)
class Ready:
    """A collector that is set up. `signature` is None if it has not tried the policy itself.

    `groups` has the size of each group of its `envs` that acts together.
    """

    envs: int
    groups: list[int]
    interface: Interface
    signature: Signature | None
    addresses: dict[str, str]


@dataclass(frozen=True)
class Assignment:
    """A collector's place in the run. Counts are of its own steps.

    Attributes:
        stream: A number that no other collector has had, for its episode ids.
    """

    store: Address
    signature: Signature
    first_env: int
    stream: int
    position: int
    quota: int
    random_steps: int


class Standing(NamedTuple):
    """Where a collector is. `pause` is the number of the pause that it knows of, or 0."""

    position: int
    oldest_version: int | None
    activity: str
    in_flight: int
    pause: int


@dataclass(frozen=True)
class Report:
    """`episodes` and `times` are since the last report. Once it is `over`, it takes no step."""

    standing: Standing
    episodes: list[Finished]
    times: dict[str, float]
    warnings: dict[Hashable, str]
    over: bool
    failure: Failure | None


class Collector(Producer):
    def __init__(self, job: Job, context: Context) -> None:
        self._job, self._context = job, context
        self._warnings = job.warnings
        self._opened = EnvSet(job.recording, job.reset_options(), job.shares_process, job.warnings)
        self.senders = {"rollouts": Sender(DEPTH, self._stored)}
        self._policy: TorchPolicy | None = None
        self._clock = Stopwatch()
        self._task: asyncio.Task[None] | None = None
        self._over, self._news = asyncio.Event(), asyncio.Event()
        self._failure: Failure | None = None
        self._blocked_by = "shards" if job.buffered else "learner"
        self._sent: dict[int, Rollout] = {}
        self._episodes: list[Finished] = []
        self._oldest_version: int | None = None
        self._position = self._committed = self._quota = 0
        self._promised = -1  # The steps that it keeps, whatever `limit` says.
        self._filling = self._retiring = False
        self._heartbeat, self._reports = Heartbeat(), Unheard[Report]()
        self._reported_times = self._clock.totals()

    async def renumber(self, context: Context) -> None:
        """Take another place than the one that it was started for. It comes before `setup`."""
        self._context = context

    async def setup(self, attributes: Sequence[steering.Request] = ()) -> Ready:
        """Build the envs, set those attributes, reset the envs, and try the policy on them."""
        job = self._job
        seeds = seeds_of(self._context.seed, job.envs + 2)
        if not job.shares_process:
            random.seed(self._context.seed)
            np.random.seed(self._context.seed)
        self._opened.build(job.env, self._context, seeds[: job.envs], attributes)
        envs = self._envs = await self._opened.reset(seeds[: job.envs], seeds[job.envs])
        self._count, self._interface = envs.count, envs.interface()
        self._lanes = envs.lanes(job.overlap)
        signature = None
        if job.policy is None:
            signature = Signature(envs.observation.schema, envs.action.unrounded)
        elif job.central:
            self.senders["requests"] = Sender(len(self._lanes), eager=not job.shares_process)
        self._postprocess: Any = job.postprocess and job.postprocess()
        wants_policy = self._postprocess is not None and wants_context(self._postprocess)
        acts = job.policy and not job.central
        if job.policy and (wants_policy or acts):
            from headrace.actors.policy.torch_policy import make_policy

            self._policy = make_policy(job.policy, self._context, self._interface)
            signature = self._policy.signature if acts else None
            self._scope = self._policy.scope
        elif self._postprocess is not None:
            from headrace.actors.randomness import seeded

            self._scope = seeded(self._context.seed, shares_process=job.shares_process)
        addresses = {name: sender.address for name, sender in self.senders.items()}
        self._groups = [lane.stop - lane.start for lane in self._lanes]
        return Ready(self._count, self._groups, self._interface, signature, addresses)

    async def plan(self, assignment: Assignment) -> Schema | None:
        """Get ready to collect. Returns what a row will hold, if that is known before a step."""
        self._position = self._committed = assignment.position
        self._quota = assignment.quota
        if self._job.central:
            assignment.signature.check_serves(self._interface, self._context.index)
        store = self._store = WeightStore.open(assignment.store)
        if self._policy:
            self._policy.store = store
        source: ActionSource | None = self._policy
        if requests := self.senders.get("requests"):
            source = RemoteSource(assignment.signature, requests, self._groups)
        self._worker = RolloutWorker(
            self._envs,
            assignment.signature,
            source,
            lanes=self._lanes,
            first_env=assignment.first_env,
            stream=assignment.stream,
            clock=self._clock,
            on_yield=functools.partial(self._wait_until, lambda words: not words[PAUSED], "paused"),
        )
        self._worker.random_steps = assignment.random_steps - assignment.position
        return None if self._postprocess else self._worker.schema

    async def steer(self, request: steering.Request) -> steering.Answer:
        """The loop only gets to this between two steps."""
        return self._opened.steer(request)

    async def _wait_until(self, condition: Callable[[memoryview], bool], activity: str) -> None:
        notifier, before = self._store.notifier, self._clock.activity
        while True:
            mark = notifier.mark()
            if condition(self._store.words):
                self._clock.switch(before)
                return
            self._clock.switch(activity)
            await notifier.wait(mark, 1.0)

    async def start(self) -> None:
        """A second call does nothing."""
        if not (self._task or self._retiring):
            self._task = asyncio.ensure_future(self._run())

    async def limit(self, quota: int) -> int:
        """Change the quota, as far as can be. Returns what it is now.

        It keeps the rollout under way and the next. If those are its last, it also takes no more:
        the last may be cut short, and nothing can follow on from that.
        """
        if self._promised < self._quota:
            self._quota = max(quota, self._promised, self._committed)
        return self._quota

    async def act_at_random(self, steps: int) -> None:
        self._worker.random_steps = steps

    async def retire(self) -> int:
        """Finish the rollout under way, unless paused, and begin no other. Returns the position."""
        self._retiring = True
        if task := self._task:
            while self._filling and not (task.done() or self._store.words[PAUSED]):
                await asyncio.wait([task], timeout=0.01)
            await stop(task)
        self._clock.switch("done")
        return self._committed

    async def _run(self) -> None:
        try:
            await self._collect()
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            self._failure = self._failure or Failure.of(error)
        self._clock.switch("done")
        self._over.set()
        self._news.set()

    async def _collect(self) -> None:
        job, sender = self._job, self.senders["rollouts"]
        size = self._count * job.rollout_length
        dense = self._postprocess or (not self._envs.dense and (job.in_rounds or not job.buffered))
        while self._committed < self._quota and not self._retiring:
            self._promised = min(self._committed + 2 * size, self._quota)
            self._clock.switch(self._blocked_by)
            slot = await sender.reserve()
            await self._wait_until(
                functools.partial(_may_begin, self._committed // size), "learner"
            )
            await self._wait_until(lambda words: not words[PAUSED], "paused")
            self._clock.switch("envs")
            self._filling = True
            if dense:
                postprocess = self._run_postprocess if self._postprocess else None
                filled = await self._worker.collect_dense(
                    slot, job.rollout_length, not job.in_rounds, postprocess
                )
            else:
                room = self._quota - self._committed
                filled = await self._worker.collect(slot, job.rollout_length, room)
            self._committed, self._filling = self._committed + filled.steps, False
            self._sent[slot.index] = filled
            sender.commit(slot, Header(self._committed, filled.time_major))
        self._promised = self._quota
        self._clock.switch(self._blocked_by)
        for slot in sender.slots:
            await sender.returned(slot)

    def _run_postprocess(self, block: Arrays, schema: Schema, slot: Slot) -> bool:
        from headrace.actors.collect.postprocess import postprocess

        if policy := self._policy:
            policy.refresh()
        context = replace(self._context, policy=policy and policy.module)
        function = functools.partial(call, self._postprocess, context)
        with self._scope(), self._opened.scope:
            return postprocess(function, block, schema, slot, self._job.buffered, self._warnings)

    def _stored(self, slot: Slot) -> None:
        """The consumer replies with a Failure, or with whether the rate limit held the rollout."""
        self._news.set()
        if isinstance(slot.reply, Failure):
            self._failure = self._failure or slot.reply
            self._over.set()
            return
        filled = self._sent.pop(slot.index)
        self._episodes += filled.episodes
        self._oldest_version = filled.oldest_version
        self._position = max(self._position, slot.note.position)
        if self._job.buffered:
            self._blocked_by = "learner" if slot.reply else "shards"

    async def heartbeat(self, heard: int) -> dict[int, Report]:
        """`report`, once there is news and a moment has passed, or at once when it is over."""
        await self._heartbeat.wait(HEARTBEAT, self._over)
        await self._heartbeat.wait(IDLE_HEARTBEAT, self._news)
        self._heartbeat.answer()
        if not self._over.is_set():
            self._news.clear()
        return await self.report(heard)

    async def report(self, heard: int) -> dict[int, Report]:
        """A new report, and the others after number `heard`."""
        episodes, self._episodes = self._episodes, []
        before, self._reported_times = self._reported_times, self._clock.totals()
        times = {name: total - before[name] for name, total in self._reported_times.items()}
        standing = Standing(
            self._position,
            self._oldest_version,
            self._clock.activity,
            len(self.senders["rollouts"].pending),
            self._store.words[PAUSED],
        )
        over, warnings = self._over.is_set(), self._warnings.take()
        report = Report(standing, episodes, times, warnings, over, self._failure)
        return self._reports.after(heard, report)

    async def stop(self) -> dict[Hashable, str]:
        """Returns the warnings that no report has had."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        for sender in self.senders.values():
            sender.close()
        return self._warnings.take()

    async def close(self) -> bool:
        """Close envs for about a second. Returns whether any is left."""
        return self._opened.close(1)


def seeds_of(seed: int, count: int) -> list[int]:
    """The seeds of a collector's first envs."""
    return list(map(int, np.random.SeedSequence(seed).generate_state(count) >> 2))


def _may_begin(rounds: int, words: memoryview) -> bool:
    return rounds < words[ROUNDS]
