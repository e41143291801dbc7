"""Networks that fit an observation space."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from headrace import OptionError

# A batch: a tensor, or for Dict and Tuple spaces a dict, tuple or TensorDict of batches.
Observations = Any

_SMALLEST_IMAGE = 36  # The convolutions of `Pixels` leave nothing of a smaller side.
_WIDEST_RANGE = 1e4  # Envs declare wider bounds to mean "unbounded".


class Vector(nn.Module):
    """Flattens numbers, and maps those with known bounds to [-1, 1]."""

    centre: Tensor
    radius: Tensor

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        super().__init__()
        low, high = low.astype(np.float64).ravel(), high.astype(np.float64).ravel()
        bounded = (low > -_WIDEST_RANGE) & (high < _WIDEST_RANGE) & (low < high)
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        self.register_buffer("centre", torch.tensor((high + low) / 2, dtype=torch.float32))
        self.register_buffer("radius", torch.tensor((high - low) / 2, dtype=torch.float32))
        self.width = len(low)

    def forward(self, values: Tensor) -> Tensor:
        return (values.reshape(-1, self.width).float() - self.centre) / self.radius


class OneHot(nn.Module):
    """Gives each value of each categorical field a column."""

    offsets: Tensor

    def __init__(self, counts: np.ndarray, starts: np.ndarray) -> None:
        super().__init__()
        counts = counts.astype(np.int64).ravel()
        self.register_buffer("offsets", torch.tensor(counts.cumsum() - counts - starts.ravel()))
        self.width = int(counts.sum())

    def forward(self, values: Tensor) -> Tensor:
        columns = values.reshape(len(values), -1).long() + self.offsets
        return torch.zeros(len(values), self.width, device=values.device).scatter_(1, columns, 1.0)


class Pixels(nn.Module):
    """The convolutions of Mnih et al. (2015), for grey or colour frames, stacked or not."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.channels_last = shape[-1] < _SMALLEST_IMAGE
        self.sides = shape[-3:-1] if self.channels_last else shape[-2:]
        channels = math.prod(shape) // math.prod(self.sides)
        self.layers = nn.Sequential(
            *(nn.Conv2d(channels, 32, 8, stride=4), nn.ReLU()),
            *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
        )
        self.width: int = self.layers(torch.zeros(1, channels, *self.sides)).shape[1]

    def forward(self, frames: Tensor) -> Tensor:
        if self.channels_last:
            frames = frames.movedim(-1, -3)
        features: Tensor = self.layers(frames.reshape(len(frames), -1, *self.sides) / 255)
        return features


class Fields(nn.Module):
    """Joins the features of a Dict or Tuple space's fields."""

    def __init__(self, fields: dict[str, Space[Any]]) -> None:
        super().__init__()
        encoders = [encoder(space) for space in fields.values()]
        self.names = list(fields)
        self.encoders = nn.ModuleList(encoders)
        self.width: int = sum(each.width for each in encoders)

    def forward(self, values: Observations) -> Tensor:
        if not isinstance(values, tuple):
            values = [values[name] for name in self.names]
        pairs = zip(self.encoders, values, strict=True)
        return torch.cat([encode(value) for encode, value in pairs], dim=1)


def encoder(space: Space[Any]) -> Vector | OneHot | Pixels | Fields:
    """A module from a batch of observations to `[batch, module.width]` floats."""
    match space:
        case spaces.Box(shape=shape):
            long_sides = sum(side >= _SMALLEST_IMAGE for side in shape)
            is_image = space.dtype == np.uint8 and long_sides == 2
            return Pixels(shape) if is_image else Vector(space.low, space.high)
        case spaces.MultiBinary():
            return Vector(np.zeros(space.shape), np.ones(space.shape))
        case spaces.Discrete():
            return OneHot(np.array([space.n]), np.array([space.start]))
        case spaces.MultiDiscrete():
            return OneHot(space.nvec, space.start)
        case spaces.Dict():
            return Fields(dict(space.spaces))
        case spaces.Tuple():
            return Fields({str(position): field for position, field in enumerate(space.spaces)})
    raise OptionError(
        f"The observation space {space} has no fixed size. Wrap the env so that it gives arrays."
    )


def mlp(inputs: int, hidden_size: int, outputs: int) -> nn.Sequential:
    """Two hidden layers."""
    return nn.Sequential(
        *(nn.Linear(inputs, hidden_size), nn.ReLU()),
        *(nn.Linear(hidden_size, hidden_size), nn.ReLU()),
        nn.Linear(hidden_size, outputs),
    )


def default_network(space: Space[Any], hidden_size: int, outputs: int) -> nn.Module:
    """A network from observations of `space` to `[batch, outputs]`."""
    features = encoder(space)
    return nn.Sequential(features, mlp(features.width, hidden_size, outputs))
