"""The one loop that steps envs: for whichever are ready, it gets actions and records the step."""

import asyncio
import functools
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from headrace.actors.collect.episodes import EpisodeTracker
from headrace.actors.collect.rollout import (
    DERIVED,
    FLAGS,
    HIDDEN,
    TRACK,
    Finished,
    fill_time_major,
)
from headrace.actors.collect.rollout_buffer import ORDER, Allocate, Backlog, RolloutBuffer
from headrace.actors.envs.base import Envs, Tracks
from headrace.actors.envs.checks import check_actions
from headrace.actors.envs.spaces import ENV_INDEX
from headrace.actors.policy.action_source import ActionSource, RandomSource
from headrace.actors.policy.spec import Signature
from headrace.actors.transport.queue import Slot
from headrace.storage.errors import HeadraceError, SchemaError, key_name
from headrace.storage.schema import (
    POLICY_VERSION,
    SKIP,
    Arrays,
    Field,
    Key,
    Schema,
    schema_of,
    with_agents,
)

_YIELD_EVERY = 0.01  # Seconds of stepping after which the actor's other calls get their turn.
_NUMBER = Field((), "int64")

Postprocess = Callable[[Arrays, Schema, Slot], bool]
"""Puts an `[envs, time]` block in a slot. Returns whether it went in as `[time, envs]`."""


class Rollout(NamedTuple):
    """What a slot now holds.

    Attributes:
        oldest_version: That of the oldest weights that chose an action, or None if any was random.
        dropped: Steps that were taken, but fit neither this dense rollout nor the next.
    """

    steps: int
    time_major: bool
    episodes: list[Finished]
    oldest_version: int | None
    dropped: int = 0


class Stopwatch:
    """Charges all time to one activity after another."""

    def __init__(self) -> None:
        self.activity = "starting"
        self.since = perf_counter()
        self._totals = dict.fromkeys(
            ("starting", "envs", "inference", "shards", "learner", "paused", "done"), 0.0
        )

    def switch(self, activity: str) -> None:
        now = perf_counter()
        self._totals[self.activity] += now - self.since
        self.activity, self.since = activity, now

    def totals(self) -> dict[str, float]:
        self.switch(self.activity)
        return {k: v for k, v in self._totals.items() if k not in ("starting", "done")}


