"""The collector actor: it steps envs, and emits each rollout as a slot of its queue.

Its worker calls `setup` and `start`, then `grant` whenever it has steps to give, and at last `stop`
and `close`. Everything runs on one loop. So heartbeats that stop mean that an env or the policy is
stuck, while they go on during a wait for a full queue.
"""

import asyncio
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.actors.collect.journal import CollectorStatus, JournalWriter
from headrace.actors.collect.normalizers import STATISTICS, normalizers
from headrace.actors.collect.rollout import Header
from headrace.actors.collect.rollout_worker import Rollout, RolloutWorker, Stopwatch
from headrace.actors.envs.base import EnvSettings
from headrace.actors.envs.checks import Warnings
from headrace.actors.envs.env_set import EnvSet
from headrace.actors.envs.source import EnvSource
from headrace.actors.envs.spaces import Interface
from headrace.actors.envs.steering import Answer, EnvRequest, answer
from headrace.actors.options import Context, PolicyRecipe, Recording, call, wants_context
from headrace.actors.policy.action_source import ActionSource, RemoteSource
from headrace.actors.policy.spec import Signature
from headrace.actors.policy.weights import PAUSED, ROUNDS, Address, WeightStore
from headrace.actors.runtime.deadline import HEARTBEAT
from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.runtime import repeatable
from headrace.actors.transport.queue import Producer, Sender, Signal, Slot
from headrace.storage.errors import OptionError
from headrace.storage.schema import Arrays, Schema
from headrace.storage.shm.memory import SegmentHandle
from headrace.storage.threads import stop

if TYPE_CHECKING:  # A collector with no policy of its own imports no PyTorch.
    from headrace.actors.policy.torch_policy import TorchPolicy

DEPTH = 2  # Slots of the rollout queue: one being filled, one being written.


