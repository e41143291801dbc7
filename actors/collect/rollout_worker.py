"""The one loop that steps envs: for whichever are ready, it gets actions and records the step."""

import asyncio
import functools
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from headrace.actors.collect.episodes import EpisodeTracker
from headrace.actors.collect.journal import ACTIVITIES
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
from headrace.actors.policy.action_source import ActionSource, RandomSource, Result
from headrace.actors.policy.spec import Signature
from headrace.actors.transport.queue import Slot
from headrace.storage.errors import HeadraceError, SchemaError, key_name
from headrace.storage.schema import (
    DONE,
    ENDS,
    IS_INIT,
    POLICY_VERSION,
    SKIP,
    TRUNCATED,
    Array,
    Arrays,
    Field,
    Key,
    Schema,
    bytes_of,
    schema_of,
    with_agents,
)

_YIELD_EVERY = 0.02  # Seconds of stepping after which the actor's other calls get their turn.
_NUMBER = Field((), "int64")

Postprocess = Callable[[Arrays, Schema, Slot], bool]
"""Puts an `[envs, time]` block in a slot. Returns whether it went in as `[time, envs]`."""


class Rollout(NamedTuple):
    """What a slot now holds.

    Attributes:
        oldest_version: That of the oldest weights that chose an action, or None if any was random.
        dropped: Steps that were taken, but had no outcome or fit no dense rollout.
        tensors: The `SharedTensors` of the keys that have stayed on a GPU.
    """

    steps: int
    time_major: bool
    episodes: list[Finished]
    oldest_version: int | None
    dropped: int = 0
    tensors: Any = None


class Stopwatch:
    """Charges all time to one activity after another."""

    def __init__(self) -> None:
        self.activity = "starting"
        self.since = perf_counter()
        self._totals = dict.fromkeys(("starting", *ACTIVITIES, "done"), 0.0)

    def switch(self, activity: str) -> None:
        now = perf_counter()
        self._totals[self.activity] += now - self.since
        self.activity, self.since = activity, now

    def totals(self) -> dict[str, float]:
        self.switch(self.activity)
        return {activity: self._totals[activity] for activity in ACTIVITIES}


@dataclass(slots=True)
class Lane:
    """Envs that act together. The last four attributes serve envs in lockstep.

    Attributes:
        tracks: Whom its request for actions is for.
        source: Whom it has asked, or None if it has no request open.
        result: The answer, once it has come.
        inputs: Its part of the inputs.
        copies: For each input: the bytes of its rows, their stride, its span in a line, its bytes.
        line: That of its newest rows.
        version: The one that the rest of its rows are marked with.
    """

    number: int
    envs: slice
    tracks: Tracks
    source: ActionSource | None = None
    result: Result | None = None
    inputs: Arrays = field(default_factory=dict)
    copies: list[tuple[Any, int, int, int, Any]] = field(default_factory=list)
    line: int = -1
    version: int | None = None


