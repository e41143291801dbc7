"""PPO's distributions of actions. Each reads a network's outputs, `[batch, width]`."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from headrace import OptionError
from headrace.learners.networks import centre_and_radius


class Categoricals(nn.Module):
    """An independent choice for each field of an action, from that field's logits."""

    meaning = "a logit for each choice"
    starts: Tensor

    def __init__(self, counts: np.ndarray, starts: np.ndarray) -> None:
        super().__init__()
        self.shape, self.counts = counts.shape, counts.ravel().tolist()
        self.width = sum(self.counts)
        self.register_buffer("starts", torch.tensor(starts.ravel(), dtype=torch.int64))

    def forward(self, logits: Tensor, greedy: bool) -> Tensor:
        if not greedy:  # The largest of the logits plus Gumbel noise is a draw from their softmax.
            logits = logits - (-torch.rand_like(logits).log()).log()
        choices = torch.stack([each.argmax(dim=1) for each in logits.split(self.counts, 1)], dim=1)
        return (choices + self.starts).reshape(-1, *self.shape)

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        choices = action.reshape(len(action), -1).long() - self.starts
        pairs = zip(self._log_softmax(logits), choices.split(1, 1), strict=True)
        return torch.cat([each.gather(1, choice) for each, choice in pairs], dim=1).sum(dim=1)

    def entropy(self, logits: Tensor) -> Tensor:
        logs = torch.cat(self._log_softmax(logits), dim=1)
        return -(logs.exp() * logs).sum(dim=1).mean()

    def _log_softmax(self, logits: Tensor) -> list[Tensor]:
        return [each.log_softmax(dim=1) for each in logits.split(self.counts, 1)]


class ClippedGaussian(nn.Module):
    """A Gaussian whose tails are moved to the space's bounds (Fujita and Maeda, 2018).

    An action on a bound has that whole tail's probability, so the stored action is all that
    learning needs. Means are in units in which the bounds are -1 and 1.
    """

    meaning = "the action's means"
    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, space: spaces.Box, std: float) -> None:
        super().__init__()
        self.shape, self.width = space.shape, math.prod(space.shape)
        self.log_std = nn.Parameter(torch.full([self.width], math.log(std)))
        centre, radius = centre_and_radius(space.low, space.high)
        arrays = {"low": space.low, "high": space.high, "centre": centre, "radius": radius}
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array, dtype=torch.float32).flatten())

    def forward(self, mean: Tensor, greedy: bool) -> Tensor:
        drawn = mean if greedy else mean + self.log_std.exp() * torch.randn_like(mean)
        action = (self.centre + self.radius * drawn).clamp(self.low, self.high)
        return action.reshape(-1, *self.shape)

    def log_prob(self, mean: Tensor, action: Tensor) -> Tensor:
        """Up to a constant."""
        action = action.reshape(len(action), -1).float()
        noise = ((action - self.centre) / self.radius - mean) / self.log_std.exp()
        side = (action <= self.low).float() - (action >= self.high).float()
        tail = torch.special.log_ndtr(side * noise)
        return (-0.5 * noise.square() - self.log_std).where(side == 0, tail).sum(dim=1)

    def entropy(self, mean: Tensor) -> Tensor:
        """That of the Gaussian before it is clipped."""
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()


def distribution_for(space: Space[Any], std: float) -> Categoricals | ClippedGaussian:
    match space:
        case spaces.Discrete():
            return Categoricals(np.array(space.n), np.array(space.start))
        case spaces.MultiDiscrete():
            return Categoricals(space.nvec, space.start)
        case spaces.Box() if np.issubdtype(space.dtype, np.floating):
            return ClippedGaussian(space, std)
    raise OptionError(f"PPO needs Discrete, MultiDiscrete or Box actions of floats, not {space}.")
