"""An env and a policy whose every row can be worked out anew from its first eight bytes."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch

from headrace.storage.errors import key_name
from headrace.storage.schema import Array

_SHAPE, _ACTIONS = (4, 84, 84), 7
_IMAGES = np.random.default_rng(0).integers(256, size=(61, 4 * 84 * 84), dtype=np.uint8)
_WEIGHTS = np.arange(1, 9)  # Small and whole, so that every device's sums are exact.


class CheckError(Exception):
    """A path ran, and gave a wrong result."""


def _images(states: Array) -> Array:
    images: Array = _IMAGES[states % len(_IMAGES)]
    images[:, :8] = states.view(np.uint8).reshape(-1, 8)
    return images.reshape(-1, *_SHAPE)


def _step(states: Array, actions: Array) -> tuple[Array, Array, Array]:
    """The next states, which wrap around, with their rewards and ends."""
    following = states * 6364136223846793005 + actions + 1
    return following, (states % 1000 / 7).astype(np.float32), (following >> 40) % 50 == 0


class Pixels(gym.Env[Array, int]):
    """Shows an image of Atari's size that begins with its state."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 255, _SHAPE, np.uint8)
        self.action_space = gym.spaces.Discrete(_ACTIONS)  # type: ignore[assignment]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, Any]:
        super().reset(seed=seed)
        self._state: Array = self.np_random.integers(1 << 62, size=1)
        return _images(self._state)[0], {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, Any]:
        self._state, reward, ended = _step(self._state, np.array([action]))
        return _images(self._state)[0], float(reward[0]), bool(ended[0]), False, {}


class Policy(torch.nn.Module):
    """Acts on a weighted sum of the state's bytes, and insists on its type of device."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.device_type = device_type
        self.weights = torch.nn.Parameter(torch.from_numpy(_WEIGHTS).float())

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if images.device.type != self.device_type:
            raise CheckError(f"The policy ran on {images.device}.")
        return (images.flatten(1)[:, :8].float() @ self.weights).long() % _ACTIONS


def verify(batch: Any, device: str) -> None:
    """Raise unless the batch is on that device, and its rows are right in every bit."""
    if (places := {str(leaf.device) for leaf in batch.values(True, True)}) != {device}:
        raise CheckError(f"A batch for {device} is on {' and '.join(sorted(places))}.")
    first_bytes = batch["observation"].flatten(1)[:, :8].cpu().numpy().copy()
    states, actions = first_bytes.view(np.int64)[:, 0], first_bytes @ _WEIGHTS % _ACTIONS
    following, rewards, ended = _step(states, actions)
    expected: dict[tuple[str, ...], Array] = {
        ("observation",): _images(states),
        ("action",): actions,
        ("next", "observation"): _images(following),
        ("next", "reward"): rewards,
        ("next", "terminated"): ended,
    }
    for key, values in expected.items():
        if batch[key].cpu().numpy().tobytes() != values.tobytes():
            raise CheckError(f"{key_name(key)} differs from what was written.")