class RolloutWorker:
    """Steps `envs` with actions from `source`, or at random if there is none.

    Each of `lanes` has one request for actions open, and steps while the others wait for theirs.
    `first_env` is the first env's global number, and `stream` makes the episodes' ids unique.
    `on_yield` is awaited between steps, about every 20 ms.

    Attributes:
        random_steps: How many more steps act at random.
        episodes: The episodes under way.
        device_name: The GPU on which a learner should get its rollouts, if there is one.
    """

    device_name: str | None = None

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
        self._lanes = [Lane(n, some, some) for n, some in enumerate(lanes or envs.lanes(False))]
        self._turns = deque(self._lanes)  # A lane that had to stop first goes on first.
        self._clock, self._on_yield = clock or Stopwatch(), on_yield
        self._yield_at = 0.0
        self._stop_at: float | None = None  # Set by `play`.
        self._random = RandomSource(
            signature, lambda n, _: envs.random_actions(self._lanes[n].tracks)
        )
        self._all = np.arange(envs.tracks)
        self._add_inputs(first_env)
        self._carries = bool(self._carried) or IS_INIT in self._inputs
        schema = schema_of(envs.inputs) | envs.observation.schema | signature.inputs | envs.results
        schema |= signature.outputs | envs.action.schema | DERIVED
        schema = with_agents(schema, envs.agents)
        self._buffer = RolloutBuffer(envs, schema | ({TRACK: _NUMBER} if envs.players else {}))
        self._backlog: Backlog | None = None
        self._quotas: Array | None = None  # The rows that each env is to give, if they can wait.
        self._moves = 0

    def _add_inputs(self, first_env: int) -> None:
        """Add to the envs' inputs what the policy carries from step to step, and `env_index`."""
        envs, signature = self._envs, self._signature
        offered = {key: f for key, f in signature.inputs.items() if key not in signature.state}
        envs.offer(offered, signature.outputs)
        self._inputs = dict(envs.inputs)
        if IS_INIT not in signature.inputs:
            del self._inputs[IS_INIT]  # The rows get it when they are closed.
        # For each carried input: the key of the last row that it repeats, and its first value.
        self._carried: list[tuple[Key, Key, Any]] = []
        for key, given in signature.inputs.items():
            if key in self._inputs and key not in signature.state:
                continue
            array = self._inputs[key] = np.zeros((envs.tracks, *given.shape), given.numpy)
            if key == ENV_INDEX:
                array[:] = first_env + self._all // max(envs.players, 1)
            elif key in signature.state:
                array[:] = signature.state[key]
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
        self._begin_rollout(max(min(lines, room // envs.count), 1))
        while not steps:
            episodes.append(
                await self._record(allocate, lines, min(room, length * envs.count), room)
            )
            kept = envs.rows[FLAGS] < SKIP
            steps = int(np.count_nonzero(kept))
        versions = envs.rows[POLICY_VERSION]
        return Rollout(steps, True, episodes, _oldest(versions, kept), self._buffer.take_lost())

    async def collect_dense(
        self, slot: Slot, length: int, carry: bool, postprocess: Postprocess | None = None
    ) -> Rollout:
        """Put exactly `length` consecutive steps of each env into the slot.

        Steps of an env that is ahead wait for the next rollout if `carry`, up to `length` of
        them. Others are dropped. A player's rows always wait.
        """
        envs, buffer, episodes = self._envs, self._buffer, []
        if self._backlog is None:
            self._backlog = Backlog(envs.count, envs.players, length)
            buffer.schema = buffer.schema | ({ORDER: _NUMBER} if envs.players else {})
        backlog = self._backlog
        if not (carry or envs.players):
            backlog.stale[:] = envs.waiting  # Older weights chose the actions under way.
        self._begin_rollout(int(backlog.missing().max()))
        while (missing := backlog.missing()).any():
            lines = int(missing.max())
            self._quotas = missing if envs.can_wait else None
            wanted = int(missing.sum()) if envs.players or envs.can_wait else lines * envs.count
            lines = -(-lines // max(envs.players, 1))
            episodes.append(await self._record(backlog.allocate, lines, wanted, None))
            backlog.end += buffer.lines
        keep = length if carry else 0
        block, dropped = backlog.cut(None if envs.players else keep)
        if envs.can_wait:
            _truncate_lost_episodes(block)
        dropped += buffer.take_lost()
        schema = {key: buffer.schema[key] for key in block}
        rollout = Rollout(
            block[FLAGS].size, True, episodes, _oldest(block[POLICY_VERSION]), dropped
        )
        if postprocess:
            return rollout._replace(time_major=postprocess(block, schema, slot))
        fill_time_major(slot, block, schema)
        return rollout

    async def play(self, steps: int) -> Finished:
        """Take up to so many steps of each env, and keep no row. Returns the episodes that end.

        It stops after a step that ends an episode, or after about 20 ms. Envs that aren't in
        lockstep take one step at most, and asynchronous ones mostly none.
        """
        envs = self._envs
        # Closing costs as much for a line that stays empty, so there are few more than were used.
        used = self._lanes[0].line + 1
        steps = min(steps, 2 * used) if used and envs.lockstep else 1
        self._backlog = self._backlog or Backlog(envs.count, envs.players, steps)
        rows = 1 if envs.asynchronous else steps * envs.count
        self._stop_at = perf_counter() + _YIELD_EVERY if steps > 1 else None
        return await self._record(self._backlog.allocate, steps, rows, None)

    def _begin_rollout(self, steps: int) -> None:
        if self._source:
            self._source.begin_rollout(steps)

    async def _record(
        self, allocate: Allocate, lines: int, rows: int, room: int | None
    ) -> Finished:
        """Step until `rows` rows are complete, or a track has used up its `lines`."""
        envs = self._envs
        self._buffer.open(allocate, lines)
        for lane in self._lanes if envs.lockstep else ():
            self._attach(lane)
        steps = self._steps(rows)
        while True:
            with envs.scope:
                wait = next(steps, None)
            if wait is None:
                break
            await wait()
        for lane in self._lanes if envs.lockstep else ():
            envs.time[lane.envs] = lane.line
        return self._close(room)

    def _close(self, room: int | None) -> Finished:
        envs = self._envs
        for lane in self._lanes if self._carries else ():
            self._carry(lane, lane.envs if envs.lockstep else self._all)
        return self.episodes.add(envs.rows, self._buffer.close(room))

    def _attach(self, lane: Lane) -> None:
        """Look up once what each step needs."""
        envs, some = self._envs, lane.envs
        lane.line, lane.version, lane.copies = envs.time.item(some.start), None, []
        lane.inputs = lane.inputs or {key: array[some] for key, array in self._inputs.items()}
        for key, array in lane.inputs.items():
            column, values = _flat(envs.rows[key]), _flat(array)
            size = len(values) // len(array)
            span = size * some.start, size * some.stop
            lane.copies.append((column, size * envs.tracks, *span, values))

    def _steps(self, rows: int) -> Iterator[Callable[[], Awaitable[Any]]]:
        """The loop. It runs in the envs' scope, so it yields whatever has to be awaited."""
        envs, buffer, clock = self._envs, self._buffer, self._clock
        turns, self._turns = self._turns, deque()
        while turns:
            lane = turns.popleft()
            if source := lane.source:
                if (result := lane.result) is None:
                    clock.switch("inference")
                    while (result := source.result(lane.number)) is None:
                        yield functools.partial(source.wait, lane.number)
                    clock.switch("envs")
                lane.source = None
                self._step(lane, result)
                if self._stop_at and self._stops(lane, self._stop_at):
                    rows = 0
            if perf_counter() > self._yield_at:
                yield self._yield
            if not envs.lockstep:
                lane.tracks = self._ready(lane)
            while buffer.begun < rows or buffer.begun - np.count_nonzero(envs.waiting) < rows:
                if isinstance(lane.tracks, slice) or len(lane.tracks):
                    self._begin(lane)
                    break
                yield envs.wait
                lane.tracks = self._ready(lane)
            (turns if lane.source else self._turns).append(lane)

    def _stops(self, lane: Lane, at: float) -> bool:
        return perf_counter() > at or bool(self._buffer.restarts((lane.line, lane.envs)).any())

    def _ready(self, lane: Lane) -> Tracks:
        tracks = self._envs.ready(lane.envs)
        if self._quotas is None or isinstance(tracks, slice):
            return tracks
        return np.asarray(tracks[self._envs.time[tracks] + 1 < self._quotas[tracks]])

    def _begin(self, lane: Lane) -> None:
        """Begin a row for each of the lane's tracks, and ask for actions, if all have room."""
        envs, buffer, tracks = self._envs, self._buffer, lane.tracks
        # The inputs are recorded before a policy can change them.
        if isinstance(tracks, slice):
            if (line := lane.line + 1) == buffer.lines:
                return
            if self._carries:
                self._carry(lane, tracks)
            lane.line, inputs, count = line, lane.inputs, tracks.stop - tracks.start
            for column, stride, start, stop, values in lane.copies:
                column[line * stride + start : line * stride + stop] = values
        else:
            lines = envs.time[tracks] + 1
            if lines.max() == buffer.lines:
                return
            if self._carries:
                self._carry(lane, tracks)
            envs.time[tracks], inputs, count = lines, {}, len(tracks)
            for key, array in self._inputs.items():
                envs.rows[key][lines, tracks] = inputs[key] = array[tracks]
            if ORDER in envs.rows:
                envs.rows[ORDER][lines, tracks] = self._moves = self._moves + 1
        buffer.begun += count
        source = self._source
        if source is None or self.random_steps > 0:
            source, self.random_steps = self._random, self.random_steps - count
        self._clock.switch("inference")
        lane.source, lane.result = source, source.submit(lane.number, inputs)
        self._clock.switch("envs")

    def _step(self, lane: Lane, result: Result) -> None:
        (outputs, version), envs, tracks = result, self._envs, lane.tracks
        rows = envs.rows
        envs.line = lane.line
        at = envs.at(tracks)
        for key, array in outputs.items():
            rows[key][at] = array
        if not envs.lockstep:
            rows[POLICY_VERSION][at] = version
        elif version != lane.version:
            rows[POLICY_VERSION][lane.line :, tracks] = lane.version = version
        try:
            envs.step(tracks, outputs)
        except Exception as error:
            if not isinstance(error, HeadraceError):  # A restart wouldn't mend a stray action.
                check_actions(envs.action, outputs)
            raise
        if version < 0 and not envs.dense:  # A reset is no step.
            self.random_steps += int(np.count_nonzero(envs.marks[at]))

    def _carry(self, lane: Lane, tracks: Tracks) -> None:
        """Make the state, action and reward of these tracks' newest rows their next inputs."""
        envs = self._envs
        if not isinstance(tracks, slice):
            tracks = tracks[envs.time[tracks] >= 0]
        elif lane.line < 0:
            return
        envs.line = lane.line
        at = envs.at(tracks)
        envs.inputs[IS_INIT][tracks, 0] = is_init = self._buffer.restarts(at)
        new = self._all[tracks][is_init]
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
                inputs[tracks] = column[at]
            inputs[new] = initial

    async def _yield(self) -> None:
        if self._on_yield:
            await self._on_yield()
        for _ in range(4):  # A call from outside takes a few turns of the loop.
            await asyncio.sleep(0)
        self._yield_at = perf_counter() + _YIELD_EVERY


def _flat(array: Array) -> Any:
    return array.reshape(-1) if array.dtype == object else bytes_of(array)


def _truncate_lost_episodes(block: Arrays) -> None:
    """Neighbours in a block count as one episode, unless a flag ends it before its env failed."""
    cut_off = (block[IS_INIT][:, 1:] & ~block[DONE][:, :-1]).nonzero()
    block[DONE][cut_off] = block[TRUNCATED][cut_off] = True
    block[FLAGS][cut_off[:2]] = ENDS


def _oldest(versions: Array, kept: Any = True) -> int | None:
    oldest = int(versions.min(initial=np.iinfo(np.int64).max, where=kept))
    return oldest if oldest >= 0 else None
