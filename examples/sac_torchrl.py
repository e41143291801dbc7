"""Soft actor-critic with TorchRL's loss, in an ordinary loop without `await`.

    pip install torchrl
    python examples/sac_torchrl.py

Batches have TorchRL's layout, so `SACLoss` takes them as they come.
"""

import argparse
import statistics

import gymnasium as gym
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

import headrace as hr

BATCH_SIZE, RANDOM_STEPS = 128, 1_000


def train(args):
    with gym.make(args.env) as env:
        inputs, space = env.observation_space.shape[0], env.action_space
    (size,) = space.shape
    hidden = {"num_cells": [64, 64], "activation_class": nn.ReLU}
    gaussian = nn.Sequential(MLP(inputs, 2 * size, **hidden), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(gaussian, in_keys=["observation"], out_keys=["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        # Headrace doesn't rescale actions, so the policy keeps to the env's bounds.
        distribution_kwargs={"low": torch.tensor(space.low), "high": torch.tensor(space.high)},
    )
    critic = ValueOperator(MLP(inputs + size, 1, **hidden), in_keys=["observation", "action"])
    loss = SACLoss(actor, critic, alpha_init=0.2, target_entropy=-size, loss_function="l2")
    loss.make_value_estimator(gamma=0.98)
    targets = SoftUpdate(loss, tau=0.02)
    optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3, fused=True)

    pipe = hr.sync.Pipeline(
        args.env,
        policy=actor,
        buffer=hr.sync.ReplayBuffer(
            100_000, min_size=RANDOM_STEPS, samples_per_insert=32, seed=args.seed
        ),
        envs_per_collector=2,
        rollout_length=25,
        random_steps=RANDOM_STEPS,
        total_steps=args.total_steps,
        seed=args.seed,
        runtime=hr.Inline() if args.inline else hr.Ray(),
    )
    with pipe:
        for updates, batch in enumerate(pipe.batches(BATCH_SIZE), start=1):
            losses = loss(batch)
            optimizer.zero_grad()
            (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
            optimizer.step()
            targets.step()
            if updates % 10 == 0:
                pipe.update_policy(actor)
            if updates % 200 == 0:
                report(pipe.stats())
        report(pipe.stats())


def report(stats):
    mean = statistics.fmean(stats.recent_returns[-20:] or [float("nan")])
    print(f"steps {stats.steps}  return {mean:.1f}  version {stats.policy_version}", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="Pendulum-v1")
    parser.add_argument("--total-steps", type=int, default=18_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inline", action="store_true", help="run the actors in this process")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    train(args)


if __name__ == "__main__":
    main()