class RolloutWorker:
    """Steps `envs` with actions from `source`, or at random if there is none.

    Each of `lanes` has one request for actions open, and steps while the others wait for theirs.
    `first_env` is the first env's global number, and `stream` makes the episodes' ids unique.
    `on_yield` is awaited between steps, about every 10 ms.

    Attributes:
        random_steps: How many more steps act at random.
        episodes: The episodes under way.
    """

    def __init__(
        self,
        envs: Envs,
        signature: Signature,
        source: ActionSource | None,
        *,
        lanes: Sequence[slice] | None = None,
        first_env: int = 0,
        stream: int = 0,
        clock: Stopwatch | None = None,
        on_yield: Callable[[], Awaitable[Any]] | None = None,
    ) -> None:
        self.random_steps = 0
        self.episodes = EpisodeTracker(envs, first_env, stream)
        self._envs, self._signature, self._source = envs, signature, source
        self._lanes = list(lanes or envs.lanes(overlap=False))
        self._clock, self._on_yield = clock or Stopwatch(), on_yield
        self._yield_at = 0.0
        self._acting: list[Tracks] = list(self._lanes)  # Whom each lane's request is for.
        # The lanes in the order of their turns, each with the source that it has asked.
        self._turns: deque[tuple[int, ActionSource | None]] = deque()
        self._turns.extend((lane, None) for lane in range(len(self._lanes)))
        self._random = RandomSource(
            signature, lambda lane, _: envs.random_actions(self._acting[lane])
        )
        self._all = np.arange(envs.tracks)
        self._add_inputs(first_env)
        schema = schema_of(self._inputs) | signature.inputs | envs.results
        schema |= signature.outputs | envs.action.schema | DERIVED
        schema = with_agents(schema, envs.agents)
        self._buffer = RolloutBuffer(envs, schema | ({TRACK: _NUMBER} if envs.players else {}))
        self._backlog: Backlog | None = None
        self._moves = 0

    def _add_inputs(self, first_env: int) -> None:
        """Add to the envs' inputs what the policy carries from step to step, and `env_index`."""
        envs, signature = self._envs, self._signature
        offered = {key: f for key, f in signature.inputs.items() if key not in signature.state}
        envs.offer(offered, signature.outputs)
        self._inputs = dict(envs.inputs)
        # For each carried input: the key of the last row that it repeats, and its first value.
        self._carried: list[tuple[Key, Key, Any]] = []
        for key, field in signature.inputs.items():
            if key in self._inputs and key not in signature.state:
                continue
            array = self._inputs[key] = np.zeros((envs.tracks, *field.shape), field.numpy)
            if key == ENV_INDEX:
                array[:] = first_env + self._all // max(envs.players, 1)
            elif key in signature.state:
                self._carried.append((key, ("next", *key), signature.state[key]))
            else:
                self._carried.append((key, signature.previous[key], 0))

    @property
    def schema(self) -> Schema | None:
        """What a row holds, or None if only a step can show that."""
        visible = {key: f for key, f in self._buffer.schema.items() if key not in HIDDEN}
        return visible if self._envs.settled else None

    async def collect(self, slot: Slot, length: int, room: int) -> Rollout:
        """Record up to `length` steps of each env, and `room` in all, straight into the slot.

        The slot then has a column for each track, with the rows that are no steps marked.
        """
        envs, episodes = self._envs, []

        def allocate(schema: Schema, lines: int) -> Arrays:
            return slot.fit(schema, (lines, envs.tracks))

        lines, steps = -(-length // max(envs.players, 1)), 0
        self._begin_rollout(length)
        while not steps:
            episodes.append(
                await self._record(allocate, lines, min(room, length * envs.count), room)
            )
            kept = envs.flags < SKIP
            steps = int(np.count_nonzero(kept))
        versions = envs.rows[POLICY_VERSION]
        return Rollout(steps, True, episodes, _oldest(versions if kept.all() else versions[kept]))

    async def collect_dense(
        self, slot: Slot, length: int, carry: bool, postprocess: Postprocess | None = None
    ) -> Rollout:
        """Put exactly `length` consecutive steps of each env into the slot.

        Steps of an env that is ahead wait for the next rollout if `carry`, and are dropped once
        they are `length` steps old. A player's rows always wait.
        """
        envs, buffer, episodes = self._envs, self._buffer, []
        if self._backlog is None:
            self._backlog = Backlog(envs.count, envs.players, length)
            buffer.schema = buffer.schema | ({ORDER: _NUMBER} if envs.players else {})
        backlog = self._backlog
        self._begin_rollout(int(backlog.missing().max()))
        while (missing := backlog.missing()).any():
            lines = int(missing.max())
            wanted = int(missing.sum()) if envs.players else lines * envs.count
            lines = -(-lines // max(envs.players, 1))
            episodes.append(await self._record(backlog.allocate, lines, wanted, None))
            backlog.end += buffer.lines
        keep = length if carry else 0
        block, dropped = backlog.cut(backlog.end if envs.players else keep)
        schema = {key: buffer.schema[key] for key in block}
        rollout = Rollout(
            block[FLAGS].size, True, episodes, _oldest(block[POLICY_VERSION]), dropped
        )
        if postprocess:
            return rollout._replace(time_major=postprocess(block, schema, slot))
        fill_time_major(slot, block, schema)
        return rollout

    async def play(self, steps: int) -> Finished:
        """Take about so many steps of each env, and keep no row. Returns the episodes that end."""
        envs = self._envs
        self._backlog = self._backlog or Backlog(envs.count, envs.players, steps)
        self._begin_rollout(steps)
        return await self._record(self._backlog.allocate, steps, steps * envs.count, None)

    def _begin_rollout(self, steps: int) -> None:
        if self._source:
            self._source.begin_rollout(steps)

    async def _record(
        self, allocate: Allocate, lines: int, rows: int, room: int | None
    ) -> Finished:
        """Step until `rows` rows are complete, or a track has used up its `lines`."""
        envs = self._envs
        self._buffer.open(allocate, lines)
        steps = self._steps(rows)
        while True:
            with envs.scope:
                wait = next(steps, None)
            if wait is None:
                break
            await wait()
        self._carry(self._all)
        return self.episodes.add(envs.rows, self._buffer.close(room))

    def _steps(self, rows: int) -> Iterator[Callable[[], Awaitable[Any]]]:
        """The loop. It runs in the envs' scope, so it yields whatever has to be awaited."""
        envs, buffer, clock = self._envs, self._buffer, self._clock
        turns, self._turns = self._turns, deque()
        while turns:
            lane, source = turns.popleft()
            if source:
                while (result := source.result(lane)) is None:
                    yield functools.partial(source.wait, lane)
                clock.switch("envs")
                self._step(self._acting[lane], *result)
            if perf_counter() > self._yield_at:
                yield self._yield
            tracks = self._acting[lane] = envs.ready(self._lanes[lane])
            wanted = buffer.begun < rows or buffer.begun - np.count_nonzero(envs.waiting) < rows
            if wanted and (source := self._begin(lane, tracks)):
                turns.append((lane, source))
            else:
                self._turns.append((lane, None))
            clock.switch("inference" if turns else "envs")

    def _begin(self, lane: int, tracks: Tracks) -> ActionSource | None:
        """Begin a row for each track, and ask for its action. None if one has no room for that."""
        envs, rows, buffer = self._envs, self._envs.rows, self._buffer
        if isinstance(tracks, slice):
            time = latest = envs.time.item(tracks.start) + 1
            count = tracks.stop - tracks.start
        else:
            time = envs.time[tracks] + 1
            latest, count = time.max(), len(tracks)
        if latest == buffer.lines:
            return None
        if self._carried:
            self._carry(self._all[tracks])
        envs.time[tracks] = time
        buffer.begun += count
        inputs = {}  # They are recorded first, as a policy may change them.
        for key, array in self._inputs.items():
            rows[key][time, tracks] = inputs[key] = array[tracks]
        if envs.players and ORDER in rows:
            rows[ORDER][time, tracks] = self._moves = self._moves + 1
        source = self._source
        if source is None or self.random_steps > 0:
            source, self.random_steps = self._random, self.random_steps - count
        self._clock.switch("inference")
        source.submit(lane, inputs)
        return source

    def _step(self, tracks: Tracks, outputs: Arrays, version: int) -> None:
        envs, rows = self._envs, self._envs.rows
        at = envs.at(tracks)
        for key, array in outputs.items():
            rows[key][at] = array
        rows[POLICY_VERSION][at] = version
        envs.is_init[tracks] = False
        try:
            envs.step(tracks, outputs)
        except Exception as error:
            if not isinstance(error, HeadraceError):  # A restart wouldn't mend a stray action.
                check_actions(envs.action, outputs)
            raise
        if version < 0 and not envs.dense:  # A reset is no step.
            self.random_steps += int(np.count_nonzero(envs.flags[at]))

    def _carry(self, tracks: Any) -> None:
        """Make the state, action and reward of these tracks' newest rows their next inputs."""
        envs = self._envs
        moved, new = tracks[envs.time[tracks] >= 0], tracks[envs.is_init[tracks]]
        for key, source, initial in self._carried:
            inputs = self._inputs[key]
            if (column := envs.rows.get(source)) is not None:
                if column.shape[2:] != inputs.shape[1:]:
                    raise SchemaError(
                        f"The policy was given {key_name(key)} of shape {list(inputs.shape[1:])}, "
                        f"but {key_name(source)} has the shape {list(column.shape[2:])}. If that "
                        "is a reward, give the env's outermost wrapper the reward_space of what "
                        "it returns."
                    )
                inputs[moved] = column[envs.time[moved], moved]
            inputs[new] = initial

    async def _yield(self) -> None:
        if self._on_yield:
            await self._on_yield()
        for _ in range(4):  # A call from outside takes a few turns of the loop.
            await asyncio.sleep(0)
        self._yield_at = perf_counter() + _YIELD_EVERY


def _oldest(versions: Any) -> int | None:
    oldest = int(versions.min())
    return oldest if oldest >= 0 else None
