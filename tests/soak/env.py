"""The soak's env. It imports no PyTorch, which would triple the time of a collector's restart."""

import os

import gymnasium as gym
import numpy as np

EPISODE = 20
PIDS = 1 << 22  # Linux's highest limit.
LEARNER_NAMES = 1 << 60  # A learner writes as an env with a name that no real one can have.
STAMPS = {"wide": np.zeros(16, np.int64), "narrow": np.zeros(1, np.int64)}  # For `update`.


class Signed(gym.Env):
    """As `tests.envs.Counter`, but its name ends in the pid of its collector."""

    observation_space = gym.spaces.Box(0, 2**62, (3,), np.int64)
    action_space = gym.spaces.Discrete(2)
    episode = -1

    def observe(self):
        return np.array([self.name, self.episode, self.time])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.episode < 0:
            self.name = int(self.np_random.integers(LEARNER_NAMES // PIDS)) * PIDS + os.getpid()
        self.episode, self.time = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), self.time, self.time == EPISODE, False, STAMPS
