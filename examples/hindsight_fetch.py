"""Soft actor-critic with hindsight, which moves a robot's gripper to a goal from sparse rewards.

    pip install gymnasium-robotics 'mujoco<3.12' torchrl
    python examples/hindsight_fetch.py

The env's own `compute_reward` scores the goals that the buffer puts in place of the real ones.
"""

import argparse
import statistics

import gymnasium as gym
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal
from torchrl.objectives import SACLoss, SoftUpdate

import headrace as hr

ENV, HORIZON = "gymnasium_robotics:FetchReach-v4", 50
BATCH_SIZE, RANDOM_STEPS = 256, 1_000
SEEN = [("observation", name) for name in ("observation", "achieved_goal", "desired_goal")]


class Network(nn.Module):
    """Sees the way to the goal, in tenths of a metre, and the gripper's speed."""

    def __init__(self, actions, outputs):
        super().__init__()
        self.layers = MLP(6 + actions, outputs, num_cells=[64, 64], activation_class=nn.ReLU)

    def forward(self, observation, achieved_goal, desired_goal, *action):
        return self.layers(10 * (desired_goal - achieved_goal), 10 * observation[..., 5:8], *action)


def train(args):
    env = gym.make(ENV)
    (size,) = env.action_space.shape
    actor = ProbabilisticActor(
        TensorDictSequential(
            TensorDictModule(Network(0, 2 * size), in_keys=SEEN, out_keys=["_both"]),
            TensorDictModule(NormalParamExtractor(), in_keys=["_both"], out_keys=["loc", "scale"]),
        ),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
    )
    critic = TensorDictModule(
        Network(size, 1), in_keys=[*SEEN, "action"], out_keys=["state_action_value"]
    )
    loss = SACLoss(actor, critic, alpha_init=0.05, target_entropy=-size, loss_function="l2")
    loss.make_value_estimator(gamma=0.9)
    targets = SoftUpdate(loss, tau=0.05)
    optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3, fused=True)

    pipe = hr.sync.Pipeline(
        ENV,
        policy=actor,
        buffer=hr.sync.ReplayBuffer(
            100_000, min_size=RANDOM_STEPS, samples_per_insert=64, seed=args.seed
        ),
        envs_per_collector=1,
        rollout_length=HORIZON,
        random_steps=RANDOM_STEPS,
        total_steps=args.total_steps,
        seed=args.seed,
        runtime=hr.Inline() if args.inline else hr.Ray(),
    )
    hindsight = hr.Hindsight(env.unwrapped.compute_reward, share=args.share)
    with env, pipe:
        for updates, batch in enumerate(pipe.batches(BATCH_SIZE, future=hindsight), start=1):
            optimizer.zero_grad()
            sum(loss(batch).select("loss_actor", "loss_qvalue", "loss_alpha").values()).backward()
            optimizer.step()
            targets.step()
            if updates % 10 == 0:
                pipe.update_policy(actor)
            if updates % 200 == 0:
                report(pipe.stats())
        report(pipe.stats())


def report(stats):
    """Each step away from the goal costs 1, so -50 is never arriving, and about -2 is the best."""
    mean = statistics.fmean(stats.recent_returns[-20:] or [-HORIZON])
    print(f"steps {stats.steps}  return {mean:.1f}  version {stats.policy_version}", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--share", type=float, default=0.8, help="of the rows that are relabelled")
    parser.add_argument("--total-steps", type=int, default=5_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inline", action="store_true", help="run the actors in this process")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    train(args)


if __name__ == "__main__":
    main()
