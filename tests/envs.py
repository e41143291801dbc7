"""Envs whose observations say where they came from, so that any row can be checked."""

import gymnasium as gym
import numpy as np
import torch


class Counter(gym.Env):
    """Observes (env, episode, step), and rewards the step's number. Its name is its first seed.

    An episode terminates, or is truncated, after `length` steps.
    """

    observation_space = gym.spaces.Box(0, 2**40, (3,), np.int64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=3, truncate=False):
        self.length, self.truncate = length, truncate
        self.name, self.episode, self.time = 0, -1, 0

    def observe(self):
        return np.array([self.name, self.episode, self.time])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.name = self.name if seed is None else seed
        self.episode, self.time = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        info = {"time": self.time}
        return self.observe(), self.time, over and not self.truncate, over and self.truncate, info


def assert_transitions(batch, length):
    """Each row is one real step of a Counter with episodes of `length`."""
    seen, following = batch["observation"], batch["next", "observation"]
    assert torch.equal(following, seen + torch.tensor([0, 0, 1]))
    assert torch.equal(batch["next", "reward"][..., 0], following[..., 2].float())
    assert torch.equal(batch["next", "done"][..., 0], following[..., 2] == length)
    assert torch.equal(batch["is_init"][..., 0], seen[..., 2] == 0)


def assert_consecutive(sequences):
    """Each sequence is consecutive steps of one episode of one Counter."""
    assert torch.equal(sequences["observation"][:, 1:], sequences["next", "observation"][:, :-1])
