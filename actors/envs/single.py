"""Ordinary Gymnasium envs, stepped one by one."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from headrace.actors.envs.base import Envs, EnvSettings, Tracks
from headrace.actors.envs.checks import checked_flag, checked_reset, checked_step
from headrace.actors.envs.info import InfoColumns, numbers, reported_score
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
        self._start(seeds)

    def _start(self, seeds: Sequence[int]) -> None:
        for track, (env, seed) in enumerate(zip(self._envs, seeds, strict=True)):
            self._observe(track, *checked_reset(env.reset(seed=seed, **self.settings.options())))

    def step(self, tracks: Tracks, actions: Arrays) -> None:
        assert isinstance(tracks, slice)
        time, envs, inputs, latest = (
            self.time.item(tracks.start),
            self._envs,
            self._seen,
            self._latest,
        )
        dtype, shape = self.observation.space.dtype, self.observation.space.shape
        # Most steps give an array and a number, and end nothing. Those need no more than two
        # copies, of which a memoryview makes the number's in a fraction of numpy's time.
        simple = REWARD in self.results and not (self._stored_info.keys or self._read_info.keys)
        rewards: Any = self.rows[REWARD][time, :, 0].data if simple else None
        for track, action in enumerate(self._each(actions), tracks.start):
            result = envs[track].step(action)
            if simple and type(result) is tuple and len(result) == 5:
                seen, reward, terminated, truncated, info = result
                if (
                    (terminated is False or terminated is np.False_)
                    and (truncated is False or truncated is np.False_)
                    and type(info) is dict
                    and type(reward) in _NUMBERS
                    and type(seen) is np.ndarray
                    and seen.dtype is dtype
                    and seen.shape == shape
                ):
                    inputs[track][...], rewards[track], latest[track] = seen, reward, info
                    continue
            if self._record(track, result):
                self._reset(track)

    def _each(self, actions: Arrays) -> Any:
        """Each env's action, as a copy that it may keep."""
        if self.action.plain:
            return actions[ACTION].astype(self.action.space.dtype)
        count = len(next(iter(actions.values())))
        return [self.action.for_env(actions, place) for place in range(count)]

    def _record(self, track: int, result: Any) -> bool:
        """Take the result of a step. Returns whether it ended the episode."""
        seen, reward, terminated, truncated, info = checked_step(result)
        rows, time = self.rows, self.time.item(track)
        if type(reward) in _NUMBERS and REWARD in self.results:
            rows[REWARD][time, track, 0] = reward
        else:
            self._record_reward((time, track), reward)
        self._stored_info.put((time, track), info)
        terminated, truncated = (
            checked_flag(terminated, TERMINATED),
            checked_flag(truncated, TRUNCATED),
        )
        if not (terminated or truncated):
            self._observe(track, seen, info)
            return False
        rows[TERMINATED][time, track, 0], rows[TRUNCATED][time, track, 0] = terminated, truncated
        self.observation.put(rows, (time, track), seen, ("next",))
        self.is_init[track] = True
        if info:
            self._note(track).info = numbers(info)
        return True

    def _observe(self, track: int, seen: Any, info: Any) -> None:
        self.observation.put(self.inputs, track, seen)
        self._read_info.put(track, info)
        self._latest[track] = info

    def _reset(self, track: int) -> None:
        wrapper = self._statistics[track]
        before = _counted(wrapper) if wrapper else (0.0, 0)
        self._observe(track, *checked_reset(self._envs[track].reset(**self.settings.options())))
        if wrapper:
            # A wrapper outside the statistics may end an episode that they don't. If they begin
            # anew, the reset was real. If not, it was a lost life, and the game goes on.
            note = self._note(track)
            note.score = reported_score(wrapper, note.info)
            if note.score is None and _counted(wrapper)[1] < before[1]:
                note.score = before
            note.goes_on = note.score is None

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
