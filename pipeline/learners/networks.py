"""Networks that fit an observation space, and observations in the form that they take."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space
from torch import Tensor, nn

from headrace import OptionError

# A batch: a tensor, or for Dict and Tuple spaces a dict, tuple or TensorDict of batches.
Observations = Any
Activation = type[nn.Module]

_SMALLEST_IMAGE = 36  # The convolutions of `Pixels` leave nothing of a smaller side.
_WIDEST_RANGE = 1e4  # Envs declare wider bounds to mean "unbounded".


def as_tensors(value: Any, device: str | None = None) -> Observations:
    """A vector env's observations as collectors hand them to a policy, with no float64."""
    if isinstance(value, Mapping):
        return {key: as_tensors(field, device) for key, field in value.items()}
    if isinstance(value, tuple):
        return tuple(as_tensors(field, device) for field in value)
    tensor = value if isinstance(value, Tensor) else torch.tensor(value)
    tensor = tensor.float() if tensor.dtype == torch.float64 else tensor
    return tensor if device is None else tensor.to(device)


def from_batch(space: Space[Any], value: Any) -> Observations:
    """Unpack a sampled observation, whose fields nest as TensorDicts."""
    if isinstance(space, spaces.Dict):
        return {key: from_batch(space[key], value[key]) for key in space}
    if isinstance(space, spaces.Tuple):
        return tuple(from_batch(field, value[str(i)]) for i, field in enumerate(space))
    return value


class Vector(nn.Module):
    """Flattens numbers, and maps those with known bounds to [-1, 1]."""

    centre: Tensor
    radius: Tensor

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        super().__init__()
        low, high = low.astype(np.float64).ravel(), high.astype(np.float64).ravel()
        bounded = (low > -_WIDEST_RANGE) & (high < _WIDEST_RANGE) & (low < high)
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        centre, radius = (high + low) / 2, (high - low) / 2
        self.register_buffer("centre", torch.tensor(centre, dtype=torch.float32))
        self.register_buffer("radius", torch.tensor(radius, dtype=torch.float32))
        self.width = len(centre)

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
        columns = values.reshape(-1, len(self.offsets)).long() + self.offsets
        zeros = torch.zeros(columns.shape[0], self.width, device=values.device)
        return zeros.scatter_(1, columns, 1.0)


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
        frames = frames.reshape(frames.shape[0], -1, *self.sides)
        # Convolutions are faster where a pixel's channels lie side by side in memory.
        features: Tensor = self.layers(frames.contiguous(memory_format=torch.channels_last) / 255)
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


def mlp(
    inputs: int, width: int, layers: int, outputs: int, activation: Activation = nn.ReLU
) -> nn.Sequential:
    """`layers` hidden layers, and a linear one."""
    network = nn.Sequential()
    for size in [inputs, *[width] * (layers - 1)]:
        network.extend([nn.Linear(size, width), activation()])
    return network.append(nn.Linear(width, outputs))


class NormalizedReLU(nn.Module):
    """Layer normalisation (Ba et al., 2016) with no weights of its own, and then a ReLU."""

    def forward(self, features: Tensor) -> Tensor:
        return torch.layer_norm(features, features.shape[1:]).relu()


def default_network(
    space: Space[Any], width: int, layers: int, outputs: int, activation: Activation = nn.ReLU
) -> nn.Sequential:
    """A network from observations of `space` to `[batch, outputs]`."""
    features = encoder(space)
    return nn.Sequential(features, mlp(features.width, width, layers, outputs, activation))


def check_network(
    network: nn.Module, space: Space[Any], widths: Sequence[int], meaning: str, device: str
) -> None:
    """Move it to the device. Refuse one that fails, gives other widths, or can't learn."""
    network.to(device).eval()
    try:
        with torch.no_grad():
            outputs = network(as_tensors(batch_space(space, 3).sample(), device))
    except Exception as error:
        raise OptionError(f"The policy fails on observations of {space}: {error!r}") from error
    shape = list(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
    if shape not in [[3, width] for width in widths]:
        wanted = " or ".join(f"[3, {width}]" for width in widths)
        raise OptionError(
            f"To be trained, the policy must give {meaning}: {wanted} for 3 observations. "
            f"It gave {shape}."
        )
    if not any(weight.requires_grad for weight in network.parameters()):
        raise OptionError("The policy has no parameters to train.")
