"""Filling a queue slot with a rollout: directly, or through a private tape if it must be dense."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from headrace.actors.collect.recorder import Recorder
from headrace.actors.collect.rollout import (
    FLAGS,
    Backlog,
    EpisodeTracker,
    Finished,
    fill_time_major,
)
from headrace.actors.envs.base import Envs
from headrace.actors.envs.checks import Warnings, warn_of_values
from headrace.actors.transport.queue import Slot
from headrace.storage.schema import POLICY_VERSION, SKIP, Arrays, Schema

Postprocess = Callable[[Arrays, Schema, Slot], bool]


class Filled(NamedTuple):
    """What a slot now holds. `oldest_version` is None if it has random steps."""

    steps: int
    time_major: bool
    episodes: list[Finished]
    oldest_version: int | None


class Filler:
    """Makes `[length, count]` rollouts of what `recorder` steps, whose first group is `envs`."""

    def __init__(
        self,
        recorder: Recorder,
        tracker: EpisodeTracker,
        envs: Envs,
        shape: tuple[int, int],
        warnings: Warnings,
    ) -> None:
        self._recorder, self._tracker, self._envs = recorder, tracker, envs
        self._length, self._count = shape
        self._warnings = warnings

    async def directly(self, slot: Slot, room: int) -> Filled:
        """Record straight into the slot, and mark any steps beyond `room` as skipped."""
        length = self._length

        def fit(schema: Schema) -> Arrays:
            return slot.fit(schema, (length, self._count))

        tape = await self._recorder.record(fit, 0, length)
        while tape[FLAGS].all():  # A tape with no row may still lack keys.
            tape = await self._recorder.record(fit, 0, length)
        if self._recorder.unconfirmed:
            recorded, length = {key: array.copy() for key, array in tape.items()}, length + 1
            tape = await self._recorder.record(fit, length - 1, length)
            for key, array in recorded.items():
                tape[key][:-1] = array
        flags = tape[FLAGS].ravel()
        steps = len(flags) - int(np.count_nonzero(flags))
        if steps > room:
            flags[np.flatnonzero(flags == 0)[room:]] = SKIP
        return Filled(min(steps, room), True, [self._complete(tape)], _oldest(tape))

    async def densely(
        self, slot: Slot, backlog: Backlog, postprocess: Postprocess | None
    ) -> Filled:
        """Record on the backlog's tape, and put a dense block of it in the slot."""
        episodes = []
        while missing := backlog.missing() or int(self._recorder.unconfirmed):
            first, end = backlog.cursor, backlog.cursor + missing
            fit = functools.partial(backlog.fit, steps=end)
            tape = await self._recorder.record(fit, first, end)
            episodes.append(self._complete({key: array[first:end] for key, array in tape.items()}))
            backlog.cursor = end
        block = backlog.cut()
        filled = Filled(block[FLAGS].size, True, episodes, _oldest(block))
        if postprocess:
            return filled._replace(time_major=postprocess(block, self._recorder.schema, slot))
        fill_time_major(slot, block, self._recorder.schema)
        return filled

    def _complete(self, tape: Arrays) -> Finished:
        envs, seen = self._envs, self._envs.observation.schema
        finished = self._tracker.complete(tape, envs.final_infos)
        envs.final_infos.clear()
        from_env = [*(("next", *key) for key in seen), *seen, *envs.rewards.keys() & tape.keys()]
        warn_of_values(tape, tape[FLAGS] < SKIP, from_env, envs.action, self._warnings)
        return finished


def _oldest(rows: Arrays) -> int | None:
    oldest = int(rows[POLICY_VERSION].min())
    return oldest if oldest >= 0 else None
