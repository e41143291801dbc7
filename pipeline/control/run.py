"""One run of a pipeline: its parts put together, and its state. It lives on the background loop."""

import asyncio
import contextlib
import itertools
import logging
from dataclasses import replace
from time import monotonic

from headrace.actors.envs.steering import Answer, Request
from headrace.actors.policy.torch_policy import weights_of
from headrace.actors.policy.weights import (
    CLOSED,
    PAUSED,
    ROUNDS,
    ROUNDS_LIMIT,
    VERSION,
    WeightStore,
)
from headrace.actors.replay import checkpoint, state
from headrace.actors.replay.client import Client
from headrace.actors.runtime.failure import Failure
from headrace.control import weights
from headrace.control.buffer_service import BufferService, stats_of
from headrace.control.config import PipelineConfig
from headrace.control.crew import Crew
from headrace.control.evaluations import Evaluations, Order, Outcome
from headrace.control.feeds import LearnerFeed
from headrace.control.gateway import GatewayWorker, Notice
from headrace.control.lifecycle import Service, import_tensordict
from headrace.control.relays import WeightStores
from headrace.control.routes import BufferFeed
from headrace.control.saved import Saved
from headrace.control.scaling import Scaling
from headrace.control.shards import KeeperWorker
from headrace.control.supervisor import Supervisor
from headrace.stats import ActorInfo, PendingActor, PipelineStats
from headrace.storage.checkpoint.archive import Archive
from headrace.storage.checkpoint.extra import Packed
from headrace.storage.checkpoint.restore import saved_buffer
from headrace.storage.errors import ClosedError, HeadraceError, SchemaError
from headrace.storage.shm.memory import Segment
from headrace.storage.shm.notifier import Notifier
from headrace.storage.threads import in_thread, shielded, stop, together

_log = logging.getLogger("headrace")


