"""An env of each kind that Headrace adapts, all counting as `Counter` does.

Each observes (name, episode, step), pays the step's number, and ends after 3 steps. It has the
attribute `level`, and notes in `actions` and `options` what it was last given.
"""

import asyncio
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from pettingzoo import AECEnv, ParallelEnv
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, SerialEnv

from tests.envs import Counter

SEEN, CHOICE = Counter.observation_space, Counter.action_space


class Steerable:
    level, options, actions = 0, None, None
    breaks = None  # A function that may raise, for a test of restarts.

    def scaled(self, by, plus=0):
        return self.level * by + plus

    def took(self, actions):
        self.actions = actions
        if self.breaks:
            self.breaks()


class Single(Steerable, Counter):
    def reset(self, *, seed=None, options=None):
        self.options = options
        return super().reset(seed=seed)[0], {"time": 0}

    def step(self, action):
        self.took(action)
        return super().step(action)


class Awaited(Single):
    """Each call waits for some turns of the loop, more or fewer by the env's name."""

    async def pause(self):
        for _ in range((self.name + self.time) % 3 * 4):
            await asyncio.sleep(0)

    async def reset(self, *, seed=None, options=None):
        await self.pause()
        return super().reset(seed=seed, options=options)

    async def step(self, action):
        await self.pause()
        return super().step(action)


class Simulator(Steerable):
    """As Isaac Lab's: no VectorEnv, tensors, one set of buffers, and resets within a step."""

    single_observation_space, single_action_space = SEEN, CHOICE
    num_envs, device = 2, "cpu"

    def __init__(self, final="final_obs", mode=AutoresetMode.SAME_STEP, lengths=(3, 3)):
        self.final, self.lengths = final, torch.tensor(lengths)
        self.metadata = {"autoreset_mode": mode} if mode else {}
        self.seen, self.extras = torch.zeros(2, 3, dtype=torch.int64), {}

    def reset(self, *, seed=None, options=None):
        self.options = options
        self.seen.zero_()[:, 0] = seed + torch.arange(2)
        return self.seen, {"time": self.seen[:, 2]}

    def step(self, actions):
        assert isinstance(actions, torch.Tensor)
        self.took(actions)
        self.seen[:, 2] += 1
        reward, done = self.seen[:, 2].float(), self.seen[:, 2] == self.lengths
        if done.any():
            self.extras["final_info"] = {"time": self.seen[:, 2].clone()}
            self.extras |= {self.final: self.seen.clone()} if self.final else {}
        self.seen[done, 1] += 1
        self.seen[done, 2] = 0
        self.extras["time"] = self.seen[:, 2]
        return self.seen, reward, done, torch.zeros(2, dtype=torch.bool), self.extras


class Torch(Steerable, EnvBase):
    """A TorchRL env that gives out the same tensor every time."""

    def __init__(self, batch_size=()):
        super().__init__(batch_size=batch_size)
        shape = self.batch_size
        seen = Unbounded((*shape, 3), dtype=torch.int64)
        self.observation_spec = Composite(observation=seen, shape=shape)
        self.action_spec, self.reward_spec = Categorical(2, shape), Unbounded((*shape, 1))
        self.seen = seen.zero()
        self.seen[..., 1] = -1

    def _set_seed(self, seed):
        self.seen[..., 0] = seed + torch.arange(self.batch_size.numel()).reshape(self.batch_size)

    def _reset(self, data, options=None):
        self.options = options
        chosen = data["_reset"][..., 0] if data is not None and "_reset" in data else True
        chosen = torch.as_tensor(chosen).expand(self.batch_size)
        self.seen[..., 1] += chosen
        self.seen[..., 2] *= ~chosen
        return TensorDict(observation=self.seen, batch_size=self.batch_size)

    def _step(self, data):
        self.took(data["action"])
        self.seen[..., 2] += 1
        time = self.seen[..., 2:]
        results = {"observation": self.seen, "reward": time.float(), "done": time == 3}
        return TensorDict(results, self.batch_size)


class Zoo(Steerable):
    name, episode = 0, -1

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return CHOICE

    def begin(self, seed, options):
        self.name, self.episode = self.name if seed is None else seed, self.episode + 1
        self.agents, self.options = list(self.possible_agents), options
        self.times = dict.fromkeys(self.agents, 0)

    def observe(self, agent):
        name = 4 * self.name + self.possible_agents.index(agent)
        return np.array([name, self.episode, self.times[agent]])


class Joint(Zoo, ParallelEnv):
    """Each agent leaves after its number of steps."""

    def __init__(self, lives=None):
        self.lives = lives or {"agent_0": 3, "agent_1": 1}
        self.possible_agents = list(self.lives)

    def reset(self, seed=None, options=None):
        self.begin(seed, options)
        return {a: self.observe(a) for a in self.agents}, {a: {"time": 0} for a in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.took(actions)
        times = {agent: self.times[agent] + 1 for agent in actions}
        self.times |= times
        over = {agent: time == self.lives[agent] for agent, time in times.items()}
        self.agents = [agent for agent in actions if not over[agent]]
        seen, info = {a: self.observe(a) for a in times}, {a: {"time": t} for a, t in times.items()}
        return seen, times, over, dict.fromkeys(times, False), info


class Turns(Zoo, AECEnv):
    """Each player leaves after its number of moves, and counts its own."""

    def __init__(self, lives=(3, 3)):
        self.possible_agents = [f"player_{n}" for n in range(len(lives))]
        self.lives = dict(zip(self.possible_agents, lives, strict=True))

    def reset(self, seed=None, options=None):
        self.begin(seed, options)
        self.agent_selection = self.agents[0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {"time": 0} for agent in self.agents}

    def step(self, action):
        agent = self.agent_selection
        following = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        if self.terminations[agent]:
            self._was_dead_step(action)
        else:
            self.took(action)
            self.times[agent] += 1
            self._cumulative_rewards[agent] = self.infos[agent]["time"] = self.times[agent]
            self.terminations[agent] = self.times[agent] == self.lives[agent]
        self.agent_selection = following


def vector(mode, make=Single):
    return gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([make] * 2, autoreset_mode=mode))


@dataclass
class Kind:
    """`around` builds the env from a factory of `base`. `group` holds the agents' keys."""

    base: Any
    around: Any = None
    group: tuple = ()
    has_info: bool = True

    def make(self, **attributes):
        def inner():
            env = self.base()
            vars(env).update(attributes)
            return env

        return self.around(inner) if self.around else inner()

    def counters(self, batch):
        """The batch with the keys of one that counts to 3, at the root."""
        if not self.group:
            return batch
        rows = batch.clone()
        for at in ((), ("next",)):
            for key, value in batch[*at, *self.group].items(True, True):
                rows[*at, key] = value.select(batch.ndim, 0)
        return rows


KINDS = {
    "single": Kind(Single),
    "async": Kind(Awaited),
    "sync": Kind(Single, lambda make: gym.vector.SyncVectorEnv([make] * 2)),
    "next step": Kind(Single, lambda make: vector(AutoresetMode.NEXT_STEP, make)),
    "same step": Kind(Single, lambda make: vector(AutoresetMode.SAME_STEP, make)),
    "disabled": Kind(Single, lambda make: vector(AutoresetMode.DISABLED, make)),
    "simulator": Kind(Simulator),
    "torchrl": Kind(Torch, has_info=False),
    "torchrl batch": Kind(lambda: Torch((2,)), has_info=False),
    "torchrl serial": Kind(Torch, lambda make: SerialEnv(2, make), has_info=False),
    "parallel": Kind(Joint, group=("agent",)),
    "turn-based": Kind(Turns),
}
