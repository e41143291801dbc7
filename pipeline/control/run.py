"""One run of a pipeline: its parts put together, and its state. It lives on the background loop."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Mapping
from time import monotonic
from typing import Any

import torch

from headrace.actors.policy import weight_store
from headrace.actors.replay import state
from headrace.actors.replay.client import Link
from headrace.actors.replay.writing import owed
from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.runtime import Runtime
from headrace.buffer import stats_of
from headrace.control import weights
from headrace.control.feeds import BufferFeed, LearnerFeed
from headrace.control.supervisor import Plan, Supervisor
from headrace.replay import checkpoint
from headrace.stats import ActorInfo, PipelineStats
from headrace.storage.errors import ClosedError, HeadraceError, SchemaError
from headrace.storage.shm.memory import Segment
from headrace.storage.shm.notifier import Notifier
from headrace.storage.threads import in_thread, stop

_log = logging.getLogger("headrace")

NEW: Mapping[str, Any] = {"steps": 0, "episodes": 0, "returns": [], "version": 0, "streams": 0}
"""The counters of a run that isn't restored, as a checkpoint has them."""


class Run:
    """`changed` rings when the state or a counter does. `saved` has the counters to go on from."""

    def __init__(
        self, runtime: Runtime, plan: Plan, max_policy_lag: int | None, saved: Mapping[str, Any]
    ) -> None:
        self.changed = Notifier(Segment.create(1), 0)
        self.supervisor = Supervisor(runtime, plan, self.changed.notify)
        self.link: Link | None = None
        self.learner: LearnerFeed | None = None
        self.ending: Failure | None = None
        self.finished = False
        self._runtime, self._plan, self._lag, self._saved = runtime, plan, max_policy_lag, saved
        self._undo = contextlib.AsyncExitStack()
        self._feeding = self._owns_buffer = False

    async def begin(self, link: Link | None, owns_buffer: bool, initial: Mapping[str, Any]) -> None:
        """Start collecting, with launched actors, from the weights `initial`."""
        supervisor, progress = self.supervisor, self.supervisor.progress
        self.link, self._owns_buffer = link, owns_buffer
        stores = supervisor.stores = weights.WeightStores(
            self._runtime, supervisor.signature.weights
        )
        self._undo.push_async_callback(stores.close)
        self.store = stores.home
        self._undo.callback(self.store.set, weight_store.CLOSED, 1)
        try:
            arrays = weights.checked(initial, self.store.fields)
        except SchemaError as error:
            raise SchemaError(f"The checkpoint's weights don't fit the policy: {error}") from None
        self.store.publish(arrays, self._saved["version"], wait=True)
        if link:
            supervisor.feed = BufferFeed(link)
            progress.rate_limited = lambda: not link.board.ledger.may_write()
            await link.ask(link.home, "add", state.FEEDERS, 1)
            self._feeding = True
        else:
            in_rounds = self._lag is not None
            self.learner = LearnerFeed(
                self._runtime.here(), self.changed.notify, in_rounds=in_rounds
            )
            self.learner.streams, supervisor.feed = self._saved["streams"], self.learner
        self._undo.push_async_callback(supervisor.feed.close)
        if self._lag is not None:
            self.store.set(weight_store.ROUNDS, self._lag + 1)
            self.note_taken()
        progress.episodes = self._saved["episodes"]
        progress.recent_returns.extend(self._saved["returns"])
        await supervisor.begin()
        progress.began = monotonic()
        self._task = asyncio.ensure_future(self._supervise())
        self._undo.push_async_callback(stop, self._task)

    def note_taken(self) -> None:
        """Updates between two rollouts add one round at most, or rollouts would grow stale."""
        if self.learner and self._lag is not None:
            self.store.set(weight_store.ROUNDS_LIMIT, self.learner.taken + self._lag + 1)

    async def _supervise(self) -> None:
        try:
            await self.supervisor.supervise()
            await self._stop_feeding(finished=True)
            self.finished = True
        except Exception as error:
            self.ending = Failure.of(error)
            if self.ending.kind != ClosedError:
                _log.error("The pipeline has failed. %s", self.ending.message.partition("\n")[0])
            self.store.set(weight_store.PAUSED, 1)
            if self.link and self._owns_buffer:
                self.link.board.end(self.ending)
            await self._stop_feeding(finished=False)
        finally:
            self._ring()

    def _ring(self) -> None:
        self.changed.notify()
        if self.link:
            self.link.board.notifier.notify()

    async def _stop_feeding(self, *, finished: bool) -> None:
        if self.link and self._feeding:
            self._feeding = False
            with contextlib.suppress(HeadraceError):
                await self.link.ask(self.link.home, "add", state.FEEDERS, -1)
                if finished and self._owns_buffer:
                    await self.link.ask(self.link.home, "add", state.FINISHED, 1)

    def guard(self) -> bool:
        """Raise if the run has failed or closed. Returns whether no pipeline will add more rows."""
        if self.ending:
            raise self.ending.error()
        return self.finished and not (self.link and self.link.board.words[state.FEEDERS])

    @property
    def steps(self) -> int:
        positions = [member.position for member in self.supervisor.collectors]
        if self.learner:
            positions = list(self.learner.positions.values())
        return int(self._saved["steps"] + sum(positions))

    @property
    def delivered(self) -> bool:
        """Whether `rollouts()` has handed out the last one."""
        assert self.learner is not None
        return all(self.learner.positions[m.index] >= m.quota for m in self.supervisor.collectors)

    def holdup(self) -> str:
        """Why collection isn't getting on, as the end of "waited for"."""
        members, words = self.supervisor.collectors, self.store.words
        if words[weight_store.PAUSED]:
            return "resume(): the pipeline is paused."
        if restarting := [str(m) for m in members + self.supervisor.servers if m.restarting]:
            return f"{' and '.join(restarting)} to restart."
        reports = [member.report for member in members if member.report]
        if self._lag is not None and any(
            r.activity == "learner" and not r.in_flight for r in reports
        ):
            return f"update_policy(): max_policy_lag={self._lag} holds the collectors back."
        if self.link and not self.link.board.ledger.may_write():
            return owed(self.link)
        if self.learner and any(report.in_flight for report in reports):
            return "the learner to take rollouts(), as there is no buffer."
        return f"the collectors, which have done {self.steps:,} steps."

    def last_old_reports(self) -> dict[tuple[int, int], int]:
        """The highest number that a report made before now can have, for each collector's actor.

        Two may be on their way: its heartbeat's and a poll's.
        """
        members = self.supervisor.collectors
        return {(m.index, m.restarts): (m.report.number if m.report else 0) + 2 for m in members}

    def at_rest(self, old: Mapping[tuple[int, int], int]) -> bool:
        """Whether reports after `old` show the collectors stopped, with all stored that can be."""
        stuck = self.link is None or not self.link.board.ledger.may_write()
        return all(
            member.position >= member.quota
            or member.restarting
            or (
                member.report is not None
                and member.report.number > old.get((member.index, member.restarts), 0)
                and member.report.activity not in ("starting", "envs", "inference")
                and (stuck or not member.report.in_flight)
            )
            for member in self.supervisor.collectors
        )

    async def stats(self) -> PipelineStats:
        if not self.ending:
            await self.supervisor.poll()
            if self.link:
                with contextlib.suppress(HeadraceError):
                    await self.link.sync()
        return self.snapshot()

    def snapshot(self) -> PipelineStats:
        supervisor, version = self.supervisor, self.store.words[weight_store.VERSION]
        members = supervisor.collectors + supervisor.servers
        actors = [ActorInfo(m.role, m.index, m.live.pid, m.live.node, m.restarts) for m in members]
        for index, place in enumerate(self.link.directory.places if self.link else ()):
            if place.actor:
                actors.append(
                    ActorInfo("shard", index, place.actor.pid, place.node, place.restarts)
                )
        acted = [m.report.oldest_version for m in members if m.report]
        episodes, returns, times, bottleneck = supervisor.progress.summary()
        state: Any = "paused" if self.store.words[weight_store.PAUSED] else "running"
        if self.ending:
            state = "closed" if self.ending.kind == ClosedError else "failed"
        elif self.finished:
            state = "finished"
        total = self._plan.total_steps
        return PipelineStats(
            state=state,
            steps=self.steps,
            total_steps=None if total is None else total + self._saved["steps"],
            episodes=episodes,
            recent_returns=returns,
            restarts=sum(actor.restarts for actor in actors),
            policy_version=version,
            policy_lag=version - min((v for v in acted if v is not None), default=version),
            elapsed=monotonic() - supervisor.progress.began,
            times=times,
            bottleneck=bottleneck,
            actors=tuple(actors),
            buffer=stats_of(self.link) if self.link else None,
        )

    async def save(self, path: str | os.PathLike[str], extra: Mapping[str, torch.Tensor]) -> None:
        async with checkpoint.writing(path) as (archive, manifest):
            stats = await self.stats()
            version, arrays = await in_thread(self.store.copy)
            if self.link:
                manifest["buffer"] = await checkpoint.save_buffer(self.link, archive)
            manifest["pipeline"] = {
                "steps": stats.steps,
                "episodes": stats.episodes,
                "returns": stats.recent_returns,
                "version": version,
                "streams": self.learner.streams if self.learner else 0,
                "weights": await checkpoint.add_tensors(
                    archive, weights.as_tensors(arrays, self.store.fields)
                ),
                "extra": await checkpoint.add_tensors(archive, extra),
            }

    async def close(self) -> None:
        self.ending = self.ending or Failure(ClosedError, "The pipeline is closed.")
        self._ring()
        try:
            await self._undo.aclose()
            await self._stop_feeding(finished=False)
        finally:
            await self.supervisor.close()
