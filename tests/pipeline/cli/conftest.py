import sys
from typing import NamedTuple

import pytest
import torch

from headrace.cli import main

USER_MODULE = """
import os

import gymnasium as gym
import numpy as np
import torch
from torch import nn

class Echo(gym.Env):
    '''Pays 1 for repeating the observation, ten times an episode.'''
    observation_space = gym.spaces.Discrete(2)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.shown = 0, int(self.np_random.integers(2))
        return self.shown, {}

    def step(self, action):
        reward = float(action == self.shown)
        self.time, self.shown = self.time + 1, int(self.np_random.integers(2))
        return self.shown, reward, self.time == 10, False, {}

class Pairs(Echo):
    action_space = gym.spaces.MultiDiscrete([2, 2])

    def step(self, action):
        return super().step(action[0])

class Motor(Echo):
    def __init__(self, low, high):
        self.action_space = gym.spaces.Box(low, high, (1,))

    def step(self, action):
        with open("actions", "a") as file:
            print(action[0], file=file)
        return super().step(action[0])

class Masked(Echo):
    action_space = gym.spaces.Discrete(3)

    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": np.int8([1, 1, 0])}

    def step(self, action):
        assert action != 2
        return *super().step(action)[:4], {"action_mask": np.int8([1, 1, 0])}

class AsyncMasked(Masked):
    async def reset(self, **options):
        return super().reset(**options)

    async def step(self, action):
        return super().step(action)

def masked_in_turns():
    from pettingzoo.utils import BaseWrapper

    class MaskInInfo(BaseWrapper):
        def observation_space(self, agent):
            return self.env.observation_space(agent)["observation"]

        def last(self):
            seen, *outcome, _ = self.env.last()
            self.legal = seen["action_mask"]
            return seen["observation"], *outcome, {"action_mask": self.legal}

        def step(self, action):
            assert action is None or self.legal[action]
            super().step(action)

    return MaskInInfo(tictactoe())

class Long(Echo):
    def step(self, action):
        return super().step(action)[0], 1.0, False, self.time == 10_050, {}

class Walkers:
    num_envs, device = 4, "cpu"
    single_observation_space = single_action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        self.time = torch.zeros(4, 2)
        return self.time, {}

    def step(self, actions):
        self.time = (self.time + 0.25) % 1
        ended = self.time[:, 0] == 0
        return self.time, torch.ones(4), ended, ended & False, {}

def pool(context):
    import envpool
    return envpool.make_gymnasium("CartPole-v1", num_envs=2, num_threads=1, seed=context.seed)

def torchrl_env(categorical=True):
    from torchrl.envs import GymEnv
    return GymEnv("CartPole-v1", categorical_action_encoding=categorical)

def tictactoe():
    import pettingzoo
    return pettingzoo.make("aec", "classic/tictactoe-v3")

class Table(nn.Embedding):
    pass

class Breaks(Echo):
    def step(self, action):
        raise RuntimeError("the motor burned out")

class BreaksOnClose(Breaks):
    def close(self):
        if hasattr(self, "time"):
            raise RuntimeError("the brake is stuck")

def make_env():
    print("made an env")
    return Echo()

def moves_away():
    os.chdir(os.path.join(os.path.dirname(__file__), "assets"))
    return Echo()

def make_network(observation_space, action_space):
    return Table(observation_space.n, action_space.n)

def raises():
    raise RuntimeError("no licence [bold]for[/bold] the simulator")

def gives_a_number():
    return 3
"""


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current folder, holding a user's module named `lab`."""
    (tmp_path / "lab.py").write_text(USER_MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("lab", None)


@pytest.fixture
def headrace(project, capfd):
    """Run a command line in this process."""

    def run(command, *more):
        return Outcome(main([*command.split(), *more]), *capfd.readouterr())

    threads = torch.get_num_threads()
    with torch.random.fork_rng():
        yield run
    torch.set_num_threads(threads)
