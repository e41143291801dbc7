"""Soft actor-critic that takes half of each batch from a dataset, after RLPD (Ball et al., 2023).

    pip install '.[datasets]' torchrl
    python examples/rlpd.py
    python examples/rlpd.py --dataset PATH    # a dataset of Pendulum that you have

Without a dataset, it first learns online alone, and exports that run's episodes. Then a new agent
learns with them. Both make as many updates for each step, and stop at the same return.
"""

import argparse
import tempfile

import gymnasium as gym
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

import headrace as hr

ENV, SOLVED = "Pendulum-v1", -250  # The mean return of 16 episodes without exploration.
BATCH_SIZE, UPDATES_PER_STEP, RANDOM_STEPS = 128, 2, 200


def make_agent():
    hidden = {"num_cells": [64, 64], "activation_class": nn.ReLU}
    gaussian = nn.Sequential(MLP(3, 2, **hidden), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(gaussian, in_keys=["observation"], out_keys=["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 2.0},
    )
    # Layer normalisation bounds the values of actions that the dataset never took.
    layers = MLP(4, 1, norm_class=nn.LayerNorm, norm_kwargs={"normalized_shape": 64}, **hidden)
    critic = ValueOperator(layers, in_keys=["observation", "action"])
    loss = SACLoss(actor, critic, alpha_init=0.2, target_entropy=-1, loss_function="l2")
    loss.make_value_estimator(gamma=0.98)
    return actor, loss


def learn(name, pipe, source, actor, loss):
    """Update on batches from `source`, until Pendulum is solved or the steps are spent."""
    targets = SoftUpdate(loss, tau=0.05)
    optimizer = torch.optim.Adam(loss.parameters(), lr=3e-3, fused=True)
    for updates, batch in enumerate(source.batches(BATCH_SIZE), start=1):
        optimizer.zero_grad()
        sum(loss(batch).select("loss_actor", "loss_qvalue", "loss_alpha").values()).backward()
        optimizer.step()
        targets.step()
        if updates % 10 == 0:
            pipe.update_policy(actor)
        if updates % 200 == 0 and report(name, pipe.stats(), actor) >= SOLVED:
            return
    report(name, pipe.stats(), actor)


@torch.no_grad()
def report(name, stats, actor):
    envs, mean = gym.make_vec(ENV, 16), 0.0
    seen, _ = envs.reset(seed=0)
    for _ in range(200):
        action = actor.get_dist(TensorDict(observation=seen)).deterministic_sample
        seen, rewards, *_ = envs.step(action.numpy())
        mean += rewards.mean()
    print(f"{name}: steps {stats.steps}  return {mean:.1f}  version {stats.policy_version}")
    return mean


def make_pipeline(args, actor, online_share):
    ratio = online_share * BATCH_SIZE * UPDATES_PER_STEP
    return hr.sync.Pipeline(
        ENV,
        policy=actor,
        buffer=hr.sync.ReplayBuffer(100_000, min_size=RANDOM_STEPS, samples_per_insert=ratio),
        num_collectors=1,
        envs_per_collector=1,
        rollout_length=25,
        random_steps=RANDOM_STEPS,
        total_steps=args.total_steps,
        seed=args.seed,
        runtime=hr.Inline() if args.inline else hr.Ray(),
    )


def online_alone(args, path):
    actor, loss = make_agent()
    with make_pipeline(args, actor, online_share=1.0) as pipe:
        learn("online alone", pipe, pipe, actor, loss)
        pipe.export(path, env=ENV)


def with_dataset(args, path):
    actor, loss = make_agent()
    # A buffer of its own keeps the dataset from eviction.
    prior = hr.sync.ReplayBuffer(1_000_000, seed=args.seed, runtime=hr.Inline())
    with prior, make_pipeline(args, actor, online_share=0.5) as pipe:
        prior.load(path)
        learn("with the dataset", pipe, hr.sync.mix({pipe: 0.5, prior: 0.5}), actor, loss)


def train(args):
    with tempfile.TemporaryDirectory() as folder:
        if args.dataset is None:
            online_alone(args, f"{folder}/pendulum-v0")
        with_dataset(args, args.dataset or f"{folder}/pendulum-v0")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dataset", help="anything that load() reads")
    parser.add_argument("--total-steps", type=int, default=5_000, help="of each run, at most")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inline", action="store_true", help="run the actors in this process")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    train(args)


if __name__ == "__main__":
    main()