@dataclass(frozen=True)
class CollectorConfig:
    """What a collector is to do. The callables give the actor its copies of the user's objects.

    Attributes:
        overlap: Whether half the envs step while the others wait for central inference.
        buffered: Whether the rollouts go into a buffer, rather than to `rollouts()`.
        gpu_buffer: Whether that buffer keeps its rows on a GPU.
        in_rounds: Whether `max_policy_lag` is set, so that no step may wait for a later rollout.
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
    step_timeout: float | None
    max_restarts: int
    repeatable: bool
    gpu_buffer: bool = False

    def env_settings(self) -> EnvSettings:
        limits = self.step_timeout, self.max_restarts
        return EnvSettings(self.recording, self.reset_options(), self.shares_process, *limits)


@dataclass(frozen=True)
class CollectorInfo:
    """A collector that is set up.

    Attributes:
        signature: None if an inference actor runs the policy.
        addresses: Those of its queues, by name.
    """

    envs: int
    interface: Interface
    signature: Signature | None
    addresses: dict[str, str]
    journal: SegmentHandle


@dataclass(frozen=True)
class Assignment:
    """A collector's place in the run.

    Attributes:
        stream: A number that no other collector has had, for its episode ids.
        position: The steps that its predecessors have stored.
    """

    store: Address
    signature: Signature
    first_env: int
    stream: int
    position: int


class Collector(Producer):
    """It counts steps: `_position` are stored, `_committed` are sent, and `_limit` are granted."""

    def __init__(self, config: CollectorConfig) -> None:
        self._config = config
        self._env_set = EnvSet(config.env_settings(), config.warnings)
        self.senders = {"rollouts": Sender(DEPTH, self._stored)}
        self._policy: TorchPolicy | None = None
        self._clock, self._journal, self._changed = Stopwatch(), JournalWriter(), Signal()
        self._tasks: list[asyncio.Task[None]] = []
        self._failure: Failure | None = None
        self._blocked_by = "shards" if config.buffered else "learner"
        self._sent: dict[int, int | None] = {}  # The oldest version in each slot that is out.
        self._oldest_version = -1
        self._filling = self._retiring = False

    async def setup(self, context: Context, attributes: Sequence[EnvRequest]) -> CollectorInfo:
        """Build the envs, set those attributes, reset the envs, and try the policy on them."""
        config, self._context = self._config, context
        *seeds, action_seed = seeds_of(context.seed, config.envs + 1)
        await self._env_set.build(config.env, context, seeds, attributes)
        envs = self._envs = await self._env_set.reset(seeds, action_seed)
        if config.repeatable and envs.asynchronous:
            raise OptionError(
                "repeatable=True needs envs that step together. With async def envs, or a pool "
                "with a batch_size, timing decides which envs act. Leave one of them out."
            )
        self._size, self._lanes = envs.count * config.rollout_length, envs.lanes(config.overlap)
        self._interface, signature = envs.interface(), None
        self._postprocess: Any = config.postprocess and config.postprocess()
        wants_policy = self._postprocess is not None and wants_context(self._postprocess)
        if config.policy and (wants_policy or not config.central):
            from headrace.actors.policy.torch_policy import make_policy

            self._policy = make_policy(config.policy, context, self._interface)
            self._scope = self._policy.scope
        elif self._postprocess is not None:
            from headrace.actors.randomness import seeded

            self._scope = seeded(context.seed, shares_process=config.shares_process)
        if config.central:
            self.senders["requests"] = Sender(len(self._lanes), eager=not config.shares_process)
        elif self._policy:
            signature = self._policy.signature
        else:
            signature = Signature(envs.observation.schema, envs.action.unrounded)
        addresses = {name: sender.address for name, sender in self.senders.items()}
        return CollectorInfo(
            envs.count, self._interface, signature, addresses, self._journal.handle
        )

    async def start(self, assignment: Assignment) -> Schema | None:
        """Get ready for a grant. Returns what a row will hold, if that is known before a step."""
        self._position = self._committed = self._limit = assignment.position
        self._rounds = assignment.position // self._size
        self._store, signature = WeightStore.open(assignment.store), assignment.signature
        source: ActionSource | None = self._policy
        if self._policy:
            self._policy.store = self._store
        if self._config.central:
            signature.check_serves(self._interface, self._context.index)
            sizes = [lane.stop - lane.start for lane in self._lanes]
            source = RemoteSource(signature, self.senders["requests"], sizes)
        self._worker = self._worker_class()(
            self._envs,
            signature,
            source,
            lanes=self._lanes,
            first_env=assignment.first_env,
            stream=assignment.stream,
            clock=self._clock,
            on_yield=self._between_steps,
        )
        self._tasks += map(asyncio.ensure_future, (self._keep_collecting(), self._keep_beating()))
        return None if self._postprocess else self._worker.schema

    def _worker_class(self) -> Callable[..., RolloutWorker]:
        config, policy = self._config, self._policy
        if policy and not config.central:
            from headrace.actors.collect.tensor_worker import TensorWorker, keeps_tensors

            if keeps_tensors(self._envs, policy):
                shares = config.gpu_buffer or not config.buffered
                return functools.partial(TensorWorker, device=policy.device, shares=shares)
        return RolloutWorker

    @repeatable
    async def pull(self, name: str, after: int) -> Slot | None:
        """A consumer on another machine gets all keys as arrays."""
        item = await super().pull(name, after)
        if item and name == "rollouts":
            if item.note.tensors:
                self._worker.fetch(item.index)  # type: ignore[attr-defined]
            item.note = item.note._replace(tensors=None, device=None)
        return item

    async def steer(self, request: EnvRequest) -> Answer:
        if request.name != STATISTICS:
            return await self._env_set.steer(request)
        with self._env_set.scope:
            found = [[each.read() for each in normalizers(env)] for env in self._env_set.envs]
        return answer(request, found, self._config.shares_process)

    async def grant(self, limit: int, random_steps: int | None) -> int:
        """Collect up to this position, and act at random for so many further steps.

        Returns the limit that now holds. It is higher if a rollout under way may need that.
        """
        if not self._retiring:
            self._limit = max(limit, min(self._limit, self._committed + self._size))
            if random_steps is not None:
                self._worker.random_steps = random_steps
            self._changed.fire()
        return self._limit

    async def wait_until_idle(self, position: int) -> int:
        """Return its position, once that is beyond this one and it has nothing left to do.

        Raises:
            HeadraceError: Collecting has failed.
        """
        while self._failure is None:
            if self._position == self._committed >= self._limit and self._position > position:
                return self._position
            await self._changed.wait()
        raise self._failure.error()

    async def in_flight_at_rest(self, pause: int) -> int | None:
        """Its rollouts that are not yet stored, or None until it has stopped for this pause."""
        stepping = self._filling and self._clock.activity != "paused"
        if stepping or self._store.words[PAUSED] != pause:
            return None
        return len(self.senders["rollouts"].pending)

    async def retire(self) -> int:
        """Finish the rollout under way, unless paused, and begin no other. Returns the limit."""
        self._retiring, collecting = True, self._tasks[0]
        while self._filling and not (collecting.done() or self._store.words[PAUSED]):
            await asyncio.wait([collecting], timeout=0.01)
        await stop(collecting)
        self._clock.switch("done")
        self._limit, self._filling = self._committed, False
        return self._limit

    async def _keep_collecting(self) -> None:
        try:
            while not self._retiring:
                if self._committed < self._limit:
                    await self._collect()
                else:
                    self._clock.switch(self._blocked_by if self._sent else "done")
                    await self._changed.wait()
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            self._failure = self._failure or Failure.of(error)
            self._changed.fire()
        self._clock.switch("done")

    async def _collect(self) -> None:
        sender, words = self.senders["rollouts"], self._store.words
        self._clock.switch(self._blocked_by)
        slot = await sender.reserve()
        await self._wait_for(lambda: self._rounds < words[ROUNDS], "learner")
        await self._between_steps()
        if self._retiring:
            return
        self._clock.switch("envs")
        self._filling = True
        rollout = await self._fill(slot, self._limit - self._committed)
        self._filling, self._committed = False, self._committed + rollout.steps
        self._rounds += 1
        self._sent[slot.index] = rollout.oldest_version
        self._journal.warn(self._config.warnings.take())
        self._journal.add_rollout(self._committed, rollout.episodes, rollout.dropped)
        last, device = self._committed >= self._limit, self._worker.device_name
        sender.commit(
            slot, Header(self._committed, rollout.time_major, last, rollout.tensors, device)
        )

    async def _fill(self, slot: Slot, room: int) -> Rollout:
        config, length = self._config, self._config.rollout_length
        skips_allowed = config.buffered and not config.in_rounds
        if self._postprocess is None and (self._envs.dense or skips_allowed):
            return await self._worker.collect(slot, length, room)
        postprocess = self._run_postprocess if self._postprocess else None
        return await self._worker.collect_dense(slot, length, not config.in_rounds, postprocess)

    def _run_postprocess(self, block: Arrays, schema: Schema, slot: Slot) -> bool:
        from headrace.actors.collect.postprocess import postprocess

        config, policy = self._config, self._policy
        if policy:
            policy.refresh()
        context = replace(self._context, policy=policy and policy.module)
        function = functools.partial(call, self._postprocess, context)
        with self._scope(), self._env_set.scope:
            return postprocess(function, block, schema, slot, config.buffered, config.warnings)

    async def _between_steps(self) -> None:
        self._beat()  # The loop's timers may not get their turn here.
        await self._wait_for(lambda: not self._store.words[PAUSED], "paused")

    async def _wait_for(self, condition: Callable[[], bool], activity: str) -> None:
        """Wait for a change in the weight store, and count the time as that activity."""
        notifier, before = self._store.notifier, self._clock.activity
        while True:
            mark = notifier.mark()
            if condition():
                return self._clock.switch(before)
            self._clock.switch(activity)
            await notifier.wait(mark, 1.0)

    def _stored(self, slot: Slot) -> None:
        """The consumer replies with a Failure, or with whether the rate limit held the rollout."""
        if isinstance(slot.reply, Failure):
            self._failure = self._failure or slot.reply
            self._tasks[0].cancel()
        else:
            version = self._sent.pop(slot.index)
            self._oldest_version = -1 if version is None else version
            self._position = max(self._position, slot.note.position)
            if self._config.buffered:
                self._blocked_by = "learner" if slot.reply else "shards"
            self._beat()
        self._changed.fire()

    def _beat(self) -> None:
        in_flight = len(self.senders["rollouts"].pending)
        waits = self._rounds >= self._store.words[ROUNDS]
        status = CollectorStatus(self._position, self._oldest_version, in_flight, waits)
        self._journal.beat(status, self._clock.totals())

    async def _keep_beating(self) -> None:
        while True:
            self._journal.warn(self._config.warnings.take())
            self._beat()
            await asyncio.sleep(HEARTBEAT)

    async def stop(self) -> dict[Hashable, str]:
        """Returns the warnings that the journal hasn't had."""
        await stop(*self._tasks)
        for sender in self.senders.values():
            sender.close()
        return self._config.warnings.take()

    async def close(self) -> bool:
        """Close envs for about a second. Returns whether any is left."""
        return await self._env_set.close(1)


def seeds_of(seed: int, count: int) -> list[int]:
    """The seeds of a collector's first envs."""
    return list(map(int, np.random.SeedSequence(seed).generate_state(count) >> 2))
