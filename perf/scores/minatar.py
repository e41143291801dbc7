"""MinAtar's Breakout, with its paper's network. MinAtar is under the GPL, so only this uses it."""

from typing import Any

import gymnasium as gym
import torch
from torch import nn


def make_env() -> gym.Env[Any, Any]:
    from minatar.gym import register_envs

    if "MinAtar/Breakout-v0" not in gym.registry:
        register_envs()
    return gym.make("MinAtar/Breakout-v0")


class GridFeatures(nn.Conv2d):
    """16 filters of 3 by 3 over a `[10, 10, channels]` grid of flags."""

    width = 16 * 8 * 8

    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__(space.shape[-1], 16, 3)

    def forward(self, grids: torch.Tensor) -> torch.Tensor:
        return super().forward(grids.float().movedim(-1, 1)).relu().flatten(1)


def make_network(observation_space: gym.spaces.Box, action_space: gym.spaces.Discrete) -> nn.Module:
    layers = nn.Linear(GridFeatures.width, 128), nn.ReLU(), nn.Linear(128, action_space.n)
    return nn.Sequential(GridFeatures(observation_space), *layers)
