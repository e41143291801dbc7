"""Hindsight experience replay (Andrychowicz et al., 2017) with DQN, on flipping bits.

    python examples/hindsight_bits.py
    python examples/hindsight_bits.py --share 0    # plain replay

The agent has as many flips as there are bits to turn one random string into another. It almost
never gets there by chance, so it learns from the strings that it did reach, as if it had meant to.
"""

import argparse
import copy
import statistics

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torch import nn

import headrace as hr

GAMMA, TAU, BATCH_SIZE = 0.9, 0.05, 256
GOALS = [("observation", "achieved_goal"), ("observation", "desired_goal")]


def compute_reward(achieved, desired, info):
    return (achieved == desired).all(-1) - 1.0


def compute_terminated(achieved, desired, info):
    return (achieved == desired).all(-1)


class BitFlip(gym.Env):
    def __init__(self, bits):
        string = gym.spaces.MultiBinary(bits)
        self.observation_space = gym.spaces.Dict(achieved_goal=string, desired_goal=string)
        self.action_space = gym.spaces.Discrete(bits)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.action_space.n), dtype="i1")
        self.flips = 0
        return self.observe(), {}

    def step(self, action):
        self.bits[action] ^= 1
        self.flips += 1
        reward = compute_reward(self.bits, self.goal, {})
        return self.observe(), reward, reward == 0, self.flips == len(self.bits), {}

    def observe(self):
        return {"achieved_goal": np.copy(self.bits), "desired_goal": self.goal}


class Q(nn.Module):
    def __init__(self, bits):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2 * bits, 256), nn.ReLU(), nn.Linear(256, bits))
        self.register_buffer("epsilon", torch.tensor(1.0))

    def values(self, achieved_goal, desired_goal):
        return self.layers(2.0 * torch.cat([achieved_goal, desired_goal], dim=-1) - 1)

    def forward(self, achieved_goal, desired_goal):
        values = self.values(achieved_goal, desired_goal)
        best = values.argmax(-1)
        explore = torch.rand(len(best)) < self.epsilon
        return torch.where(explore, torch.randint_like(best, values.shape[-1]), best)


def train(args):
    q = Q(args.bits)
    policy, target = TensorDictModule(q, in_keys=GOALS, out_keys=["action"]), copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), lr=2e-3, fused=True)

    pipe = hr.sync.Pipeline(
        lambda: BitFlip(args.bits),
        policy=policy,
        buffer=hr.sync.ReplayBuffer(100_000, min_size=1_000, samples_per_insert=16, seed=args.seed),
        envs_per_collector=8,
        rollout_length=16,
        total_steps=args.total_steps,
        seed=args.seed,
        runtime=hr.Inline() if args.inline else hr.Ray(),
    )
    hindsight = hr.Hindsight(compute_reward, compute_terminated, share=args.share)
    with pipe:
        for updates, batch in enumerate(pipe.batches(BATCH_SIZE, future=hindsight), start=1):
            with torch.no_grad():
                future = target.values(**batch["next", "observation"]).amax(1, keepdim=True)
                goal = batch["next", "reward"] + GAMMA * future * ~batch["next", "terminated"]
            value = q.values(**batch["observation"]).gather(1, batch["action"].unsqueeze(1))
            optimizer.zero_grad()
            (value - goal).square().mean().backward()
            optimizer.step()

            with torch.no_grad():
                for old, new in zip(target.parameters(), q.parameters(), strict=True):
                    old.lerp_(new, TAU)
            if updates % 8 == 0:
                q.epsilon.fill_(max(1 - updates / 500, 0.02))
                pipe.update_policy(policy)
            if updates % 100 == 0:
                report(pipe.stats(), args.bits)
        report(pipe.stats(), args.bits)


def report(stats, bits):
    success = statistics.fmean([total > -bits for total in stats.recent_returns] or [0])
    print(f"steps {stats.steps}  success {success:.2f}  version {stats.policy_version}", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bits", type=int, default=10)
    parser.add_argument("--share", type=float, default=0.8, help="of the rows that are relabelled")
    parser.add_argument("--total-steps", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inline", action="store_true", help="run the actors in this process")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    train(args)


if __name__ == "__main__":
    main()
