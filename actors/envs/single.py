"""Ordinary Gymnasium envs, stepped one by one, and `async def` envs, which step side by side."""

import asyncio
import contextlib
import copy
import functools
import inspect
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from headrace.actors.envs.base import LOST, Envs, EnvSettings, Tracks
from headrace.actors.envs.checks import checked_flag, checked_reset, checked_step
from headrace.actors.envs.info import InfoColumns, numbers, reported_score, statistics_key
from headrace.actors.envs.layers import statistics_wrapper
from headrace.actors.envs.random_actions import RandomActions
from headrace.actors.envs.spaces import Shape
from headrace.storage.schema import (
    ACTION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Array,
    Arrays,
)

_NUMBERS = frozenset((float, int, np.float64, np.float32))
_ARRAY, _FALSE = np.ndarray, np.False_

_Member = tuple[int, Callable[[Any], Any], Any]
"""An env's track, its `step`, and its own part of the observations, which is quick to write."""


class SingleEnvs(Envs):
    """Each final observation is copied before the reset, which may overwrite it."""

    _terminated: Any
    _truncated: Any
    _rewards: Any
    _finals: Any

    def __init__(
        self, envs: Sequence[Any], seeds: Sequence[int], action_seed: int, settings: EnvSettings
    ) -> None:
        float64 = settings.recording.float64
        observation = Shape(envs[0].observation_space, OBSERVATION, float64)
        action = Shape(envs[0].action_space, ACTION, float64)
        super().__init__(len(envs), observation, action, settings)
        self._add_reward(envs[0])
        self._read_info, self._stored_info = self._add_info()
        self._envs = list(envs)
        self._random = RandomActions(action, [env.action_space for env in envs], action_seed)
        self._statistics = [statistics_wrapper(env) for env in envs]
        self._latest: list[Any] = [None] * len(envs)  # The info of each env's observation.
        seen = self.inputs.get(OBSERVATION)
        self._members: list[_Member] = [
            (n, env.step, seen if seen is None else seen[n, ...]) for n, env in enumerate(envs)
        ]
        self._usual = (
            observation.space.dtype if observation.plain else None,
            observation.space.shape,
        )
        self._start(seeds)

    def _start(self, seeds: Sequence[int]) -> None:
        for track, (env, seed) in enumerate(zip(self._envs, seeds, strict=True)):
            self._observe(track, *checked_reset(env.reset(seed=seed, **self.settings.options())))

    def attach(self) -> None:
        """A memoryview sets one number in a fraction of numpy's time."""
        self._terminated, self._truncated, self._rewards = (
            self.rows[key].reshape(-1).data if key in self.results else None
            for key in (TERMINATED, TRUNCATED, REWARD)
        )
        self._finals = self.rows.get(("next", *OBSERVATION))

    def step(self, tracks: Tracks, actions: Arrays) -> None:
        assert isinstance(tracks, slice)
        self._record(self._members[tracks], self._each(actions), self.line)

    def _each(self, actions: Arrays) -> Any:
        """Each env's action, in its space's type and as a copy that it may keep."""
        if not self.action.plain:
            count = len(next(iter(actions.values())))
            return [self.action.for_env(actions, place) for place in range(count)]
        array, dtype = actions[ACTION], self.action.space.dtype
        return array if array.ndim == 1 and array.dtype is dtype else array.astype(dtype)

    def _record(self, members: Sequence[_Member], actions: Any, line: int) -> None:
        """Step each env, and take its result for its row in this line before the next env steps.

        Each value is first tried in its usual type, which needs no call to check it.
        """
        latest, first, rewards = self._latest, line * self.count, self._rewards
        (dtype, shape), number_types = self._usual, _NUMBERS if rewards else ()
        uses_info = self._read_info.keys or self._stored_info.keys
        for (track, step, observation), action in zip(members, actions):  # noqa: B905 (slower)
            result = step(action)
            try:
                seen, reward, terminated, truncated, info = result
            except (TypeError, ValueError):
                seen, reward, terminated, truncated, info = checked_step(result)  # It says why.
            if type(info) is not dict:
                checked_step(result)
            if type(reward) in number_types:
                rewards[first + track] = reward
            else:
                self._record_reward((line, track), reward)
            if uses_info:
                self._stored_info.put((line, track), info)
            if (terminated is not False and terminated is not _FALSE) or (
                truncated is not False and truncated is not _FALSE
            ):
                fresh = self._record_end(line, track, seen, terminated, truncated, info)
                if not fresh:
                    continue
                seen, info = fresh
            if type(seen) is _ARRAY and seen.dtype is dtype and seen.shape == shape:
                observation[...] = seen
            else:
                self.observation.put(self.inputs, track, seen)
            if uses_info:
                self._read_info.put(track, info)
            latest[track] = info

    def _record_end(
        self, line: int, track: int, seen: Any, terminated: Any, truncated: Any, info: Any
    ) -> tuple[Any, Any] | None:
        """If the step has ended its episode, keep the last values and reset the env.

        Returns the env's next observation and info, or None if they come later.
        """
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated = checked_flag(terminated, TERMINATED)
            truncated = checked_flag(truncated, TRUNCATED)
            if not (terminated or truncated):
                return seen, info
        place, (dtype, shape) = line * self.count + track, self._usual
        self._terminated[place], self._truncated[place] = terminated, truncated
        if type(seen) is _ARRAY and seen.dtype is dtype and seen.shape == shape:
            self._finals[line, track] = seen
        else:
            self.observation.put(self.rows, (line, track), seen, ("next",))
        if info:
            self._note(track).info = numbers(info)
        return self._reset(track)

    def _observe(self, track: int, seen: Any, info: Any) -> None:
        self.observation.put(self.inputs, track, seen)
        self._read_info.put(track, info)
        self._latest[track] = info

    def _reset(self, track: int) -> tuple[Any, Any] | None:
        """The first observation and info of the env's next episode, or None if they come later."""
        env, wrapper = self._envs[track], self._statistics[track]
        before = _counted(wrapper) if wrapper else (0.0, 0)
        fresh = checked_reset(env.reset(**self.settings.options()))
        if wrapper:
            # A wrapper outside the statistics may end an episode that they don't. If they begin
            # anew, the reset was real. If not, it was a lost life, and the game goes on.
            note = self._note(track)
            note.score = reported_score(statistics_key(wrapper), note.info)
            if note.score is None and _counted(wrapper)[1] < before[1]:
                note.score = before
            note.goes_on = note.score is None
        return fresh

    def counted(self, env: int) -> tuple[float, int] | None:
        return _counted(wrapper) if (wrapper := self._statistics[env]) else None

    def _infos(self, tracks: Array) -> list[tuple[InfoColumns, Any, Any]]:
        return [(self._read_info, track, self._latest[track]) for track in tracks.tolist()]


