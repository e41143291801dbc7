"""Ordinary Gymnasium envs, stepped one by one."""

from collections.abc import Iterable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from headrace.actors.envs.base import Envs, Settings
from headrace.actors.envs.checks import checked_reset, first_reset
from headrace.actors.envs.info import InfoColumns, numbers
from headrace.actors.envs.random_actions import RandomActions, masks_of
from headrace.actors.envs.spaces import Shape
from headrace.storage.schema import ACTION, OBSERVATION, REWARD, Arrays

_NUMBERS = (float, int, np.floating)


class SingleEnvs(Envs):
    """Each final observation is copied before the reset, which may overwrite it."""

    def __init__(
        self,
        envs: Sequence[gym.Env[Any, Any]],
        seeds: Sequence[int],
        action_seed: int,
        settings: Settings,
    ) -> None:
        float64 = settings.recording.float64
        observation = Shape(envs[0].observation_space, OBSERVATION, float64)
        action = Shape(envs[0].action_space, ACTION, float64)
        super().__init__(len(envs), observation, action, settings)
        self._add_reward(envs[0])
        self._read_info, self._stored_info = self._add_info()
        self._envs = envs
        spaces = [env.action_space for env in envs]
        self._random = RandomActions(action, spaces, action_seed, settings.warnings)
        self._flagged = list(range(len(envs)))  # The envs that have a flag set.
        self._latest: list[Any] = [None] * len(envs)  # The info of each env's observation.
        for place, (env, seed) in enumerate(zip(envs, seeds, strict=True)):
            seen, self._latest[place] = first_reset(env, seed=seed, **settings.options())
            observation.put(self.inputs, place, seen)
        # A memoryview sets one item in a fraction of numpy's time.
        scalars = self.results[REWARD][:, 0].data if REWARD in self.results else None
        flags = self._is_init, self._terminated, self._truncated
        self._cells: list[Any] = [scalars, *(array.data for array in flags)]
        # Each env's own part of the observations, which is quicker to write than by its index.
        self._following: list[Any]
        self._current: list[Any]
        self._following, self._current = (
            [array[place, ...] if array is not None else None for place in range(len(envs))]
            for array in (self.results.get(("next", *OBSERVATION)), self.inputs.get(OBSERVATION))
        )
        self._options = settings.options if settings.reset_options is not None else dict

    def step(self, actions: Arrays) -> None:
        each: Any
        if self.action.plain:
            each = actions[ACTION].astype(self.action.space.dtype)
        else:
            each = [self.action.for_env(actions, place) for place in range(self.count)]
        space, following, latest = self.observation.space, self._following, self._latest
        dtype, shape, array_type = space.dtype, space.shape, np.ndarray
        rewards, is_init, terminations, truncations = self._cells
        scalar = () if rewards is None else _NUMBERS
        keeps_info = bool(self._stored_info.keys or self._read_info.keys)
        for place in self._flagged:
            is_init[place] = terminations[place] = truncations[place] = False
        self._flagged = []
        for place, env in enumerate(self._envs):
            seen, reward, terminated, truncated, latest[place] = env.step(each[place])
            if type(seen) is array_type and seen.dtype is dtype and seen.shape == shape:
                following[place][...] = seen
            else:
                self.observation.put(self.results, place, seen, ("next",))
            if isinstance(reward, scalar):
                rewards[place] = reward
            else:
                self._put_reward(place, reward)
            if terminated or truncated:
                terminations[place], truncations[place], is_init[place] = terminated, truncated, 1
                self._flagged.append(place)
                self.final_infos.append(numbers(latest[place]))
            if keeps_info:
                self._stored_info.put(place, latest[place])
                if not is_init[place]:
                    self._read_info.put(place, latest[place])
        for current, result in self._carries:
            current[:] = result
        for place in self._flagged:
            seen, latest[place] = checked_reset(self._envs[place].reset(**self._options()))
            if type(seen) is array_type and seen.dtype is dtype and seen.shape == shape:
                self._current[place][...] = seen
            else:
                self.observation.put(self.inputs, place, seen)
            if keeps_info:
                self._read_info.put(place, latest[place])

    def random_actions(self) -> Arrays:
        return self._random.draw(masks_of(self.observation, self.inputs, self._latest))

    def _infos(self) -> Iterable[tuple[InfoColumns, Any, Any]]:
        return ((self._read_info, place, info) for place, info in enumerate(self._latest))


def unpack_sync(
    envs: Sequence[gym.vector.SyncVectorEnv],
    seeds: Sequence[int],
    action_seed: int,
    settings: Settings,
) -> SingleEnvs:
    """A bare `SyncVectorEnv` is a list of envs. Stepping those wastes no step on a reset."""
    inner = envs[0].envs
    return SingleEnvs(inner, range(seeds[0], seeds[0] + len(inner)), action_seed, settings)