class Run(Service):
    """Runs `plan`, into `buffer` if there is one. `seed` is for a buffer that has none.

    Attributes:
        changed: Is notified when the state or a counter changes.
        saved: What the run goes on from.
        ending: Why it failed or closed.
    """

    what = "pipeline"
    changed: Notifier
    crew: Crew
    store: WeightStore

    def __init__(
        self,
        plan: PipelineConfig,
        buffer: BufferService | None,
        seed: int | None,
        restore_from: str | None,
        name: str | None,
    ) -> None:
        super().__init__()
        self.plan, self.buffer, self.saved = plan, buffer, Saved()
        self.client: Client | None = None
        self.learner: LearnerFeed | None = None
        self.ending: Failure | None = None
        self.finished = False
        self.last_stats: PipelineStats | None = None
        self._seed, self._restore_from = seed, restore_from
        self._gateway = (
            GatewayWorker(plan.runtime, name, self._notice, self._serve) if name else None
        )
        self._feeding = self._owns_buffer = False
        self._pauses = itertools.count(1)

    @property
    def reachable_elsewhere(self) -> bool:
        return bool(self._gateway or (self.buffer and self.buffer.reachable_elsewhere))

    async def _open(self) -> None:
        plan, self.changed = self.plan, Notifier(Segment.create(1), 0)
        jobs, archive = await in_thread(plan.jobs), None
        if hasattr(plan.policy, "state_dict") and not plan.is_factory:
            own = plan.policy.state_dict()
            self.saved = Saved(
                weights={n: own[n].detach().clone() for n in weights_of(plan.policy)}
            )
        async with contextlib.AsyncExitStack() as stack:
            if self._restore_from is not None:
                archive = await stack.enter_async_context(checkpoint.reading(self._restore_from))
                self.saved = await in_thread(Saved.read, archive)
            self.crew = Crew(plan, jobs, self.saved.steps, self.changed)
            self._scaling = Scaling(self.crew)
            await self._launch()
            if self.buffer is None:
                await self._feed_learner()
            else:
                await self._feed_buffer(self.buffer.client, archive)
        self.crew.progress.go_on_from(self.saved.episodes, self.saved.returns)
        self.keep(self._supervise())
        self._evaluations = Evaluations(plan, jobs)
        self.undo.push_async_callback(self._evaluations.close)
        self.undo.callback(self._end)
        if self._gateway:
            await self._gateway.post(limit=None)  # On a busy machine, its imports take long.
            supervisor = Supervisor()  # Of its own, as it outlasts the collecting.
            supervisor.add(self._gateway)
            self.keep(supervisor.watch())

    async def _launch(self) -> None:
        """Start the buffer and the actors side by side."""
        runtime, buffer = self.plan.runtime, self.buffer
        runtime.preload(*self.plan.modules)
        imported = await import_tensordict(runtime)
        acquired = asyncio.ensure_future(self.acquire(runtime))
        await asyncio.sleep(0)  # It registers its undoing first, so that Ray is released last.
        if buffer and buffer.adopt(runtime, self.plan.step_timeout, self._seed):
            self._owns_buffer = True
            self.undo.push_async_callback(buffer.close)
        self.undo.push_async_callback(self.crew.supervisor.close)
        self.undo.push_async_callback(self._scaling.close)

        async def actors() -> None:
            await acquired
            if self._gateway:
                self.undo.push_async_callback(self._gateway.retire)
                await self._gateway.start()
            if buffer and runtime.may_wait("shard") and runtime.may_wait("collector"):
                await buffer.start()  # First, or the collectors could take all the room.
            await self.crew.launch(self._scaling.launch)

        await together(
            acquired, actors(), shielded(imported), *([buffer.start()] if buffer else [])
        )

    def _open_store(self) -> None:
        plan, crew = self.plan, self.crew
        self.store = WeightStore(crew.signature.weights)
        self.undo.callback(self.store.set, CLOSED, 1)
        crew.stores = WeightStores(
            plan.runtime, self.store, crew.supervisor, plan.step_timeout, crew.wake_all
        )
        late = weights.as_tensors(crew.signature.late_weights, self.store.fields)
        try:
            arrays = weights.checked({**late, **self.saved.weights}, self.store.fields, saved=True)
        except SchemaError as error:
            raise SchemaError(f"The checkpoint's weights don't fit the policy: {error}") from None
        self.store.publish(arrays, self.saved.version, wait=True)
        if plan.max_policy_lag is not None:
            self.store.set(ROUNDS, plan.max_policy_lag + 1)

    async def _feed_buffer(self, client: Client, archive: Archive | None) -> None:
        """The buffer's rows are replaced last, when nothing is left that could refuse the run."""
        crew, self.client = self.crew, client
        crew.feed = BufferFeed(client)
        crew.progress.rate_limited = lambda: bool(client.why_writers_wait())
        envs = max(collector.ready.envs for collector in crew.collectors)
        client.check_room(write=envs * self.plan.rollout_length)
        crew.supervisor.add(KeeperWorker(client, client.check))
        if archive:
            saved_buffer(archive)  # That it has none says more than that its weights don't fit.
        self._open_store()
        restoration = await checkpoint.plan_restore(client, archive) if archive else None
        self.undo.push_async_callback(self._stop_feeding)
        self.undo.push_async_callback(crew.feed.close)
        self._feeding = True
        await client.add(state.FEEDERS, 1)
        await crew.connect_all()
        if restoration:
            await checkpoint.restore(client, restoration)

    async def _feed_learner(self) -> None:
        self._open_store()
        in_rounds = self.plan.max_policy_lag is not None
        self.crew.feed = self.learner = LearnerFeed(
            self.plan.runtime.here(), self.changed.notify, self.saved.writers, in_rounds=in_rounds
        )
        self.undo.push_async_callback(self.learner.close)
        self.note_taken()
        await self.crew.connect_all()

    def note_taken(self) -> None:
        """Updates between two rollouts add one round at most, or rollouts would grow stale."""
        if self.learner and (lag := self.plan.max_policy_lag) is not None:
            self.store.set(ROUNDS_LIMIT, self.learner.taken + lag + 1)

    async def _supervise(self) -> None:
        try:
            await self._collect()
            await self._stop_feeding(finished=True)
            self.finished = True
        except Exception as error:
            self.ending = Failure.of(error)
            if self.ending.kind is not ClosedError:
                _log.error("The pipeline has failed. %s", self.ending.message)
            self.pause()
            if self.client and self._owns_buffer:
                self.client.state.end(self.ending)
            self._notify()
            await self._stop_feeding()
        finally:
            self._notify()

    async def _collect(self) -> None:
        crew, scaling = self.crew, self._scaling
        watching = crew.supervisor.watch(until=lambda: crew.finished)
        tasks = list(map(asyncio.ensure_future, (watching, scaling.follow(), crew.follow_feed())))
        try:
            await next(asyncio.as_completed(tasks))
        finally:
            await stop(*tasks)
            await scaling.drop_pending()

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
    def paused(self) -> bool:
        return bool(self.store.words[PAUSED])

    @property
    def steps(self) -> int:
        return int(self.saved.steps + (self.learner or self.crew).steps)

    def pause(self) -> None:
        if not self.paused:
            self.store.set(PAUSED, next(self._pauses))

    async def scale(self, count: int) -> None:
        await self._scaling.scale(count, self.guard)

    async def _serve(self, request: Request | Order | int) -> object:
        if isinstance(request, Order):
            return await self.evaluate(request)
        return await (self.scale(request) if isinstance(request, int) else self.steer(request))

    async def evaluate(self, order: Order) -> Outcome:
        self.guard()
        attributes = list(self.crew.steering.attributes.values())
        return await self._evaluations.of_newest(order, self.store, attributes)

    async def steer(self, request: Request) -> list[Answer]:
        return await self.crew.steering.send(request, self.guard)

    async def stats(self) -> PipelineStats:
        if not self.ending:
            await self.crew.monitors.poll()
            if self.client:
                with contextlib.suppress(HeadraceError):
                    await self.client.sync()
        return self.snapshot()

    def snapshot(self) -> PipelineStats:
        crew, version = self.crew, self.store.words[VERSION]
        actors, pending, restarts = [], [], crew.gone_restarts
        for m in crew.members + crew.joining + crew.leaving:
            restarts += m.restarts
            if m.pending is not None:
                pending.append(PendingActor(m.role, m.index, m.pending))
        for m in crew.members:
            if m.pending is None:
                actors.append(ActorInfo(m.role, m.index, m.actor.pid, m.actor.node, m.restarts))
        for index, shard in enumerate(self.buffer.shards if self.buffer else ()):
            if shard.pending is not None:
                pending.append(PendingActor("shard", index, shard.pending))
        for index, place in enumerate(self.client.directory.places if self.client else ()):
            restarts += place.restarts
            if actor := place.actor:
                actors.append(ActorInfo("shard", index, actor.pid, place.node, place.restarts))
        acted = [standing.oldest_version for each in crew.collectors if (standing := each.standing)]
        episodes, returns, times, bottleneck = crew.progress.summary()
        stats = PipelineStats(
            state="finished" if self.finished else "paused" if self.paused else "running",
            steps=self.steps,
            total_steps=self.plan.total_steps,
            episodes=episodes,
            recent_returns=returns,
            restarts=restarts,
            policy_version=version,
            policy_lag=version - min((v for v in acted if v is not None), default=version),
            elapsed=monotonic() - crew.progress.began,
            times=times,
            bottleneck=bottleneck,
            actors=tuple(actors),
            buffer=stats_of(self.client) if self.client else None,
            pending=tuple(pending),
        )
        if self.ending:
            return replace(stats, state="closed" if self.ending.kind is ClosedError else "failed")
        return stats

    def _notice(self) -> Notice:
        shared = self.buffer.share() if self.buffer else None
        return Notice(self.snapshot(), self.store.address, shared)

    async def save(self, path: str, extra: Packed) -> None:
        async with checkpoint.writing(path) as (archive, manifest):
            stats = await self.stats()
            version, arrays = await in_thread(self.store.copy)
            if self.client:
                manifest["buffer"] = await checkpoint.save_buffer(self.client, archive)
            saved = Saved(
                stats.steps,
                stats.episodes,
                stats.recent_returns,
                version,
                self.learner.writers if self.learner else 0,
                weights.as_tensors(arrays, self.store.fields),
            )
            manifest["pipeline"] = await saved.add_to(archive, extra)
