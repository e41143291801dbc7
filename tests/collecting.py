"""Short ways to run small pipelines, and policies whose actions can be checked."""

import gymnasium as gym
import pytest
import torch
from tensordict.nn import TensorDictModule

import headrace as hr
from tests.envs import Counter

both_inferences = pytest.mark.parametrize(
    "inference", ["local", hr.Central(overlap=True)], ids=["local", "central"]
)


def small(env=Counter, **options):
    """A pipeline in this process, of 2 collectors with 2 envs, and rollouts of 8 steps."""
    defaults = {"envs_per_collector": 2, "rollout_length": 8, "runtime": hr.Inline()}
    return hr.Pipeline(env, **defaults | options)


async def collect(env=Counter, rounds=1, **options):
    """The first on-policy rollouts of a pipeline, joined in time: `[envs, time]`."""
    async with small(env, max_policy_lag=0, **options) as pipe:
        stream, taken = pipe.rollouts(), []
        for _ in range(rounds):
            taken.append(await anext(stream))
            await pipe.update_policy({})
    return torch.cat(taken, 1)


async def stored(pipe):
    """Every row of a finished pipeline whose buffer samples without replacement."""
    await pipe.join()
    return await pipe.sample((await pipe.stats()).buffer.size)


def listing_buffer(**options):
    return hr.ReplayBuffer(4096, sampler=hr.WithoutReplacement(), **options)


def parity(observation):
    """For a Counter: the action is 1 at odd steps."""
    return observation[:, 2] % 2


class Stamp(torch.nn.Module):
    """Always acts 0, and reports the least and the largest of each of its two weights."""

    def __init__(self, size=4):
        super().__init__()
        self.first = torch.nn.Parameter(torch.zeros(size))
        self.register_buffer("second", torch.zeros(size))

    def forward(self, observation):
        seen = torch.stack([*self.first.aminmax(), *self.second.aminmax()])
        count = len(observation)
        return torch.zeros(count, dtype=torch.int64), seen.expand(count, 4)


def stamping(size=4):
    return TensorDictModule(Stamp(size), ["observation"], ["action", "stamp"])


def stamps(value, size=4):
    """Weights for `stamping` that are `value` throughout."""
    return {f"module.{name}": torch.full((size,), float(value)) for name in ("first", "second")}


class Scripted(gym.Env):
    """Observes `observe(step)` and rewards `reward(step)`. It checks the actions it gets."""

    def __init__(self, observations, observe, actions=None, reward=float):
        self.observation_space = observations
        self.action_space = gym.spaces.Discrete(2) if actions is None else actions
        self.observe, self.reward = observe, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(0), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        return self.observe(self.time), self.reward(self.time), self.time == 3, False, {}
