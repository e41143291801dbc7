"""Proximal policy optimisation (Schulman et al., 2017), strictly on-policy.

    python examples/ppo.py

There is no buffer. With `max_policy_lag=0` the collectors give one rollout together, then wait for
new weights.
"""

import argparse
import asyncio
import statistics

import gymnasium as gym
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.distributions import Categorical

import headrace as hr

GAMMA, LAMBDA, CLIP, EPOCHS, BATCH_SIZE = 0.99, 0.95, 0.2, 8, 256


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Actor(nn.Module):
    def __init__(self, inputs, actions):
        super().__init__()
        self.logits = mlp(inputs, actions)

    def forward(self, observation):
        distribution = Categorical(logits=self.logits(observation))
        action = distribution.sample()
        return action, distribution.log_prob(action)


@torch.no_grad()
def add_advantages(rollout, critic):
    """Generalised advantage estimation over `[envs, time]`.

    A step's next observation is the true one at an episode's end too, so a time limit bootstraps.
    """
    value, following = critic(rollout["observation"]), critic(rollout["next", "observation"])
    delta = rollout["next", "reward"] + GAMMA * following * ~rollout["next", "terminated"] - value
    carry = GAMMA * LAMBDA * ~rollout["next", "done"]
    advantage = delta.clone()
    for time in reversed(range(rollout.shape[1] - 1)):
        advantage[:, time] += carry[:, time] * advantage[:, time + 1]
    rollout["value_target"] = advantage + value
    rollout["advantage"] = ((advantage - advantage.mean()) / (advantage.std() + 1e-8)).squeeze(-1)


async def train(args):
    with gym.make(args.env) as env:
        inputs, actions = env.observation_space.shape[0], env.action_space.n
    actor, critic = Actor(inputs, actions), mlp(inputs, 1)
    # A TensorDictModule's other outputs are stored with each step.
    policy = TensorDictModule(actor, in_keys=["observation"], out_keys=["action", "log_prob"])
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3, fused=True)

    pipe = hr.Pipeline(
        args.env,
        policy=policy,
        envs_per_collector=8,
        rollout_length=128,
        max_policy_lag=0,
        total_steps=args.total_steps,
        seed=args.seed,
        runtime=hr.Inline() if args.inline else hr.Ray(),
    )
    async with pipe:
        async for rollout in pipe.rollouts():
            add_advantages(rollout, critic)
            rows = rollout.reshape(-1)
            for _ in range(EPOCHS):
                for batch in rows[torch.randperm(len(rows))].split(BATCH_SIZE):
                    distribution = Categorical(logits=actor.logits(batch["observation"]))
                    ratio = (distribution.log_prob(batch["action"]) - batch["log_prob"]).exp()
                    clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
                    gain = torch.min(ratio * batch["advantage"], clipped * batch["advantage"])
                    error = critic(batch["observation"]) - batch["value_target"]
                    optimizer.zero_grad()
                    (error.square().mean() - gain.mean()).backward()
                    optimizer.step()
            await pipe.update_policy(policy)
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
