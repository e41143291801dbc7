"""Observations in the form that collectors hand to a policy, so that a network sees only one."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

# A batch: a tensor, or for Dict and Tuple spaces a dict, tuple or TensorDict of batches.
Observations = Any


def examples(space: Space[Any], count: int, device: str) -> Observations:
    """Random observations, to try a network on."""
    return from_envs(batch_space(space, count).sample(), torch.device(device))


def from_envs(value: Any, device: torch.device) -> Observations:
    """Convert a vector env's observations."""
    if isinstance(value, dict):
        return {key: from_envs(field, device) for key, field in value.items()}
    if isinstance(value, tuple):
        return tuple(from_envs(field, device) for field in value)
    dtype = torch.float32 if value.dtype == np.float64 else None
    return torch.tensor(value, dtype=dtype, device=device)


def from_batch(space: Space[Any], value: Any) -> Observations:
    """Unpack a sampled observation, whose fields nest as TensorDicts."""
    if isinstance(space, spaces.Dict):
        return {key: from_batch(space[key], value[key]) for key in space}
    if isinstance(space, spaces.Tuple):
        return tuple(from_batch(field, value[str(i)]) for i, field in enumerate(space))
    return value
