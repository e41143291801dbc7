"""Simulators that take and give tensors, such as Isaac Lab's and ManiSkill's."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from headrace.actors.envs.checks import checked_reset, checked_step
from headrace.actors.envs.layers import attribute
from headrace.actors.envs.spaces import Shape, on_host


def bridged(env: Any, observation: Shape, first: Any) -> Any:
    """`env` as one that takes and gives arrays. Its `first` observation shows which it is."""
    torch, leaves = sys.modules.get("torch"), observation.split(first, "the env").values()
    tensors = [leaf for leaf in leaves if torch and torch.is_tensor(leaf)]
    return Bridge(env, attribute(env, "device") or tensors[0].device) if tensors else env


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


class Bridge:
    """Steps `env` with arrays, which it copies to and from `device`."""

    def __init__(self, env: Any, device: Any) -> None:
        self.env, self.device = env, device

    def _tensors_in(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._tensors_in(inner) for name, inner in value.items()}
        if isinstance(value, tuple):
            return tuple(map(self._tensors_in, value))
        return sys.modules["torch"].as_tensor(value, device=self.device)

    def step(self, actions: Any) -> Any:
        return arrays_in(tuple(checked_step(self.env.step(self._tensors_in(actions)))))

    def reset(self, *, options: dict[str, Any]) -> Any:
        """Reset the envs in `reset_mask`, which ManiSkill wants as `env_idx`."""
        chosen = self._tensors_in(np.flatnonzero(options["reset_mask"]))
        own = {} if isinstance(self.env, gym.vector.VectorEnv) else {"env_idx": chosen}
        return arrays_in(checked_reset(self.env.reset(options=options | own)))
