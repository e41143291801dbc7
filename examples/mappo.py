"""MAPPO (Yu et al., 2022) on MPE's simple_spread, with TorchRL's loss.

    pip install mpe2 torchrl
    python examples/mappo.py

Three agents share one actor, and a critic sees them all. Rollouts have TorchRL's multi-agent
layout, so its modules and its loss take them as they are. A return is the sum over the agents.
"""

import argparse
import statistics

import torch
from mpe2 import simple_spread_v4
from tensordict.nn import TensorDictModule
from torchrl.modules import MultiAgentMLP, ProbabilisticActor
from torchrl.objectives.multiagent import MAPPOLoss

import headrace as hr

AGENTS, GAMMA, LAMBDA, EPOCHS, BATCH_SIZE = 3, 0.9, 0.6, 6, 400


def network(inputs, outputs, name, *, centralized):
    layers = {"num_cells": [64, 64], "activation_class": torch.nn.ReLU}
    mlp = MultiAgentMLP(
        inputs, outputs, AGENTS, centralized=centralized, share_params=True, **layers
    )
    return TensorDictModule(mlp, [("agent", "observation")], [("agent", name)])


def train(args):
    env = simple_spread_v4.parallel_env(N=AGENTS)
    inputs, actions = env.observation_space("agent_0").shape[0], int(env.action_space("agent_0").n)
    actor = ProbabilisticActor(
        network(inputs, actions, "logits", centralized=False),
        in_keys={"logits": ("agent", "logits")},
        out_keys=[("agent", "action")],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    loss = MAPPOLoss(actor, network(inputs, 1, "value", centralized=True))
    names = ("action", "value", "reward", "done", "terminated")
    loss.set_keys(**{name: ("agent", name) for name in names})
    loss.make_value_estimator(gamma=GAMMA, lmbda=LAMBDA)
    optimizer = torch.optim.Adam(loss.parameters(), lr=3e-3)

    with hr.sync.Pipeline(
        simple_spread_v4.parallel_env,
        env_kwargs={"N": AGENTS},
        policy=actor,
        envs_per_collector=16,
        rollout_length=25,
        max_policy_lag=0,
        total_steps=args.total_steps,
        seed=args.seed,
        runtime=hr.Inline() if args.inline else hr.Ray(),
    ) as pipe:
        for number, rollout in enumerate(pipe.rollouts()):
            with torch.no_grad():
                loss.value_estimator(rollout, params=loss.critic_network_params)
            rows = rollout.reshape(-1)
            for _ in range(EPOCHS):
                for batch in rows[torch.randperm(len(rows))].split(BATCH_SIZE):
                    terms = loss(batch)
                    optimizer.zero_grad()
                    total = terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]
                    total.backward()
                    optimizer.step()
            pipe.update_policy(actor)
            if number % 10 == 0:
                report(pipe.stats())
        report(pipe.stats())


def report(stats):
    mean = statistics.fmean(stats.recent_returns or [float("nan")])
    print(f"steps {stats.steps}  return {mean:.1f}  version {stats.policy_version}", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--total-steps", type=int, default=120_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inline", action="store_true", help="run the actors in this process")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    train(args)


if __name__ == "__main__":
    main()
