"""Stepping a group of envs, so that every step that is kept really happened.

After `step`, `results` has what followed each action, with an episode's true final observation,
and `inputs` has what the policy sees next. Both are overwritten by the next step.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from headrace.actors.options import Context, Recording, call
from headrace.actors.spaces import Shape, exact, stored_type
from headrace.storage.errors import OptionError, missing_key
from headrace.storage.schema import (
    ACTION,
    IS_INIT,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Array,
    Arrays,
    Key,
    bytes_of,
)

SKIPPED: Key = ("_skipped",)  # Set where a vector env only reset, and no transition happened.
_ENV = "The env"
_NUMBERS = (float, int, np.floating)


def make(source: Any, context: Context) -> gym.Env[Any, Any] | VectorEnv[Any, Any, Any]:
    """An env from an id, a registered spec, a factory, or a private copy of an instance."""
    if isinstance(source, str | gym.envs.registration.EnvSpec):
        return gym.make(source)
    env = source if isinstance(source, gym.Env | VectorEnv) else call(source, context)
    if not isinstance(env, gym.Env | VectorEnv):
        raise OptionError(f"The env factory returned {env!r:.80}, not a Gymnasium env.")
    return env


class Envs(ABC):
    """`count` envs with these spaces."""

    skips = False

    def __init__(self, count: int, observations: Any, actions: Any, recording: Recording) -> None:
        self.count = count
        self.observation = Shape(observations, OBSERVATION, recording.float64)
        self.action = Shape(actions, ACTION, recording.float64)
        self._recording = recording
        self._current, self._next = self.observation.empty(count), self.observation.empty(count)
        self.inputs: Arrays = {**self._current, IS_INIT: np.ones((count, 1), bool)}
        self.results: Arrays = {("next", *key): array for key, array in self._next.items()}
        for key, dtype in ((REWARD, "f4"), (TERMINATED, "?"), (TRUNCATED, "?")):
            self.results[key] = np.zeros((count, 1), dtype)
        self._carry = [(bytes_of(self._current[k]), bytes_of(a)) for k, a in self._next.items()]
        self._fresh = self.inputs[IS_INIT][:, 0]
        self._rewards, self._terminated, self._truncated = (
            self.results[key][:, 0] for key in (REWARD, TERMINATED, TRUNCATED)
        )

    @abstractmethod
    def reset(self, seeds: Sequence[int]) -> None: ...

    @abstractmethod
    def step(self, actions: Arrays) -> None: ...

    def seed_actions(self, seed: int) -> None:
        self._batched = gym.vector.utils.batch_space(copy.deepcopy(self.action.space), self.count)
        self._batched.seed(seed)

    def random_actions(self) -> Arrays:
        leaves = self.action.split(self._batched.sample(), "The action space")
        return {key: np.asarray(leaves[key], f.numpy) for key, f in self.action.schema.items()}

    def _put(self, arrays: Arrays, place: int | slice, value: Any) -> None:
        for key, leaf in self.observation.split(value, "the env").items():
            array = arrays[key]
            shape = array.shape[isinstance(place, int) :]
            array[place] = exact(leaf, shape, array.dtype, key, _ENV)

    def _put_info(self, name: str, place: int, value: Any) -> None:
        key = ("next", "info", name)
        if key not in self.results:
            first = exact(value, np.shape(value), np.dtype(float), key, _ENV)
            dtype = stored_type(first.dtype.name, self._recording.float64)
            self.results[key] = np.zeros((self.count, *first.shape), dtype)
        array = self.results[key]
        array[place] = exact(value, array.shape[1:], array.dtype, key, _ENV)


class SingleEnvs(Envs):
    """Ordinary envs, stepped one by one. Each final observation is copied before the reset."""

    def __init__(self, envs: Sequence[gym.Env[Any, Any]], recording: Recording) -> None:
        super().__init__(len(envs), envs[0].observation_space, envs[0].action_space, recording)
        self._envs = envs
        self._marked = list(range(len(envs)))  # The envs that have a flag set.
        # A memoryview sets one item in a fraction of numpy's time.
        arrays = self._rewards, self._fresh, self._terminated, self._truncated
        self._cells: list[Any] = [array.data for array in arrays]

    def reset(self, seeds: Sequence[int]) -> None:
        for place, (env, seed) in enumerate(zip(self._envs, seeds, strict=True)):
            self._put(self._current, place, env.reset(seed=seed)[0])

    def step(self, actions: Arrays) -> None:
        # An env gets copies in its space's own type, which it may keep or change.
        if self.action.plain:
            each = actions[ACTION].astype(self.action.space.dtype)
        else:
            each = [  # type: ignore[assignment]
                self.action.build(lambda key, space, n=n: actions[key][n].astype(space.dtype))  # type: ignore[misc]
                for n in range(self.count)
            ]
        space, plain = self.observation.space, self._next.get(OBSERVATION)
        dtype, shape, info_keys = space.dtype, space.shape, self._recording.info_keys
        rewards, fresh, terminations, truncations = self._cells
        for place in self._marked:
            fresh[place] = terminations[place] = truncations[place] = False
        self._marked, array_type = [], np.ndarray
        for place, env in enumerate(self._envs):
            seen, reward, terminated, truncated, info = env.step(each[place])
            if type(seen) is array_type and seen.dtype is dtype and seen.shape == shape:
                plain[place] = seen  # type: ignore[index]
            else:
                self._put(self._next, place, seen)
            rewards[place] = reward if isinstance(reward, _NUMBERS) else _reward(reward)
            if terminated or truncated:
                terminations[place], truncations[place], fresh[place] = terminated, truncated, True
                self._marked.append(place)
            if info_keys:
                self._take_info(place, info)
        for current, following in self._carry:
            current[:] = following
        for place in self._marked:
            seen = self._envs[place].reset()[0]
            if type(seen) is array_type and seen.dtype is dtype and seen.shape == shape:
                self._current[OBSERVATION][place] = seen
            else:
                self._put(self._current, place, seen)

    def _take_info(self, place: int, info: dict[str, Any]) -> None:
        for name in self._recording.info_keys:
            if name not in info:
                raise missing_key(name, "info_keys", info)
            self._put_info(name, place, info[name])


def _reward(value: Any) -> float:
    shape = (1,) if np.ndim(value) == 1 else ()
    return float(exact(value, shape, np.dtype(float), REWARD, _ENV).item())


class VectorEnvs(Envs):
    """A Gymnasium vector env, in any of its three autoreset modes."""

    def __init__(self, env: VectorEnv[Any, Any, Any], recording: Recording) -> None:
        spaces = env.single_observation_space, env.single_action_space
        super().__init__(env.num_envs, *spaces, recording)
        self._env = env
        # ALE's vector envs share one metadata dict, so the attribute comes first.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        # Gymnasium's own two can reset just the envs that ended, which wastes no step.
        resettable = type(env) in (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv)
        if self._mode == AutoresetMode.NEXT_STEP and resettable:
            self._mode = AutoresetMode.DISABLED
        self.skips = self._mode == AutoresetMode.NEXT_STEP
        self._ended = np.zeros(self.count, bool)
        if self.skips:
            self.results[SKIPPED] = np.zeros(self.count, bool)
        if (
            self._mode == AutoresetMode.SAME_STEP
            and type(env.unwrapped) is gym.vector.SyncVectorEnv
        ):
            env.unwrapped.envs = [_CopyFinal(inner) for inner in env.unwrapped.envs]

    def reset(self, seeds: Sequence[int]) -> None:
        self._put(self._current, slice(None), self._env.reset(seed=seeds[0])[0])

    def step(self, actions: Arrays) -> None:
        batch = self.action.build(lambda key, space: actions[key].astype(space.dtype))
        seen, rewards, terminated, truncated, info = self._env.step(batch)
        self._rewards[:] = exact(rewards, (self.count,), self._rewards.dtype, REWARD, _ENV)
        self._terminated[:], self._truncated[:] = terminated, truncated
        self._put(self._next, slice(None), seen)
        for current, following in self._carry:
            current[:] = following
        ended = self._terminated | self._truncated
        if self.skips:
            self._fresh[:] = self.results[SKIPPED][:] = self._ended
            self._ended = ended & ~self._ended
        else:
            self._fresh[:] = ended
        for name in self._recording.info_keys:
            self._take_info(name, info, ended)
        if not self.skips and ended.any():
            self._after_end(ended, info)

    def _after_end(self, ended: Array, info: dict[str, Any]) -> None:
        if self._mode == AutoresetMode.DISABLED:
            seen, _ = self._env.reset(options={"reset_mask": ended.copy()})
            for key, leaf in self.observation.split(seen, "the env").items():
                array = self._current[key]
                array[ended] = exact(leaf, array.shape, array.dtype, key, _ENV)[ended]
        elif "final_obs" not in info:
            raise missing_key("final_obs", "A vector env with same-step autoreset", info)
        else:
            for place in ended.nonzero()[0].tolist():
                self._put(self._next, place, info["final_obs"][place])

    def _take_info(self, name: str, info: dict[str, Any], ended: Array) -> None:
        for place in range(self.count):
            final = ended[place] and self._mode == AutoresetMode.SAME_STEP
            source = info.get("final_info", info) if final else info
            if name in source and (f"_{name}" not in source or source[f"_{name}"][place]):
                self._put_info(name, place, source[name][place])
            elif not (self.skips and self._fresh[place]):
                raise missing_key(
                    name, "info_keys", [k for k in source if k not in (name, f"_{name}")]
                )


class _CopyFinal(gym.Wrapper[Any, Any, Any, Any]):
    """Same-step autoreset keeps the final observation uncopied while the env resets over it."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        seen, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            seen = copy.deepcopy(seen)
        return seen, reward, terminated, truncated, info