class AsyncEnvs(SingleEnvs):
    """Each call of an env is a task on the actor's loop, whose answer waits for `ready`.

    An env that raises or hangs is rebuilt alone. Its step is lost, and its episode has no end.
    """

    lockstep = divisible = dense = False
    asynchronous = can_wait = True

    def _start(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds
        # The steps are taken in tasks, so all that is left of each is to hand on its result.
        self._members = [(track, lambda result: result, own) for track, _, own in self._members]
        self._idle = np.zeros(self.count, bool)
        self._tasks: dict[int, asyncio.Task[None]] = {}  # Each env's call under way.
        self._answers: deque[tuple[int, Any]] = deque()  # A track, with a result or an exception.
        self._answered, self._steering = asyncio.Event(), asyncio.Lock()
        self._running: set[asyncio.Task[None]] = set()  # The calls that have reached their env.
        self._at_rest = asyncio.Event()
        self._failures = [0] * self.count  # Since the env last finished an episode.

    async def start(self, rebuild: Callable[[int, Exception], Awaitable[tuple[Any, int]]]) -> None:
        """Reset the envs. `rebuild(track, error)` gives a new env in place of one, and its seed."""
        self._loop, self._rebuild = asyncio.get_running_loop(), rebuild
        for track, (env, seed) in enumerate(zip(self._envs, self._seeds, strict=True)):
            self._launch(track, functools.partial(env.reset, seed=seed, **self.settings.options()))
        while len(self.ready(slice(None))) < self.count:
            await self.wait()

    def ready(self, lane: slice) -> Array:
        while self._answers:
            track, result = self._answers.popleft()
            if isinstance(result, BaseException):
                self._replace(track, result)
                continue
            self._idle[track] = True
            if self.waiting[track]:
                self.waiting[track] = False
                self._record([self._members[track]], [result], self.time.item(track))
            else:
                self._observe(track, *checked_reset(result))
        return self._idle.nonzero()[0]

    async def wait(self) -> None:
        if not self._answers:
            self._answered.clear()
            await self._answered.wait()

    def step(self, tracks: Tracks, actions: Arrays) -> None:
        self.waiting[tracks] = True
        for track, action in zip(self._all[tracks].tolist(), self._each(actions), strict=True):
            self._launch(track, functools.partial(self._envs[track].step, action))

    def _reset(self, track: int) -> None:
        self._failures[track] = 0
        self._launch(track, functools.partial(self._envs[track].reset, **self.settings.options()))

    def _replace(self, track: int, error: BaseException) -> None:
        self._failures[track] += 1
        if not isinstance(error, Exception) or self._failures[track] > self.settings.max_restarts:
            raise error
        if self.waiting[track]:
            self.waiting[track], self.marks[self.at(track)] = False, LOST

        async def rebuild_and_reset() -> Any:
            self._envs[track], seed = await self._rebuild(track, error)
            return await awaited(self._envs[track].reset(seed=seed, **self.settings.options()))

        self._launch(track, rebuild_and_reset)

    def _launch(self, track: int, call: Callable[[], Any]) -> None:
        self._idle[track] = False
        self._tasks[track] = self._loop.create_task(self._run(track, call))

    async def _run(self, track: int, call: Callable[[], Any]) -> None:
        async with self._steering:
            pass
        task: Any = asyncio.current_task()
        timeout = self.settings.step_timeout
        timer = self._loop.call_later(timeout, self._give_up, track, task) if timeout else None
        self._running.add(task)
        try:
            result = await awaited(call())
            if isinstance(result, tuple) and result:  # The env may write to its array meanwhile.
                result = copy.deepcopy(result[0]), *result[1:]
        except asyncio.CancelledError as error:
            result = RuntimeError(f"Something that the env awaited was cancelled: {error!r}")
        except BaseException as error:
            result = error
        if timer:
            timer.cancel()
        self._answer(track, task, result)

    def _give_up(self, track: int, task: "asyncio.Task[None]") -> None:
        """It isn't awaited, as an env may not let itself be cancelled."""
        message = f"It hung for step_timeout={self.settings.step_timeout:g} seconds."
        self._answer(track, task, TimeoutError(message))
        task.cancel()

    def _answer(self, track: int, task: "asyncio.Task[None]", result: Any) -> None:
        self._running.discard(task)
        if not self._running:
            self._at_rest.set()
        if self._tasks.get(track) is task:
            del self._tasks[track]
            self._answers.append((track, result))
            self._answered.set()

    @contextlib.asynccontextmanager
    async def at_rest(self) -> AsyncIterator[None]:
        """A scope in which no env is in a call."""
        async with self._steering:
            if self._running:
                self._at_rest.clear()
                await self._at_rest.wait()
            yield

    def stop(self) -> None:
        """Cancel the calls under way."""
        while self._tasks:
            self._tasks.popitem()[1].cancel()


async def awaited(result: Any) -> Any:
    """The result of a method that may or may not be an `async def`."""
    return await result if inspect.isawaitable(result) else result


def _counted(wrapper: Any) -> tuple[float, int]:
    """The return and length that a wrapper has counted in the episode under way."""
    if isinstance(wrapper, gym.wrappers.RecordEpisodeStatistics):
        return float(np.sum(wrapper.episode_returns)), wrapper.episode_lengths
    return sum(wrapper.rewards), len(wrapper.rewards)


def unpack_sync(
    envs: Sequence[gym.vector.SyncVectorEnv],
    seeds: Sequence[int],
    action_seed: int,
    settings: EnvSettings,
) -> SingleEnvs:
    """A bare `SyncVectorEnv` is a list of envs. Stepping those wastes no step on a reset."""
    inner = envs[0].envs
    return SingleEnvs(inner, range(seeds[0], seeds[0] + len(inner)), action_seed, settings)
