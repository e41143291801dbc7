"""The envs and policies that collectors run. Every contender gets the same weights."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

ROLLOUT = 64


class MLP(nn.Module):
    """Two hidden tanh layers. It acts greedily, or through a tanh if actions are continuous."""

    def __init__(self, inputs: int, outputs: int, discrete: bool, width: int = 64) -> None:
        super().__init__()
        self.discrete = discrete
        self.layers = nn.Sequential(
            nn.Linear(inputs, width),
            nn.Tanh(),
            nn.Linear(width, width),
            nn.Tanh(),
            nn.Linear(width, outputs),
        )

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        output = self.layers(observation.float())
        return output.argmax(-1) if self.discrete else output.tanh()


class DQN(nn.Module):
    """The convolutional net of the DQN paper, acting greedily."""

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(4, 32, 8, stride=4),
            nn.ReLU(),
            nn.Conv2d(32, 64, 4, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3),
            nn.ReLU(),
            nn.Flatten(-3),
            nn.Linear(3136, 512),
            nn.ReLU(),
            nn.Linear(512, actions),
        )

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        return self.layers(observation / 255).argmax(-1)


def half_cheetah() -> gym.Env:
    import mujoco

    # Each env would otherwise print a deprecation notice, and log it to a file in this folder.
    mujoco.set_mju_user_warning(lambda message: None)
    return gym.make("HalfCheetah-v5")


def pong() -> gym.Env:
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gym.wrappers.AtariPreprocessing(gym.make("ALE/Pong-v5", frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)


def envpool_pong(context: Any = None) -> Any:
    import envpool

    seed = context.seed if context else 0
    return envpool.make_gymnasium("Pong-v5", num_envs=16, num_threads=1, seed=seed)


def ale_pong() -> gym.vector.VectorEnv:
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return gym.make_vec("ALE/Pong-v5", 16, num_threads=1, use_fire_reset=False)


class Waiting:
    """Waits 5 ms a step, and one time in ten 155 ms, as an env behind a network may."""

    observation_space, action_space = gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(2)

    async def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.steps = 0
        return self.random.random(4, np.float32), {}

    async def step(self, action: int) -> tuple:
        await asyncio.sleep(0.155 if self.random.random() < 0.1 else 0.005)
        self.steps += 1
        return self.random.random(4, np.float32), 1.0, False, self.steps == 200, {}


@dataclass(frozen=True)
class Task:
    """What the collectors do.

    Attributes:
        make_env: Makes one env, or if `native` a vector env of all of a collector's.
        envs: Envs a collector.
        row_bytes: About what a stored step takes.
    """

    make_env: Callable[[], gym.Env | gym.vector.VectorEnv]
    make_net: Callable[[], nn.Module]
    envs: int = 16
    collectors: int = 2
    capacity: int = 1_000_000
    row_bytes: int = 200
    native: bool = False

    @property
    def period(self) -> int:
        """Steps in one rollout from every collector."""
        return self.collectors * self.envs * ROLLOUT

    def policy(self) -> nn.Module:
        torch.manual_seed(0)
        return self.make_net().eval()


CARTPOLE = Task(partial(gym.make, "CartPole-v1"), partial(MLP, 4, 2, True))
CHEETAH = Task(half_cheetah, partial(MLP, 17, 6, False), row_bytes=400)
PONG = Task(pong, partial(DQN, 6), capacity=20_000, row_bytes=57_000)
WAITING = Task(Waiting, CARTPOLE.make_net, envs=64, collectors=1)
ENVPOOL_PONG = replace(PONG, make_env=envpool_pong, native=True)
ALE_PONG = replace(PONG, make_env=ale_pong, native=True)
NATIVE_CARTPOLE = Task(
    partial(gym.make_vec, "CartPole-v1", 1024, vectorization_mode="vector_entry_point"),
    CARTPOLE.make_net,
    envs=1024,
    native=True,
)
