"""DQN on Taxi that only ever considers legal actions.

    python examples/masked_dqn.py

Taxi's info has an `action_mask`. The policy reads the one that came with its observation, random
steps obey it, and the next step's mask is stored for the target.
"""

import argparse
import copy
import statistics

import gymnasium as gym
import torch
from tensordict.nn import TensorDictModule
from torch import nn

import headrace as hr

ENV, GAMMA, BATCH_SIZE, TAU, EPSILON = "Taxi-v4", 0.95, 256, 0.05, 0.2


def legal(values, mask):
    return values.masked_fill(mask == 0, -torch.inf)


class MaskedEpsilonGreedy(nn.Module):
    def __init__(self, q):
        super().__init__()
        self.q = q

    def forward(self, observation, mask):
        values = self.q(observation)
        explore = torch.rand(len(values), 1) < EPSILON
        return legal(torch.where(explore, torch.rand_like(values), values), mask).argmax(-1)


@torch.no_grad()
def greedy_return(q, episodes=100):
    env, total = gym.make(ENV), 0.0
    best = q(torch.arange(env.observation_space.n))
    for seed in range(episodes):
        (seen, info), over = env.reset(seed=seed), False
        while not over:
            action = legal(best[seen], torch.as_tensor(info["action_mask"])).argmax()
            seen, reward, terminated, truncated, info = env.step(int(action))
            total, over = total + reward, terminated or truncated
    return total / episodes


def train(args):
    q = nn.Sequential(nn.Embedding(500, 64), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 6))
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), lr=2e-3, fused=True)
    reads = ["observation", ("info", "action_mask")]
    policy = TensorDictModule(MaskedEpsilonGreedy(q), reads, ["action"])

    with hr.sync.Pipeline(
        ENV,
        policy=policy,
        recording=hr.Recording(info_keys=["action_mask"]),
        buffer=hr.ReplayBuffer(200_000, min_size=1_000, samples_per_insert=16, seed=args.seed),
        rollout_length=16,
        random_steps=args.total_steps // 2,
        total_steps=args.total_steps,
        seed=args.seed,
        runtime=hr.Inline() if args.inline else hr.Ray(),
    ) as pipe:
        for update, batch in enumerate(pipe.batches(BATCH_SIZE, gamma=GAMMA), 1):
            with torch.no_grad():
                following = batch["next"]
                values = legal(target(following["observation"]), following["info", "action_mask"])
                goal = following["reward"] + batch["discount"] * values.amax(1, keepdim=True)
            value = q(batch["observation"]).gather(1, batch["action"].unsqueeze(1))
            optimizer.zero_grad()
            nn.functional.mse_loss(value, goal).backward()
            optimizer.step()
            with torch.no_grad():
                for old, new in zip(target.parameters(), q.parameters(), strict=True):
                    old.lerp_(new, TAU)
            if update % 16 == 0:
                pipe.update_policy(policy)
            if update % 500 == 0:
                report(pipe.stats())
        report(pipe.stats())
    print(f"greedy return {greedy_return(q):.2f}")


def report(stats):
    mean = statistics.fmean(stats.recent_returns[-20:] or [float("nan")])
    print(f"steps {stats.steps}  return {mean:.1f}  version {stats.policy_version}", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--total-steps", type=int, default=80_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inline", action="store_true", help="run the actors in this process")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    train(args)


if __name__ == "__main__":
    main()
