"""TorchRL's envs, single or batched. Their specs say what a row holds, under their own keys."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torchrl.envs import EnvBase, ParallelEnv

from headrace.actors.envs.base import Envs, Settings
from headrace.actors.envs.info import numbers
from headrace.actors.envs.random_actions import MASK
from headrace.actors.envs.spaces import Shape, box_of, on_host, put, stored_type
from headrace.actors.policy.randomness import seeded
from headrace.storage.errors import OptionError, SchemaError, key_name
from headrace.storage.schema import DONE, IS_INIT, Arrays, Field, Key, as_key


class TorchRLEnvs(Envs):
    """Each env has `size` rows of the batch: one, unless it is batched and the only one."""

    def __init__(
        self, envs: Sequence[Any], seeds: Sequence[int], action_seed: int, settings: Settings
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
        for each, seed in zip(envs, seeds, strict=True):
            _adjust(each, settings)
            each.set_seed(seed)
            self._current.append(each.reset())
        seen = self._leaves(env.full_observation_spec)
        state = self._leaves(env.full_state_spec)
        seen |= {key: spec for key, spec in state.items() if key in self._current[0].keys(True)}
        tracked = {IS_INIT: seen.pop(IS_INIT)} if IS_INIT in seen else {}  # As the collector's.
        self._actions = self._leaves(env.full_action_spec)
        shapes = (self._shape(specs, recording.float64) for specs in (seen, self._actions))
        super().__init__(len(envs) * self._size, next(shapes), next(shapes), settings)

        rewards, flags = self._leaves(env.full_reward_spec), self._leaves(env.full_done_spec)
        self._ends = [key for key in flags if key[-1] == "done"]
        for key, spec in flags.items():
            self.inputs[key] = np.zeros((self.count, *spec.shape[len(self._batch) :]), bool)
        others = rewards | tracked | {key: spec for key, spec in flags.items() if len(key) > 1}
        for key, spec in others.items():
            dtype = stored_type(_dtype(key, spec).name, recording.float64)
            field = Field(tuple(spec.shape[len(self._batch) :]), dtype)
            self.results["next", *key] = np.zeros((self.count, *field.shape), field.numpy)
            if key in rewards:
                self.rewards["next", *key] = field
        self._before, self._following = [*seen, *flags], [*seen, *others]
        for name, spec in env.full_action_spec.items():
            if hasattr(spec, "keys") and len(spec.shape) > len(self._batch):
                self.agents[name] = spec.shape[len(self._batch)]
        for number in range(len(envs)):
            self._copy(self._current[number], self._before, number, self.inputs, ())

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

    def _rows(self, number: int) -> slice:
        return slice(number * self._size, (number + 1) * self._size)

    def _flat(self, tensor: torch.Tensor) -> Any:
        return on_host(tensor).reshape(self._size, *tensor.shape[len(self._batch) :])

    def _copy(self, data: Any, keys: Any, number: int, arrays: Arrays, prefix: Key) -> None:
        for key in keys:
            put(arrays[prefix + key], self._rows(number), self._flat(data[key]), key)

    def step(self, actions: Arrays) -> None:
        for number, env in enumerate(self._envs):
            data, rows = self._current[number], self._rows(number)
            for key, array in actions.items():  # A transform may read the policy's other outputs.
                if key[0] != "next":
                    value = torch.tensor(array[rows], device="cpu").reshape(
                        self._batch + array.shape[1:]
                    )
                    spec = self._actions.get(key)
                    data[key] = value if spec is None else value.to(spec.device, spec.dtype)
            stepped, self._current[number] = env.step_and_maybe_reset(data)
            following = stepped["next"]
            kept = [key for key in self._following if key in following.keys(True)]
            self._copy(following, kept, number, self.results, ("next",))
            unchanged = [key for key in self._following if key not in kept]
            self._copy(stepped, unchanged, number, self.results, ("next",))
            self._copy(self._current[number], self._before, number, self.inputs, ())
            self._put_flags(following, rows)

    def _put_flags(self, following: Any, rows: slice) -> None:
        """The root's flags, or if it has none, whether all the nested ones are set."""
        levels = [()] if DONE[1:] in self._ends else [key[:-1] for key in self._ends]

        def everywhere(name: str) -> Any:
            found = [following.get((*level, name), None) for level in levels]
            each = [self._flat(flag).reshape(self._size, -1) for flag in found if flag is not None]
            return np.hstack(each).all(1) if each else False

        done, terminated = everywhere("done"), everywhere("terminated")
        self._is_init[rows], self._terminated[rows] = done, done & terminated
        self._truncated[rows] = done & (everywhere("truncated") | np.logical_not(terminated))
        for place in (done.nonzero()[0] + rows.start).tolist():
            self.final_infos.append(numbers(self._beside_observation(place)))

    def _beside_observation(self, place: int) -> dict[str, Any]:
        """What stands for the info: a step's other keys, such as `episode_reward`."""
        info: dict[str, Any] = {}
        for key in self.observation.schema:
            if "observation" not in key:
                level = functools.reduce(lambda at, name: at.setdefault(name, {}), key[:-1], info)
                level[key[-1]] = self.results["next", *key][place]
        return info

    def random_actions(self) -> Arrays:
        drawn: dict[Key, list[Any]] = {key: [] for key in self._actions}
        for env, data in zip(self._envs, self._current, strict=True):
            for key, draws in drawn.items():
                spec, mask = env.full_action_spec[key], data.get((*key[:-1], MASK), None)
                if mask is not None and hasattr(spec, "update_mask"):
                    spec = spec.clone()
                    spec.update_mask(mask.bool() | ~mask.bool().any(-1, keepdim=True))
                with self._scope():
                    draws.append(self._flat(spec.rand()))
        return {key: np.concatenate(draws) for key, draws in drawn.items()}


def _adjust(env: Any, settings: Settings) -> None:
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
