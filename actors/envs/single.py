"""Ordinary Gymnasium envs, stepped one by one."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from headrace.actors.envs.base import Envs, EnvSettings, Tracks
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
    Key,
)

_NUMBERS = frozenset((float, int, np.float64, np.float32))


class SingleEnvs(Envs):
    """Each final observation is copied before the reset, which may overwrite it."""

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
        # Each env's own part of the observations, which is quicker to write than by its index.
        seen = self.inputs.get(OBSERVATION)
        self._seen: list[Any] = [seen if seen is None else seen[n, ...] for n in range(len(envs))]
        self._steps = [env.step for env in envs]
        self._start(seeds)

    def _start(self, seeds: Sequence[int]) -> None:
        for track, (env, seed) in enumerate(zip(self._envs, seeds, strict=True)):
            self._observe(track, *checked_reset(env.reset(seed=seed, **self.settings.options())))

    def attach(self) -> None:
        """A memoryview sets one number in a fraction of numpy's time."""
        keys = [TERMINATED, TRUNCATED, *({REWARD} & self.results.keys())]
        self._cells: dict[Key, Any] = {key: self.rows[key].reshape(-1).data for key in keys}

    def step(self, tracks: Tracks, actions: Arrays) -> None:
        assert isinstance(tracks, slice)
        results = map(operator.call, self._steps[tracks], self._each(actions))
        self._record(enumerate(results, tracks.start), self.line)

    def _each(self, actions: Arrays) -> Any:
        """Each env's action, in its space's type and as a copy that it may keep."""
        if not self.action.plain:
            count = len(next(iter(actions.values())))
            return [self.action.for_env(actions, place) for place in range(count)]
        array, dtype = actions[ACTION], self.action.space.dtype
        return array if array.ndim == 1 and array.dtype is dtype else array.astype(dtype)

    def _record(self, results: Iterable[tuple[int, Any]], line: int) -> None:
        """Take each track's result for its row in this line, before the next env steps.

        Each value is first tried in its usual type, which needs no call to check it.
        """
        inputs, latest, first = self._seen, self._latest, line * self.count
        dtype, shape = self.observation.space.dtype, self.observation.space.shape
        rewards: Any = self._cells.get(REWARD)
        usual, array, false = _NUMBERS if rewards else (), np.ndarray, np.False_
        reads_info, stores_info = self._read_info.keys, self._stored_info.keys
        for track, result in results:
            if type(result) is not tuple or len(result) != 5 or type(result[4]) is not dict:
                checked_step(result)
            seen, reward, terminated, truncated, info = result
            if type(reward) in usual:
                rewards[first + track] = reward
            else:
                self._record_reward((line, track), reward)
            if stores_info:
                self._stored_info.put((line, track), info)
            goes_on = (terminated is False or terminated is false) and (
                truncated is False or truncated is false
            )
            if not goes_on and self._record_end(line, track, result):
                if not (fresh := self._reset(track)):
                    continue
                seen, info = fresh
            if type(seen) is array and seen.dtype is dtype and seen.shape == shape:
                inputs[track][...] = seen
            else:
                self.observation.put(self.inputs, track, seen)
            if reads_info:
                self._read_info.put(track, info)
            latest[track] = info

    def _record_end(self, line: int, track: int, result: Any) -> bool:
        """Returns whether the step has ended the episode, and if so keeps its last values."""
        seen, _, terminated, truncated, info = result
        place = line * self.count + track
        self._cells[TERMINATED][place] = terminated = checked_flag(terminated, TERMINATED)
        self._cells[TRUNCATED][place] = truncated = checked_flag(truncated, TRUNCATED)
        if terminated or truncated:
            self.observation.put(self.rows, (line, track), seen, ("next",))
            if info:
                self._note(track).info = numbers(info)
        return terminated or truncated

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

    def _infos(self, tracks: Array) -> list[tuple[InfoColumns, Any, Any]]:
        return [(self._read_info, track, self._latest[track]) for track in tracks.tolist()]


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
