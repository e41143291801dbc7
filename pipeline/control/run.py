"""One run of a pipeline: its parts put together, and the waits on them, which say why they wait.

It lives on the background loop. The waits and the properties work from any thread.
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING, Any

from headrace.actors.collect.node_agent import Digest
from headrace.actors.envs.steering import Answer, EnvRequest
from headrace.actors.policy.spec import Signature
from headrace.actors.policy.state_dict import as_tensors, checked, weights_of
from headrace.actors.policy.weights import (
    CLOSED,
    PAUSED,
    ROUNDS,
    ROUNDS_LIMIT,
    VERSION,
    WeightFields,
    WeightStore,
)
from headrace.actors.replay import checkpoint, state
from headrace.actors.replay.client import Client
from headrace.actors.replay.coordinator import Coordinator
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.failure import Failure
from headrace.control.agents import Agents
from headrace.control.buffer_service import BufferService, stats_of
from headrace.control.config import PipelineConfig, attribute_request
from headrace.control.evaluation import EvaluationRequest, Evaluations, Scored, Trained
from headrace.control.gateway import GatewayWorker, PipelineInfo
from headrace.control.lifecycle import Service, import_tensordict
from headrace.control.progress import Progress, Saved, saveable
from headrace.control.routing import BufferConsumer, Consumer
from headrace.control.supervisor import WorkerState
from headrace.control.weights import WeightClient
from headrace.control.worker_set import WorkerSet
from headrace.control.workers import RunState
from headrace.stats import ActorInfo, Episode, PendingActor, PipelineStats
from headrace.storage.checkpoint.archive import Archive
from headrace.storage.checkpoint.extra import Packed
from headrace.storage.checkpoint.restore import saved_buffer
from headrace.storage.errors import (
    CheckpointError,
    ClosedError,
    HeadraceError,
    OptionError,
    SchemaError,
)
from headrace.storage.shm.memory import Segment
from headrace.storage.shm.notifier import Notifier
from headrace.storage.threads import background, in_thread, shielded, stop, together

if TYPE_CHECKING:  # These import tensordict, which is left until Ray is starting.
    from tensordict import TensorDictBase

    from headrace.control.learner_consumer import LearnerConsumer, RoundConsumer
    from headrace.rollouts import RolloutForm

Request = EnvRequest | EvaluationRequest | int
"""A call to the envs, an evaluation, or the number of collectors to scale to."""

_log = logging.getLogger("headrace")


class Run(Service):
    """Runs `config`, into `buffer` if there is one. `seed` is for a buffer that has none.

    Attributes:
        changed: Is notified when the state or a counter changes.
        saved: What the run goes on from.
        learner: The consumer, if the rollouts come to this process rather than to shards.
        acting: The store whose weights and switches the actors follow. Unless the run is
            repeatable, that is `store`, to which weights are published.
        ending: Why it failed or closed.
    """

    what = "pipeline"
    changed: Notifier
    workers: WorkerSet
    fields: WeightFields
    store: WeightStore
    acting: WeightStore
    weights: WeightClient
    agents: Agents
    progress: Progress

    def __init__(
        self,
        config: PipelineConfig,
        buffer: BufferService | None,
        seed: int | None,
        restore_from: str | None,
        name: str | None,
    ) -> None:
        super().__init__()
        self.config, self.runtime, self.buffer, self.saved = config, config.runtime, buffer, Saved()
        self.client: Client | None = None
        self.learner: LearnerConsumer | None = None
        self._rounds: RoundConsumer | None = None  # The same, if the run is repeatable.
        self.ending: Failure | None = None
        self.finished = False
        self.last_stats: PipelineStats | None = None
        self._seed, self._restore_from = seed, restore_from
        self._gateway = (
            GatewayWorker(self.runtime, name, self.snapshot, self.serve) if name else None
        )
        self._feeding = self._owns_buffer = self._shares_weights = False
        self._pauses = itertools.count(1)

    @property
    def reachable_elsewhere(self) -> bool:
        return bool(self._gateway or (self.buffer and self.buffer.reachable_elsewhere))

    async def _open(self) -> None:
        config, self.changed = self.config, Notifier(Segment.create(1), 0)
        self._collector_configs, archive = await in_thread(config.collector_configs), None
        if hasattr(config.policy, "state_dict") and not config.is_factory:
            own = config.policy.state_dict()
            self.saved = Saved(
                weights={name: own[name].detach().clone() for name in weights_of(config.policy)}
            )
        async with contextlib.AsyncExitStack() as stack:
            if self._restore_from is not None:
                archive = await stack.enter_async_context(checkpoint.reading(self._restore_from))
                self.saved = await in_thread(Saved.read, archive)
                self._check_buffer(archive)
            self._shared = RunState(config, self.saved.steps)
            for name, value in self.saved.env_attributes(config.env_attributes).items():
                self._shared.attributes[name] = attribute_request(self.runtime, name, value)
            self.progress = Progress(self.saved.episodes, self.saved.returns)
            await self._launch()
            await self._open_store(self._shared.signature)
            if self.buffer is None:
                await self._feed_learner()
            else:
                await self._feed_buffer(self.buffer.client, archive)
        self.progress.began = monotonic()
        self.keep(self._collect())
        self._evaluations = Evaluations(config, self._collector_configs)
        self.undo.push_async_callback(self._evaluations.close)
        self.undo.callback(self._end)
        if self._gateway:
            copy = await in_thread(self.buffer.share) if self.buffer else None
            self._gateway.info = PipelineInfo(self.store.address, self._shares_weights, copy)
            await self._gateway.post(limit=None)  # On a busy machine, its imports take long.
            self.keep(self._gateway.supervise())

    def _check_buffer(self, archive: Archive) -> None:
        """A checkpoint has rows if and only if the run has a buffer for them."""
        if self.buffer:
            saved_buffer(archive)
        elif archive.manifest.get("buffer"):
            raise CheckpointError(
                f"The checkpoint {archive.name} holds a buffer, whose rows this pipeline would "
                "lose. Pass buffer=. For only the weights, use hr.read_checkpoint()."
            )

    async def _launch(self) -> None:
        """Start the buffer and the actors side by side."""
        runtime, buffer = self.runtime, self.buffer
        runtime.preload(*self.config.modules)
        imported = await import_tensordict(runtime)
        acquired = asyncio.ensure_future(self.acquire(runtime))
        await asyncio.sleep(0)  # It registers its undoing first, so that Ray is released last.
        if buffer and buffer.adopt(runtime, self.config.step_timeout, self._seed):
            self._owns_buffer = True
            self.undo.push_async_callback(buffer.close)
        self.workers = WorkerSet(self._shared, self._collector_configs)
        self.undo.push_async_callback(self.workers.close)

        async def actors() -> None:
            await acquired
            if self._gateway:
                self.undo.push_async_callback(self._gateway.stop)
                await self._gateway.start()
            if buffer and runtime.may_wait("shard") and runtime.may_wait("collector"):
                await buffer.start()  # First, or the collectors could take all the room.
            await self.workers.launch()

        await together(
            acquired, actors(), shielded(imported), *([buffer.start()] if buffer else [])
        )

    async def _open_store(self, signature: Signature) -> None:
        config = self.config
        self.fields, self.store = signature.weights, WeightStore(signature.weights)
        self.undo.callback(self.store.set, CLOSED, 1)
        late = as_tensors(signature.late_weights, self.fields)
        try:
            arrays = checked({**late, **self.saved.weights}, self.fields, saved=True)
        except SchemaError as error:
            raise SchemaError(f"The checkpoint's weights don't fit the policy: {error}") from None
        self.store.publish(arrays, await self._first_version())
        self.weights = WeightClient(self.guard, store=self.store, on_publish=self._note_version)
        self.saved.weights.clear()
        self.acting = WeightStore(signature.weights) if config.repeatable else self.store
        if config.max_policy_lag is not None:
            self.store.set(ROUNDS, config.max_policy_lag + 1)
        self.agents = Agents(self.runtime, self.acting, config.step_timeout, self._take_digest)

    async def _first_version(self) -> int:
        """A buffer whose versions matter keeps one series: the policy follows its newest."""
        if self.buffer is None or self._restore_from is not None:
            return self.saved.version
        client = self.buffer.client
        own = await client.ask(client.coordinator.call(Coordinator.has_own_weights))
        if own or client.config.max_staleness is not None:
            return client.state.words[state.NEWEST_VERSION] + 1
        return 0

    async def _share_weights(self, client: Client) -> None:
        """Make this run's store the buffer's too, unless another pipeline's is."""
        if self.config.policy is None:
            return
        if client.coordinator.node == self.runtime.here():
            sharing = client.coordinator.call(Coordinator.share_weights, self.store.address)
            self._shares_weights = await client.ask(sharing)
        if not self._shares_weights and client.config.max_staleness is not None:
            raise OptionError(
                "A buffer with max_staleness has one series of versions, so it takes one pipeline "
                "with a policy at a time, which must be started on the buffer's machine."
            )

    async def _note_version(self, version: int) -> None:
        if self.client and self._shares_weights:
            await self.client.note_version(version)

    async def _feed_buffer(self, client: Client, archive: Archive | None) -> None:
        """The buffer's rows are replaced last, when nothing is left that could refuse the run."""
        self.client = client
        if client.state.words[state.SEALING] and not archive:
            raise OptionError(
                "The buffer takes no more rows, as finish() was called. Make a new one."
            )
        envs = max(each.grant.envs for each in self.workers.collectors)
        client.check_room(write=envs * self.config.rollout_length)
        restoration = await checkpoint.plan_restore(client, archive) if archive else None
        self.undo.push_async_callback(self._stop_feeding)
        self._feeding = True
        await client.add(state.FEEDERS, 1)
        if self.buffer and self.config.repeatable:
            from headrace.control.learner_consumer import RoundBufferConsumer

            seed, arrived = self.buffer.info.seed, self.changed.notify
            self.learner = self._rounds = RoundBufferConsumer(
                self.runtime.here(),
                client,
                seed,
                arrived,
                self._wait_until,
                self.store,
                self.acting,
            )
        await self._connect(self.learner or BufferConsumer(client))
        await self._share_weights(client)
        if (
            client.config.spec.queue
            and self._shares_weights
            and (lag := self.config.max_policy_lag) is not None
        ):
            await client.limit_staleness(lag)
        if restoration:
            await checkpoint.restore(client, restoration)

    async def _feed_learner(self) -> None:
        from headrace.control.learner_consumer import LearnerConsumer, RoundConsumer

        config = self.config
        common = self.runtime.here(), self.changed.notify, self.saved.writers
        if config.repeatable:
            overlap = config.max_policy_lag != 0
            self._rounds = RoundConsumer(*common, self.store, self.acting, overlap=overlap)
        self.learner = self._rounds or LearnerConsumer(*common, in_rounds=config.in_rounds)
        self._limit_rounds()
        await self._connect(self.learner)

    async def _connect(self, consumer: Consumer) -> None:
        self.undo.push_async_callback(consumer.close)
        self.undo.push_async_callback(self.workers.halt)
        await self.workers.connect(consumer, self.agents)

    def _limit_rounds(self) -> None:
        """Updates between two rollouts add one round at most, or rollouts would grow stale."""
        if self.learner and (lag := self.config.max_policy_lag) is not None:
            self.store.set(ROUNDS_LIMIT, self.learner.taken + lag + 1)

    def _take_digest(self, digest: Digest) -> None:
        for cause, message in digest.warnings.items():
            self._collector_configs[0].warnings.once(cause, message)
        self.progress.add(digest, rate_limited=bool(self.client and self.client.why_writers_wait()))
        asyncio.get_running_loop().call_soon(self.changed.notify)  # When the workers have it too.

    async def _collect(self) -> None:
        try:
            await self.workers.collect()
            await self._stop_feeding(finished=True)
            self.finished = True
        except Exception as error:
            self.ending = Failure.of(error)
            if self.ending.kind is not ClosedError:
                _log.error("The pipeline has failed. %s", self.ending.message)
            self._set_paused()
            if self.client and self._owns_buffer:
                self.client.state.end(self.ending)
            self._notify()
            await self.workers.halt()
            await self._stop_feeding()
        finally:
            self._notify()

    def _notify(self) -> None:
        self.changed.notify()
        if self.client:
            self.client.notifier.notify()

    async def _stop_feeding(self, *, finished: bool = False) -> None:
        if self.client and self._feeding:
            self._feeding = False
            with contextlib.suppress(HeadraceError):
                await self.client.add(state.FEEDERS, -1)
                if finished and self._owns_buffer:
                    await self.client.add(state.FINISHED, 1)

    def _end(self) -> None:
        self.last_stats = replace(self.snapshot(), state="closed")
        self.ending = self.ending or Failure(ClosedError, "The pipeline is closed.")
        self._notify()

    def guard(self) -> bool:
        """Raise if the run has failed or closed. Returns whether no pipeline will add more rows."""
        if self.ending:
            raise self.ending.error()
        return self.finished and not (self.client and self.client.fed)

    @property
    def paused(self) -> int:
        """The number of the present pause, or 0."""
        return self.acting.words[PAUSED]

    @property
    def steps(self) -> int:
        own = self.learner.steps if self.learner else self.workers.budget.stored
        return self.saved.steps + own

    def _set_paused(self) -> None:
        if not self.paused:
            self.acting.set(PAUSED, next(self._pauses))

    async def pause(self) -> None:
        if self._rounds and not self.paused:  # Or calls to the envs would have to wait for resume.
            await self._wait_until(self._rounds.is_between_rounds, Deadline("pause()"))
        self._set_paused()
        workers = self.workers.admitted + self.workers.retired
        resting = together(*(each.come_to_rest(lambda: self.paused) for each in workers))
        await self._guarded(resting, Deadline("pause()"), "the collectors to finish their step.")
        await self.agents.read()

    async def _scale(self, count: int) -> None:
        if reason := self.config.why_fixed:
            raise OptionError(f"scale() can't change this pipeline's collectors: {reason}")
        reason = "new collectors to start, or retired ones to finish their rollouts."
        await self._guarded(self.workers.scale(count), Deadline("scale()", slow=True), reason)

    async def _guarded(self, work: Coroutine[Any, Any, Any], limit: Deadline, reason: str) -> None:
        """Await work on the workers, which ends if the run fails or closes."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=limit.allow(reason)))[0]:
                self.guard()
            self.guard()
            task.result()
        finally:
            await stop(task)

    async def serve(self, request: Request) -> Any:
        """Carry a request out, from any loop. Only an evaluation ends if its caller gives up."""
        if isinstance(request, EvaluationRequest):
            return await background().run(self._evaluate(request))
        if isinstance(request, EnvRequest):
            return await shielded(self._steer(request))
        return await shielded(self._scale(request))

    async def _evaluate(self, request: EvaluationRequest) -> Scored:
        """Evaluate the weights as they are now, but for those in the request."""
        self.guard()
        version, arrays = await in_thread(self.store.copy)
        tensors = await in_thread(as_tensors, arrays | request.weights, self.fields)
        attributes = list(self._shared.attributes.values())
        trained = Trained(tensors, version, len(self.workers.admitted), attributes, self._steer)
        return await self._evaluations.run(request, trained)

    async def _steer(self, request: EnvRequest) -> list[Answer]:
        if self._rounds:  # So that it reaches each env at the same step in every run.
            await self._wait_until(self._rounds.is_between_rounds, Deadline("A call to the envs"))
        return await self.workers.steer(request, self.guard)

    async def stats(self) -> PipelineStats:
        if not self.ending:
            await self.agents.read()
            if self.client:
                with contextlib.suppress(HeadraceError):
                    await self.client.sync()
        return self.snapshot()

    def snapshot(self) -> PipelineStats:
        workers, progress, version = self.workers, self.progress, self.store.words[VERSION]
        pending = [PendingActor(w.role, w.index, w.demand) for w in workers.everyone if w.demand]
        actors = [
            ActorInfo(each.role, each.index, each.actor.pid, each.actor.node, each.restarts)
            for each in workers.members
            if each.actor and each.state not in (WorkerState.PENDING, WorkerState.STOPPED)
        ]
        for index, shard in enumerate(self.buffer.shards if self.buffer else ()):
            if shard.demand:
                pending.append(PendingActor("shard", index, shard.demand))
        places = self.client.directory.places if self.client else ()
        for index, place in enumerate(places):
            if place.actor:
                actors.append(
                    ActorInfo("shard", index, place.actor.pid, place.node, place.restarts)
                )
        acted_on = [each.status.oldest_version for each in workers.admitted]
        times, bottleneck = progress.times()
        stats = PipelineStats(
            state="finished" if self.finished else "paused" if self.paused else "running",
            steps=self.steps,
            total_steps=self.config.total_steps,
            episodes=progress.episodes,
            recent_returns=tuple(progress.recent_returns),
            restarts=workers.restarts + sum(place.restarts for place in places),
            policy_version=version,
            policy_lag=version - min((each for each in acted_on if each >= 0), default=version),
            elapsed=monotonic() - progress.began,
            times=times,
            bottleneck=bottleneck,
            actors=tuple(actors),
            buffer=stats_of(self.client) if self.client else None,
            pending=tuple(pending),
            dropped_steps=progress.dropped_steps,
        )
        if self.ending:
            return replace(stats, state="closed" if self.ending.kind is ClosedError else "failed")
        return stats

    async def save(self, path: str, extra: Packed) -> None:
        async with checkpoint.writing(path) as (archive, manifest):
            version, arrays = await in_thread(self.store.copy)
            stats = await self.stats()
            if self.client:
                manifest["buffer"] = await checkpoint.save_buffer(self.client, archive)
            requests = self._shared.attributes.items()
            attributes = await in_thread(lambda: {n: saveable(each.given) for n, each in requests})
            saved = Saved(
                stats.steps,
                stats.episodes,
                stats.recent_returns,
                version,
                self.learner.writers if self.learner else 0,
                as_tensors(arrays, self.fields),
                attributes=attributes,
            )
            manifest["pipeline"] = await saved.add_to(archive, extra)

    def holdup(self) -> str:
        """Why collection isn't getting on, as the end of "waited for"."""
        workers = self.workers.members
        statuses = [each.status for each in self.workers.collectors + self.workers.retired]
        if self.paused:
            return "resume(): the pipeline is paused."
        if pending := [str(each) for each in workers if each.state is WorkerState.PENDING]:
            return f"the autoscaler to add a node for {' and '.join(pending)}."
        if starting := [str(each) for each in workers if each.state is WorkerState.STARTING]:
            return f"{' and '.join(starting)} to restart."
        if self._rounds:
            if self._rounds.is_between_rounds():
                return "the learner: with repeatable=True, only its calls move collection on."
            return "the collectors to finish their round."
        if any(status.waits_for_weights and not status.in_flight for status in statuses):
            lag = self.config.max_policy_lag
            return f"update_policy(): max_policy_lag={lag} holds the collectors back."
        if self.client and (reason := self.client.why_writers_wait()):
            return reason
        if self.learner and any(status.in_flight for status in statuses):
            return "the learner to take rollouts(), as there is no buffer."
        return f"the collectors, which have done {self.steps:,} steps."

    async def join(self, timeout: float | None) -> None:
        limit, steps = Deadline("join()", timeout, quiet=True), -1
        while True:
            mark = self.changed.mark()
            self.guard()
            if self.finished:
                return
            if self.steps != steps:  # Only a standstill is worth a log line.
                steps, standstill = self.steps, Deadline("join()")
            reason = self.holdup()
            await self.changed.wait(mark, min(limit.allow(reason), standstill.allow(reason)))

    async def _wait_until(self, condition: Callable[[], object], deadline: Deadline) -> bool:
        """Returns False if the run finishes first."""
        while True:
            mark = self.changed.mark()
            self.guard()
            if (met := bool(condition())) or self.finished:
                return met
            await self.changed.wait(mark, deadline.allow(self.holdup()))

    async def next_rollout(
        self, form: "RolloutForm", timeout: float | None, check_open: Callable[[], None]
    ) -> "TensorDictBase":
        learner, budget = self.learner, self.workers.budget
        assert learner is not None
        learner.give_back()
        await asyncio.sleep(0)
        deadline = Deadline("rollouts()", timeout)
        while True:
            mark = self.changed.mark()
            check_open()
            self.guard()
            if (rollout := await learner.take(form)) is not None:
                self._limit_rounds()
                if budget.is_met(learner.steps):
                    learner.give_back()  # Nothing will overwrite it, and `join` needs it back.
                return rollout
            if budget.is_met(learner.steps):
                raise StopAsyncIteration
            await self.changed.wait(mark, deadline.allow(self.holdup()))


class EpisodeCursor:
    """One iterator's place among a run's finished episodes."""

    def __init__(self, *, skips: bool) -> None:
        self._skips, self._number = skips, 0
        self._ahead: Iterator[Episode] = iter(())

    async def next(self, run: Run, check_open: Callable[[], None]) -> Episode:
        await asyncio.sleep(0)
        deadline = Deadline("episodes()")
        while (episode := next(self._ahead, None)) is None:
            mark, finished, before = run.changed.mark(), run.finished, self._number
            self._number, self._ahead = run.progress.since(before, skips=self._skips)
            if self._number == before:
                if finished:
                    raise StopAsyncIteration
                check_open()
                run.guard()
                await run.changed.wait(mark, deadline.allow(run.holdup()))
        return episode
