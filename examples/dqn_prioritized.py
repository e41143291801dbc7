"""Double DQN with prioritized replay and n-step returns.

    python examples/dqn_prioritized.py

The buffer works out the n-step reward, the discount and the importance weight of each row. A rate
limit keeps collection in step with learning.
"""

import argparse
import asyncio
import copy
import statistics

import gymnasium as gym
import torch
from torch import nn

import headrace as hr

GAMMA, N_STEP, BATCH_SIZE, TAU = 0.99, 8, 128, 0.05


class EpsilonGreedy(nn.Module):
    """Observations to actions. Epsilon is a buffer, so `update_policy` publishes it too."""

    def __init__(self, q: nn.Module):
        super().__init__()
        self.q = q
        self.register_buffer("epsilon", torch.tensor(1.0))

    def forward(self, observation):
        values = self.q(observation)
        best = values.argmax(-1)
        explore = torch.rand(len(best)) < self.epsilon
        return torch.where(explore, torch.randint_like(best, values.shape[-1]), best)


async def train(args):
    with gym.make(args.env) as env:
        inputs, actions = env.observation_space.shape[0], env.action_space.n
    q = nn.Sequential(
        nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, actions)
    )
    policy, target = EpsilonGreedy(q), copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), lr=1e-3, fused=True)

    buffer = hr.ReplayBuffer(
        100_000,
        sampler=hr.Prioritized(alpha=0.6, beta=0.4),
        min_size=1_000,
        samples_per_insert=8,
        seed=args.seed,
    )
    pipe = hr.Pipeline(
        args.env,
        policy=policy,
        buffer=buffer,
        envs_per_collector=4,
        rollout_length=64,
        total_steps=args.total_steps,
        seed=args.seed,
        runtime=hr.Inline() if args.inline else hr.Ray(),
    )
    async with pipe:
        updates = 0
        async for batch in pipe.batches(BATCH_SIZE, n_step=N_STEP, gamma=GAMMA):
            with torch.no_grad():
                following = batch["next", "observation"]
                future = target(following).gather(1, q(following).argmax(1, keepdim=True))
                goal = batch["next", "reward"] + batch["discount"] * future
            value = q(batch["observation"]).gather(1, batch["action"].unsqueeze(1))
            error = (value - goal).squeeze(1)
            loss = (batch["priority_weight"] * error.square()).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            await pipe.update_priority(batch["index"], error.detach().abs() + 1e-3)

            with torch.no_grad():
                for old, new in zip(target.parameters(), q.parameters(), strict=True):
                    old.lerp_(new, TAU)
            updates += 1
            if updates % 16 == 0:
                policy.epsilon.fill_(max(1 - updates / 1_500, 0.02))
                await pipe.update_policy(policy)
            if updates % 200 == 0:
                report(await pipe.stats())
        report(await pipe.stats())


def report(stats):
    mean = statistics.fmean(stats.recent_returns[-20:] or [float("nan")])
    print(f"steps {stats.steps}  return {mean:.1f}  version {stats.policy_version}", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--total-steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inline", action="store_true", help="run the actors in this process")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    asyncio.run(train(args))


if __name__ == "__main__":
    main()
