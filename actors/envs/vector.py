"""One env that steps a batch: Gymnasium's vector envs, and simulators with the same methods."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from headrace.actors.envs import autoreset, tensors
from headrace.actors.envs.base import Envs, Settings
from headrace.actors.envs.checks import checked_reset, first_reset
from headrace.actors.envs.info import InfoColumns, numbers_of_batch, of_env
from headrace.actors.envs.layers import attribute, layers
from headrace.actors.envs.random_actions import MASK, RandomActions, masks_of
from headrace.actors.envs.spaces import Shape, exact
from headrace.storage.schema import ACTION, OBSERVATION, REWARD, Array, Arrays

_ALL = slice(None)
_FLOAT = np.dtype(np.float32)


def is_batched(env: Any) -> bool:
    """Isaac Lab's and ManiSkill's envs are a `gym.Env`, whose own spaces are those of the batch."""
    if isinstance(env, gym.vector.VectorEnv):
        return True
    names = "num_envs", "single_action_space", "single_observation_space", "reset", "step"
    count, single, *rest = (attribute(env, name) for name in names)
    if any(found is None for found in (count, single, *rest)):
        return False
    # A wrapper may turn a batch of one into an ordinary env, and then has its spaces.
    own = attribute(env, "action_space")
    if count > 1 or own is None or not isinstance(env, gym.Env):
        return True
    return bool(own != single and own.shape == batch_space(single, 1).shape)


class VectorEnvs(Envs):
    """With next-step autoreset, the step that an env spends on its reset is `skipped`."""

    def __init__(
        self, envs: Sequence[Any], seeds: Sequence[int], action_seed: int, settings: Settings
    ) -> None:
        env, float64 = envs[0], settings.recording.float64
        observation = Shape(attribute(env, "single_observation_space"), OBSERVATION, float64)
        action = Shape(attribute(env, "single_action_space"), ACTION, float64)
        super().__init__(int(attribute(env, "num_envs")), observation, action, settings)
        self._add_reward(env)
        self._read_info, self._stored_info = self._add_info()
        spaces = [action.space] * self.count
        self._random = RandomActions(action, spaces, action_seed, settings.warnings)
        self._mode = autoreset.declared(env, settings)
        if self._mode in (None, "next_step"):
            self.skipped = np.zeros(self.count, bool)
        if self._mode == "same_step":
            _copy_final_observations(env)

        seen, info = self._first_reset(env, seeds[0])
        self._env = tensors.bridged(env, observation, seen, seeds[0], settings)
        observation.put(self.inputs, _ALL, seen)
        self._ended = np.zeros(self.count, bool)
        self._info = tensors.arrays_in(info)
        self._reset_info: Any = None
        self._next = {key: self.results["next", *key] for key in observation.schema}
        self._check: autoreset.Check | None = autoreset.Check(self._current(), settings.warnings)
        self._previous: Arrays = {}  # A policy may change `inputs`, so they are kept apart.
        if settings.recording.final_fallback == "previous":
            self._previous = {key: array.copy() for key, array in self._current().items()}

    def _first_reset(self, env: Any, seed: int) -> tuple[Any, Any]:
        return first_reset(env, seed=seed, **self._settings.options())

    def _current(self) -> Arrays:
        return {key: self.inputs[key] for key in self.observation.schema}

    def step(self, actions: Arrays) -> None:
        seen, rewards, terminated, truncated, info = self._env.step(
            self.action.for_env(actions, _ALL)
        )
        if self._reward_shape == (1,) and getattr(rewards, "shape", None) == (self.count,):
            self.results[REWARD][:, 0] = exact(rewards, rewards.shape, _FLOAT, REWARD, "The env")
        else:
            self._put_reward(_ALL, rewards)
        if getattr(terminated, "ndim", 0) != 1 or getattr(truncated, "ndim", 0) != 1:
            terminated, truncated = np.ravel(terminated), np.ravel(truncated)
        self._terminated[:], self._truncated[:] = terminated, truncated
        ended = self._terminated | self._truncated
        self._info, self._reset_info = info, None
        if self._mode is None and ended.any() and _final_observations(info) is not None:
            self._mode = "same_step"
        if self._mode == "same_step":
            self._after_same_step(seen, ended, ended.nonzero()[0])
            return
        self.observation.put(self.results, _ALL, seen, ("next",))
        self._carry()
        if self._mode == "disabled":
            self._reset_ended(ended, ended.nonzero()[0])
        else:
            self._skip_resets(ended)

    def _skip_resets(self, ended: Array) -> None:
        assert self.skipped is not None
        self._is_init[:] = self.skipped[:] = self._ended
        if self._check:
            self._check_next_step(self._check, ended)
        self._ended = ended > self.skipped
        self.final_infos += numbers_of_batch(self._info, self._ended.nonzero()[0], self.count)
        if self._stored_info.keys or self._read_info.keys:
            self._stored_info.put_batch(self._info, unless=self.skipped)
            self._read_info.put_batch(self._info, unless=self._ended)

    def _check_next_step(self, check: autoreset.Check, ended: Array) -> None:
        if self._mode is None:
            if check.next_step(self._next, self.results[REWARD], ended):
                self._mode, self._check = "next_step", None
            self.unconfirmed = check.waits
        elif ended.any():
            self._check = None
            if _final_observations(self._info) is not None:
                returned = {key: array.copy() for key, array in self._next.items()}
                self._put_final(ended.nonzero()[0])
                check.not_same_step(returned, self._next)

    def _reset_ended(self, ended: Array, places: Array) -> None:
        self._is_init[:] = self._ended = ended
        self._stored_info.put_batch(self._info)
        self._read_info.put_batch(self._info, unless=ended)
        if not len(places):
            return
        self.final_infos += numbers_of_batch(self._info, places, self.count)
        self._info = copy.copy(self._info)  # The reset may fill the same dict anew.
        options = {**(self._settings.reset_options or {}), "reset_mask": ended.copy()}
        seen, self._reset_info = checked_reset(self._env.reset(options=options))
        fresh = self._leaves(seen)
        if self._check and not ended.all():
            self._check.masked_reset(self._next, fresh, ~ended)
            self._check = None
        for key, array in fresh.items():
            self.inputs[key][places] = array[places]
        self._read_info.put_batch(self._reset_info, unless=~ended)

    def _after_same_step(self, seen: Any, ended: Array, places: Array) -> None:
        self.observation.put(self.results, _ALL, seen, ("next",))
        self._carry()
        self._is_init[:] = ended
        self._read_info.put_batch(self._info)
        last_info = None
        if len(places):
            self._put_final(places)
            last_info = _listed(self._info, "final_info")
            ending = self._info if last_info is None else last_info
            self.final_infos += numbers_of_batch(ending, places, self.count)
        if last_info is None:
            self._stored_info.put_batch(self._info)
        else:
            self._stored_info.put_batch(self._info, unless=ended)
            self._stored_info.put_batch(last_info, unless=~ended)
        for key, array in self._previous.items():
            array[:] = self.inputs[key]

    def _put_final(self, places: Array) -> None:
        """Replace the observations of the reset in `results` by those that came before it."""
        final = _final_observations(self._info)
        if final is None:
            if self._settings.recording.final_fallback is None:
                raise autoreset.no_final_observation(self._info)
            for key, array in self._previous.items():
                self._next[key][places] = array[places]
            return
        if self._by_env(final):
            for place in places.tolist():
                self.observation.put(self.results, place, final[place], ("next",))
        else:
            for key, array in self._leaves(final).items():
                self._next[key][places] = array[places]
        if self._check:
            self._check.final_observations(self._next, self._current(), places)
            self._check = None

    def _by_env(self, final: Any) -> bool:
        """Whether final observations are listed env by env, rather than batched as others are."""
        if isinstance(final, np.ndarray):
            return bool(final.dtype == object)
        nesting = tuple if isinstance(self.observation.space, gym.spaces.Tuple) else Mapping
        return self.observation.plain or not isinstance(final, nesting)

    def _leaves(self, batch: Any) -> Arrays:
        return {
            key: exact(leaf, self.inputs[key].shape, self.inputs[key].dtype, key, "The env")
            for key, leaf in self.observation.split(batch, "the env").items()
        }

    def random_actions(self) -> Arrays:
        masked = any(
            isinstance(i, list) or MASK in (i or ()) for i in (self._info, self._reset_info)
        )
        infos = [info for _, _, info in self._infos()] if masked else ()
        return self._random.draw(masks_of(self.observation, self.inputs, infos))

    def _infos(self) -> Iterable[tuple[InfoColumns, Any, Any]]:
        for place in range(self.count):
            was_reset = self._reset_info is not None and self._ended[place]
            info = self._reset_info if was_reset else self._info
            yield self._read_info, place, of_env(info, place, self.count)


def _listed(info: Any, *names: str) -> Any:
    """What the envs have under one of these names, or None if none has anything."""
    if isinstance(info, Mapping):
        return next((info[name] for name in names if name in info), None)
    listed = [_listed(one or {}, *names) for one in info or ()]  # As from DictInfoToList.
    return listed if any(one is not None for one in listed) else None


def _final_observations(info: Any) -> Any:
    return _listed(info, "final_obs", "final_observation")  # ManiSkill keeps the older name.


def _copy_final_observations(env: Any) -> None:
    """`SyncVectorEnv` keeps a final observation uncopied while the env resets over it."""
    for layer in layers(env):
        if type(layer) is gym.vector.SyncVectorEnv:
            layer.envs = [e if type(e) is _CopyFinal else _CopyFinal(e) for e in layer.envs]


class _CopyFinal(gym.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        seen, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            seen = copy.deepcopy(seen)
        return seen, reward, terminated, truncated, info
