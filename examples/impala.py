"""An actor-critic with V-trace that learns from a queue, after IMPALA (Espeholt et al., 2018).

    python examples/impala.py

With `hr.Fifo()` each step is learned from once, oldest first. The collectors don't wait for new
weights, so the queue's capacity bounds how stale its steps are, and V-trace corrects for the rest.
"""

import argparse
import statistics

import gymnasium as gym
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.distributions import Categorical

import headrace as hr

GAMMA, ENTROPY, BATCH_SIZE, LENGTH = 0.99, 0.003, 8, 32


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


class Behaviour(nn.Module):
    """Gives an action and how likely it was, which is stored with the step."""

    def __init__(self, logits):
        super().__init__()
        self.logits = logits

    def forward(self, observation):
        choice = Categorical(logits=self.logits(observation))
        return (action := choice.sample()), choice.log_prob(action)


@torch.no_grad()
def v_trace(batch, log_prob, value, following):
    """Value targets and advantages, `[batch, time]`, with both ratios clipped at 1."""
    ratio = (log_prob - batch["log_prob"]).exp().clamp(max=1) * batch["collector", "mask"]
    reward = (1 - GAMMA) * batch["next", "reward"][..., 0]  # So that values stay below 1.
    delta = reward + GAMMA * following * ~batch["next", "terminated"][..., 0] - value
    carry = GAMMA * ~batch["next", "done"][..., 0]  # A sequence may cross into the next episode.
    advantage = ratio * delta
    for time in reversed(range(LENGTH - 1)):
        advantage[:, time] += ratio[:, time] * carry[:, time] * advantage[:, time + 1]
    return value + advantage, advantage


def train(args):
    with gym.make(args.env) as env:
        inputs, actions = env.observation_space.shape[0], env.action_space.n
    logits, critic = mlp(inputs, actions), mlp(inputs, 1)
    policy = TensorDictModule(
        Behaviour(logits), in_keys=["observation"], out_keys=["action", "log_prob"]
    )
    optimizer = torch.optim.Adam([*logits.parameters(), *critic.parameters()], fused=True)
    length = args.total_steps // (BATCH_SIZE * LENGTH)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=length)

    pipe = hr.sync.Pipeline(
        args.env,
        policy=policy,
        buffer=hr.sync.ReplayBuffer(2 * BATCH_SIZE * LENGTH, sampler=hr.Fifo()),
        envs_per_collector=BATCH_SIZE,
        rollout_length=LENGTH,
        total_steps=args.total_steps,
        seed=args.seed,
        runtime=hr.Inline() if args.inline else hr.Ray(),
    )
    with pipe:
        batches = pipe.batches(BATCH_SIZE, sequence_length=LENGTH, boundary="cross")
        for updates, batch in enumerate(batches, start=1):
            choice = Categorical(logits=logits(batch["observation"]))
            log_prob, value = choice.log_prob(batch["action"]), critic(batch["observation"])[..., 0]
            following = critic(batch["next", "observation"])[..., 0]
            goal, advantage = v_trace(batch, log_prob, value, following)
            gain = log_prob * advantage / (1 - GAMMA) + ENTROPY * choice.entropy()
            loss = ((value - goal).square() - gain)[batch["collector", "mask"]].mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            pipe.update_policy(policy)
            if updates % 50 == 0:
                report(pipe.stats())
        report(pipe.stats())


def report(stats):
    mean = statistics.fmean(stats.recent_returns[-20:] or [float("nan")])
    print(f"steps {stats.steps}  return {mean:.1f}  version {stats.policy_version}", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--total-steps", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inline", action="store_true", help="run the actors in this process")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    train(args)


if __name__ == "__main__":
    main()
