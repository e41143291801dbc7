"""On-policy rollouts from a simulator of tensors, beside a plain loop that keeps the same keys."""

import time
from collections.abc import Iterator
from contextlib import ExitStack

import gymnasium as gym
import numpy as np
import torch

import headrace as hr
from perf.benchmark import Measure, Plan, Row, Target, check

ENVS, LENGTH, WIDTH, JOINTS = 4096, 24, 48, 12  # As Isaac Lab's legged robots have.


class Simulator:
    """Cheap dynamics with same-step autoreset, and episodes of 200 steps that end in turns."""

    single_observation_space = gym.spaces.Box(-np.inf, np.inf, (WIDTH,))
    single_action_space = gym.spaces.Box(-1, 1, (JOINTS,))
    num_envs, device = ENVS, "cpu"
    autoreset_mode = gym.vector.AutoresetMode.SAME_STEP

    def reset(self, *, seed=None, options=None):
        self.state, self.time = torch.randn(ENVS, WIDTH), torch.arange(ENVS) % 200
        return self.state, {}

    def step(self, action):
        final = 0.9 * self.state + 0.1 * action.repeat(1, WIDTH // JOINTS)
        self.time += 1
        ended = self.time >= 200
        self.time[ended] = 0
        self.state = torch.where(ended[:, None], 1.0, final)
        return self.state, -final.square().mean(1), ended, ended & False, {"final_obs": final}


def _policy() -> torch.nn.Module:
    torch.manual_seed(0)
    layers = torch.nn.Linear(WIDTH, 64), torch.nn.Tanh(), torch.nn.Linear(64, JOINTS)
    return torch.nn.Sequential(*layers, torch.nn.Tanh())


def _timed(rollout) -> Measure:
    def measure(seconds: float) -> float:
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() - start < seconds:
            seen, following = rollout()
            count += 1
        elapsed = time.perf_counter() - start
        check(seen.shape == following.shape == (ENVS, LENGTH, WIDTH), "a rollout is incomplete")
        check(not torch.equal(seen, following), "the envs did not move")
        return elapsed / count

    for _ in range(4):  # Each side first touches the memory that it will go on using.
        rollout()
    return measure


def _plain(stack: ExitStack) -> Measure:
    env, policy = Simulator(), _policy()
    env.reset()
    seen, following = torch.zeros(2, LENGTH, ENVS, WIDTH)
    actions, rewards = torch.zeros(LENGTH, ENVS, JOINTS), torch.zeros(LENGTH, ENVS)
    terminated, truncated, done, is_init = torch.zeros(4, LENGTH, ENVS, dtype=torch.bool)
    ids, versions = torch.zeros(2, LENGTH, ENVS, dtype=torch.int64)

    @torch.no_grad()
    def rollout():
        for t in range(LENGTH):
            seen[t], is_init[t], versions[t] = env.state, done[t - 1], 0
            ids[t] = ids[t - 1] + ENVS * is_init[t]
            actions[t] = action = policy(env.state)
            state, rewards[t], terminated[t], truncated[t], info = env.step(action)
            done[t] = terminated[t] | truncated[t]
            torch.where(done[t, :, None], info["final_obs"], state, out=following[t])
        return seen.transpose(0, 1), following.transpose(0, 1)

    return _timed(rollout)


def _headrace(stack: ExitStack) -> Measure:
    policy = _policy()
    options = {"num_collectors": 1, "rollout_length": LENGTH, "max_policy_lag": 0}
    pipe = stack.enter_context(hr.sync.Pipeline(Simulator, policy=policy, **options))
    rollouts = pipe.rollouts()
    next(rollouts)

    def rollout():
        pipe.update_policy(policy)
        rows = next(rollouts)
        return rows["observation"], rows["next", "observation"]

    return _timed(rollout)


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    yield Row(
        "tensors-on-policy",
        "An on-policy rollout of 4,096 tensor envs",
        {"plain": _plain, "headrace": _headrace},
        [Target("cost", "plain", 1.3, 1.05)],
        stretch=4,
    )
