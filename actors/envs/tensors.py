"""Simulators that take and give tensors, such as Isaac Lab's and ManiSkill's."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from headrace.actors.envs.base import Settings
from headrace.actors.envs.checks import checked_reset
from headrace.actors.envs.layers import attribute
from headrace.actors.envs.spaces import Shape, on_host
from headrace.storage.schema import Key


def bridged(env: Any, observation: Shape, first: Any, seed: int, settings: Settings) -> Any:
    """`env` as one that takes and gives arrays. Its `first` observation shows which it is."""
    torch, leaves = sys.modules.get("torch"), observation.split(first, "the env")
    if not any(torch and torch.is_tensor(leaf) for leaf in leaves.values()):
        return env
    return _Bridge(env, observation, leaves, seed, settings)


def arrays_in(value: Any) -> Any:
    """A value with its tensors as arrays on the host."""
    if isinstance(value, Mapping):
        return _OnHost(value)
    return tuple(map(arrays_in, value)) if isinstance(value, tuple) else on_host(value)


class _OnHost(Mapping[Any, Any]):
    """Fetches only what is read: most of an info never is, and each fetch waits for the GPU."""

    def __init__(self, entries: Mapping[Any, Any]) -> None:
        self._entries = dict(entries.items())
        if "final_observation" in self._entries:
            # ManiSkill marks only the envs that ended as having it, though all do.
            self._entries.pop("_elapsed_steps", None)

    def __getitem__(self, name: Any) -> Any:
        return arrays_in(self._entries[name])

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


class _Bridge:
    def __init__(
        self, env: Any, observation: Shape, first: Mapping[Key, Any], seed: int, settings: Settings
    ) -> None:
        self._env, self._observation, self._seed, self._settings = env, observation, seed, settings
        self._first = {key: np.array(on_host(leaf)) for key, leaf in first.items()}
        seen_on = next(leaf.device for leaf in first.values() if hasattr(leaf, "detach"))
        self._device = attribute(env, "device") or seen_on
        # Gymnasium's own interface has arrays for actions, and a subclass may rely on that.
        self._may_want_arrays = isinstance(env, gym.vector.VectorEnv)
        self._wants_arrays = False

    def _tensors_in(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._tensors_in(inner) for name, inner in value.items()}
        if isinstance(value, tuple):
            return tuple(map(self._tensors_in, value))
        return sys.modules["torch"].as_tensor(value, device=self._device)

    def step(self, actions: Any) -> Any:
        first, self._may_want_arrays = self._may_want_arrays, False
        try:
            results = self._env.step(actions if self._wants_arrays else self._tensors_in(actions))
        except (TypeError, AttributeError, AssertionError):
            if not first:
                raise
            # The failed step may have moved it, which a reset with the same seed undoes.
            seen, _ = self._env.reset(seed=self._seed, **self._settings.options())
            leaves = self._observation.split(seen, "the env")
            if not all(np.array_equal(on_host(leaves[k]), a) for k, a in self._first.items()):
                raise
            results, self._wants_arrays = self._env.step(actions), True
        return arrays_in(tuple(results))

    def reset(self, *, options: dict[str, Any]) -> Any:
        """Reset the envs in `reset_mask`, which ManiSkill wants as `env_idx`."""
        chosen = self._tensors_in(np.flatnonzero(options["reset_mask"]))
        own = {} if isinstance(self._env, gym.vector.VectorEnv) else {"env_idx": chosen}
        return arrays_in(checked_reset(self._env.reset(options=options | own)))
