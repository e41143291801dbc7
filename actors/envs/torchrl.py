"""TorchRL's envs, single or batched. Their specs say what a row holds, under their own keys."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torchrl.envs import EnvBase, ParallelEnv

from headrace.actors.envs.base import Envs, EnvSettings, Tracks
from headrace.actors.envs.info import numbers
from headrace.actors.envs.random_actions import MASK
from headrace.actors.envs.spaces import Shape, box_of, on_host, put, stored_type
from headrace.actors.randomness import seeded
from headrace.storage.errors import OptionError, SchemaError, key_name
from headrace.storage.schema import (
    DONE,
    IS_INIT,
    TERMINATED,
    TRUNCATED,
    Arrays,
    Field,
    Key,
    Schema,
    as_key,
)


class TorchRLEnvs(Envs):
    """Each env has `size` tracks: one, unless it is batched and the only one."""

    def __init__(
        self, envs: Sequence[Any], seeds: Sequence[int], action_seed: int, settings: EnvSettings
    ) -> None:
        env, recording = envs[0], settings.recording
        if recording.info_keys:
            raise OptionError(
                "A TorchRL env has no info, and all keys of its specs are stored. Leave out "
                "info_keys, and give the env an info reader for what its specs lack."
            )
        self._envs, self._batch, self._size = envs, tuple(env.batch_size), env.batch_size.numel()
        self._scope = seeded(action_seed, shares_process=settings.shares_process)
        self._current = []  # What each env's next step begins from.
        # An env may seed PyTorch, which would make a learner in this process repeat its draws.
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        with torch.random.fork_rng(gpus, enabled=settings.shares_process):
            for each, seed in zip(envs, seeds, strict=True):
                _adjust(each, settings)
                torch.default_generator.manual_seed(seed)  # Or each fork would draw the same.
                each.set_seed(seed)
                self._current.append(each.reset())
        seen = self._leaves(env.full_observation_spec)
        state = self._leaves(env.full_state_spec)
        seen |= {key: spec for key, spec in state.items() if key in self._current[0].keys(True)}
        tracked = {IS_INIT: seen.pop(IS_INIT)} if IS_INIT in seen else {}  # As the collector's.
        self._actions = self._leaves(env.full_action_spec)
        shapes = (self._shape(specs, recording.float64) for specs in (seen, self._actions))
        super().__init__(len(envs) * self._size, next(shapes), next(shapes), settings)
        self.divisible = len(envs) > 1
        self.derived = []  # A transform, or a reset of one group of agents, may change them.

        rewards, flags = self._leaves(env.full_reward_spec), self._leaves(env.full_done_spec)
        self._ends = [key for key in flags if key[-1] == "done"]
        for key, spec in flags.items():
            self.inputs[key] = np.zeros((self.count, *spec.shape[len(self._batch) :]), bool)
        others = rewards | tracked | {key: spec for key, spec in flags.items() if len(key) > 1}
        for key, spec in others.items():
            dtype = stored_type(_dtype(key, spec).name, recording.float64)
            field = Field(tuple(spec.shape[len(self._batch) :]), dtype)
            self.results["next", *key] = field
            if key in rewards:
                self.rewards["next", *key] = field
        self._before, self._following = [*seen, *flags], [*seen, *others]
        for name, spec in env.full_action_spec.items():
            if hasattr(spec, "keys") and len(spec.shape) > len(self._batch):
                self.agents[name] = spec.shape[len(self._batch)]
        for number in range(len(envs)):
            self._observe(number)

    def _leaves(self, spec: Any) -> dict[Key, Any]:
        return {as_key("A spec", key): leaf for key, leaf in spec.items(True, True)}

    def _shape(self, specs: Mapping[Key, Any], float64: bool) -> Shape:
        space = spaces.Dict()
        for key, spec in specs.items():
            level = space
            for name in key[:-1]:
                level = level.spaces.setdefault(name, spaces.Dict())  # type: ignore[assignment]
            level[key[-1]] = box_of(tuple(spec.shape[len(self._batch) :]), _dtype(key, spec))
        return Shape(space, (), float64)

    def _tracks_of(self, number: int) -> slice:
        return slice(number * self._size, (number + 1) * self._size)

    def _numbers(self, tracks: Tracks) -> range:
        assert isinstance(tracks, slice)
        return range(tracks.start // self._size, tracks.stop // self._size)

    def _flat(self, tensor: torch.Tensor) -> Any:
        return on_host(tensor).reshape(self._size, *tensor.shape[len(self._batch) :])

    def _observe(self, number: int) -> None:
        for key in self._before:
            value = self._flat(self._current[number][key])
            put(self.inputs[key], self._tracks_of(number), value, key)

    def offer(self, wanted: Schema, written: Schema) -> None:
        """A policy's state takes the place of the env's own, which primers declare."""
        self._before = [key for key in self._before if ("next", *key) not in written]
        self._following = [key for key in self._following if ("next", *key) not in written]

    def step(self, tracks: Tracks, actions: Arrays) -> None:
        for place, number in enumerate(self._numbers(tracks)):
            data = self._current[number]
            for key, array in actions.items():  # A transform may read the policy's other outputs.
                if key[0] != "next":
                    value = torch.tensor(array[self._tracks_of(place)], device="cpu")
                    value = value.reshape(self._batch + array.shape[1:])
                    spec = self._actions.get(key)
                    data[key] = value if spec is None else value.to(spec.device, spec.dtype)
            stepped, self._current[number] = self._envs[number].step_and_maybe_reset(data)
            following, at = stepped["next"], self.at(self._tracks_of(number))
            for key in self._following:
                source = following if key in following.keys(True) else stepped
                put(self.rows["next", *key], at, self._flat(source[key]), key)
            self._observe(number)
            self._record_flags(following, self._tracks_of(number))

    def _record_flags(self, following: Any, tracks: slice) -> None:
        """The root's flags, or if it has none, whether all the nested ones are set."""
        levels = [()] if DONE[1:] in self._ends else [key[:-1] for key in self._ends]

        def everywhere(name: str) -> Any:
            found = [following.get((*level, name), None) for level in levels]
            each = [self._flat(flag).reshape(self._size, -1) for flag in found if flag is not None]
            return np.hstack(each).all(1) if each else False

        done, terminated, at = everywhere("done"), everywhere("terminated"), self.at(tracks)
        self.rows[TERMINATED][*at, 0] = done & terminated
        self.rows[TRUNCATED][*at, 0] = done & (everywhere("truncated") | np.logical_not(terminated))
        for track in (done.nonzero()[0] + tracks.start).tolist():
            self._note(track).info = numbers(self._beside_observation(track))

    def _beside_observation(self, track: int) -> dict[str, Any]:
        """What stands for the info: a step's other keys, such as `episode_reward`."""
        info: dict[str, Any] = {}
        for key in self.observation.schema:
            if "observation" not in key:
                level = functools.reduce(lambda at, name: at.setdefault(name, {}), key[:-1], info)
                level[key[-1]] = self.rows["next", *key][self.at(track)]
        return info

    def random_actions(self, tracks: Tracks) -> Arrays:
        drawn: dict[Key, list[Any]] = {key: [] for key in self._actions}
        for number in self._numbers(tracks):
            for key, draws in drawn.items():
                spec = self._envs[number].full_action_spec[key]
                mask = self._current[number].get((*key[:-1], MASK), None)
                if mask is not None and hasattr(spec, "update_mask"):
                    spec = spec.clone()
                    spec.update_mask(mask.bool() | ~mask.bool().any(-1, keepdim=True))
                with self._scope():
                    draws.append(self._flat(spec.rand()))
        return {key: np.concatenate(draws) for key, draws in drawn.items()}


def _adjust(env: Any, settings: EnvSettings) -> None:
    """Leave resets to the env's own `step_and_maybe_reset`, with two changes to what it calls."""
    step, reset = vars(env).setdefault("_unadjusted", (env.step, env.reset))  # It may be reused.
    if isinstance(env, ParallelEnv):  # Its own has the workers reset, out of reach of both.
        env.step_and_maybe_reset = functools.partial(EnvBase.step_and_maybe_reset, env)

    def step_and_keep(data: Any) -> Any:
        data = step(data)
        if any(data["next", key].any() for key in env.done_keys):
            data["next"] = data["next"].clone()  # The reset may write to the same tensors.
        return data

    env.step = step_and_keep
    env.reset = lambda *args, **kwargs: reset(*args, **settings.options() | kwargs)


def _dtype(key: Key, spec: Any) -> np.dtype[Any]:
    if not isinstance(spec.dtype, torch.dtype) or -1 in spec.shape:
        raise SchemaError(
            f"{key_name(key)} is a {type(spec).__name__} spec, which isn't numbers of a fixed "
            "shape. Encode it with a transform, or drop it with ExcludeTransform."
        )
    return on_host(torch.zeros((), dtype=spec.dtype)).dtype  # type: ignore[no-any-return]
