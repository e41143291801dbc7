"""Keeping the heartbeats of one node's collectors, so that the driver needs one call for all.

Invariant: each collector has one heartbeat under way until it ends or fails, and each of its
reports goes into one digest, in order. The monitor decides nothing: the driver does the restarts.
"""

import asyncio
import contextlib
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from headrace.actors.collect.collector import Collector, Report
from headrace.actors.collect.rollout import Finished
from headrace.actors.runtime.failure import ActorLostError, Failure
from headrace.actors.runtime.heartbeat import HEARTBEAT, IDLE_HEARTBEAT, Heartbeat, Unheard, in_time
from headrace.actors.runtime.runtime import Actor, repeatable
from headrace.storage.errors import HeadraceError, StallError


class Fault(NamedTuple):
    """Why a collector must be replaced, and whether it could still close its envs."""

    failure: Failure
    answers: bool


@dataclass
class Digest:
    """All that is new, with the collectors under the keys by which they are watched.

    Attributes:
        standings: The number of each one's latest report, and its `Standing` as a plain tuple,
            which unpickles several times faster.
    """

    standings: dict[int, tuple[int, tuple[object, ...]]] = field(default_factory=dict)
    episodes: list[Finished] = field(default_factory=list)
    times: dict[str, float] = field(default_factory=dict)
    warnings: dict[Hashable, str] = field(default_factory=dict)
    faults: dict[int, Fault] = field(default_factory=dict)


@dataclass
class _Watched:
    key: int
    actor: Actor[Collector]
    heard: int
    task: asyncio.Task[None] = field(init=False)
    poll: asyncio.Task[None] | None = None


class Monitor:
    """`timeout` is the pipeline's `step_timeout`."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._watched: dict[int, _Watched] = {}
        self._digest, self._digests = Digest(), Unheard[Digest]()
        self._heartbeat, self._news, self._urgent = Heartbeat(), asyncio.Event(), asyncio.Event()

    async def watch(self, key: int, actor: Actor[Collector], who: str, heard: int) -> None:
        """Take a collector's reports from after number `heard`."""
        watched = self._watched[key] = _Watched(key, actor, heard)
        watched.task = asyncio.ensure_future(self._follow(watched, who))

    async def _follow(self, watched: _Watched, who: str) -> None:
        try:
            while watched.key in self._watched:
                call = watched.actor.call(Collector.heartbeat, watched.heard)
                reports = await in_time(call, who, "take one step", self._timeout, IDLE_HEARTBEAT)
                self._absorb(watched, reports)
        except HeadraceError as error:
            silent = isinstance(error, ActorLostError | StallError)
            self._end(watched, Fault(Failure.of(error), answers=not silent))

    def _absorb(self, watched: _Watched, reports: dict[int, Report]) -> None:
        digest = self._digest
        for number, report in reports.items():
            if number > watched.heard:
                watched.heard = number
                digest.standings[watched.key] = number, tuple(report.standing)
                digest.episodes += [chunk for chunk in report.episodes if len(chunk.returns)]
                for name, seconds in report.times.items():
                    digest.times[name] = digest.times.get(name, 0.0) + seconds
                digest.warnings |= report.warnings
                self._news.set()
                if report.over:
                    failure = report.failure
                    self._end(watched, Fault(failure, answers=True) if failure else None)

    def _end(self, watched: _Watched, fault: Fault | None) -> None:
        if self._watched.pop(watched.key, None) and fault:
            self._digest.faults[watched.key] = fault
        self._news.set()
        self._urgent.set()

    @repeatable
    async def heartbeat(self, heard: int, least: float) -> dict[int, Digest]:
        """The digests after number `heard`: once there is news, but `least` seconds apart.

        A collector's end is told at once.
        """
        await self._heartbeat.wait(least, self._urgent)
        await self._heartbeat.wait(IDLE_HEARTBEAT, self._news)
        self._heartbeat.answer()
        return self._close_digest(heard)

    @repeatable
    async def poll(self, heard: int) -> dict[int, Digest]:
        """The same, after asking each collector now, and waiting a moment for them."""
        polls = []
        for watched in self._watched.values():
            if watched.poll is None or watched.poll.done():
                watched.poll = asyncio.ensure_future(self._poll(watched))
            polls.append(watched.poll)
        if polls:
            await asyncio.wait(polls, timeout=2 * HEARTBEAT)
        return self._close_digest(heard)

    async def _poll(self, watched: _Watched) -> None:
        with contextlib.suppress(HeadraceError):
            self._absorb(watched, await watched.actor.call(Collector.report, watched.heard))

    def _close_digest(self, heard: int) -> dict[int, Digest]:
        digest, self._digest = self._digest, Digest()
        self._news.clear()
        self._urgent.clear()
        return self._digests.after(heard, replace(digest, episodes=_joined(digest.episodes)))

    def close(self) -> None:
        for watched in self._watched.values():
            watched.task.cancel()


def _joined(chunks: list[Finished]) -> list[Finished]:
    if len(chunks) < 2:
        return chunks
    *numbers, infos = zip(*chunks, strict=True)
    each = zip(infos, numbers[0], strict=True)
    joined = [i for own, rows in each for i in own or [None] * len(rows)] if any(infos) else None
    return [Finished._make([*map(np.concatenate, numbers), joined])]
