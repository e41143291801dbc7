"""Observations in the form that collectors hand to a policy, so that a network sees only one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space
from torch import nn

from headrace import OptionError
from headrace.learners.networks import Observations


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


def check_outputs(
    network: nn.Module, space: Space[Any], widths: Sequence[int], meaning: str, device: torch.device
) -> int:
    """Run `network` once, and return which of `widths` it gives for each observation.

    Raises:
        OptionError: It fails, gives another shape, or has nothing to train.
    """
    try:
        with torch.no_grad():
            outputs = network(from_envs(batch_space(space, 3).sample(), device))
    except Exception as error:
        raise OptionError(f"The policy fails on observations of {space}: {error!r}") from error
    shape = list(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs).__name__
    if shape not in [[3, width] for width in widths]:
        wanted = " or ".join(f"[3, {width}]" for width in widths)
        raise OptionError(
            f"To be trained, the policy must give {meaning}: {wanted} for 3 observations. "
            f"It gave {shape}."
        )
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise OptionError("The policy has no parameters to train.")
    return int(outputs.shape[1])
