"""Waiting on a run: for its end, a pause, rollouts or episodes. Each wait says what holds it up."""

import asyncio
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from headrace.actors.policy.weights import PAUSED
from headrace.actors.runtime.deadline import Deadline
from headrace.control.collectors import CollectorWorker
from headrace.control.feeds import LearnerFeed
from headrace.control.run import Run
from headrace.stats import Episode
from headrace.storage.threads import background

if TYPE_CHECKING:
    from tensordict import TensorDictBase


def holdup(run: Run) -> str:
    """Why collection isn't getting on, as the end of "waited for"."""
    crew, lag = run.crew, run.plan.max_policy_lag
    reports = [standing for each in crew.collectors + crew.leaving if (standing := each.standing)]
    if run.paused:
        return "resume(): the pipeline is paused."
    if pending := [str(member) for member in crew.members if member.pending]:
        return f"the autoscaler to add a node for {' and '.join(pending)}."
    if restarting := [str(member) for member in crew.members if member.restarting]:
        return f"{' and '.join(restarting)} to restart."
    if lag is not None and any(r.activity == "learner" and not r.in_flight for r in reports):
        return f"update_policy(): max_policy_lag={lag} holds the collectors back."
    if run.client and (reason := run.client.why_writers_wait()):
        return reason
    if run.learner and any(report.in_flight for report in reports):
        return "the learner to take rollouts(), as there is no buffer."
    return f"the collectors, which have done {run.steps:,} steps."


async def join(run: Run, timeout: float | None) -> None:
    limit, steps = Deadline("join()", timeout, quiet=True), -1
    while True:
        mark = run.changed.mark()
        run.guard()
        if run.finished:
            return
        if run.steps != steps:  # Only a standstill is worth a log line.
            steps, standstill = run.steps, Deadline("join()")
        reason = holdup(run)
        await run.changed.wait(mark, min(limit.allow(reason), standstill.allow(reason)))


async def pause(run: Run) -> None:
    deadline, crew = Deadline("pause()"), run.crew
    run.pause()

    def at_rest(collector: CollectorWorker) -> bool:
        if collector.done or collector.restarting:
            return True
        report = collector.standing
        if report is None or report.pause != run.store.words[PAUSED]:
            return False
        stuck = run.client is None or run.client.why_writers_wait()
        stepping = report.activity in ("starting", "envs", "inference")
        return not stepping and bool(stuck or not report.in_flight)

    while run.paused:
        await background().run(crew.monitors.poll())
        run.guard()
        if all(map(at_rest, crew.collectors + crew.leaving)):
            return
        await asyncio.sleep(min(0.005, deadline.allow("the collectors to finish their step.")))


async def next_rollout(
    run: Run, feed: LearnerFeed, lazy: bool, timeout: float | None, check_open: Callable[[], None]
) -> "TensorDictBase":
    def delivered() -> bool:
        return run.crew.budget.taken(feed.positions)

    feed.give_back()
    await asyncio.sleep(0)
    deadline = Deadline("rollouts()", timeout)
    while True:
        mark = run.changed.mark()
        check_open()
        run.guard()
        if (rollout := await feed.take(lazy=lazy)) is not None:
            run.note_taken()
            if delivered():
                feed.give_back()  # Nothing will overwrite it, and `join` needs it back.
            return rollout
        if delivered():
            raise StopAsyncIteration
        await run.changed.wait(mark, deadline.allow(holdup(run)))


class EpisodeCursor:
    """One iterator's place among a run's finished episodes."""

    def __init__(self, run: Run) -> None:
        self._run, self._number = run, 0
        self._ahead: Iterator[Episode] = iter(())

    async def next(self, check_open: Callable[[], None]) -> Episode:
        await asyncio.sleep(0)
        run, deadline = self._run, Deadline("episodes()")
        while (episode := next(self._ahead, None)) is None:
            mark, finished, before = run.changed.mark(), run.finished, self._number
            self._number, self._ahead = run.crew.progress.since(before)
            if self._number == before:
                if finished:
                    raise StopAsyncIteration
                check_open()
                run.guard()
                await run.changed.wait(mark, deadline.allow(holdup(run)))
        return episode
