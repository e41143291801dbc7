"""Two learners, each a process of its own, attached to one served pipeline.

    headrace serve --name cartpole --policy examples.two_learners:make_policy \\
        --envs-per-collector 4 --samples-per-insert 16 --min-size 1000
    python examples/two_learners.py --name cartpole        # in another terminal

Both run DQN on the same rows. The first publishes its weights, so it steers the collectors. The
second learns with another n-step from experience that it never chose. Either can stop, crash or
come back while the pipeline and the other go on.
"""

import argparse
import copy
import itertools
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

import gymnasium as gym
import torch
from torch import nn

import headrace as hr

GAMMA, BATCH_SIZE, TAU = 0.99, 128, 0.05


class EpsilonGreedy(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = nn.Sequential(
            nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
        )
        self.register_buffer("epsilon", torch.tensor(1.0))

    def forward(self, observation):
        best = self.q(observation).argmax(-1)
        return torch.where(torch.rand(len(best)) < self.epsilon, torch.randint_like(best, 2), best)


def make_policy():
    return EpsilonGreedy()


@torch.no_grad()
def greedy_return(q, env):
    observation, total, done = env.reset()[0], 0.0, False
    while not done:
        action = int(q(torch.from_numpy(observation)).argmax())
        observation, reward, terminated, truncated, _ = env.step(action)
        total, done = total + reward, terminated or truncated
    return total


def learn(args, n_step, publishes):
    torch.manual_seed(args.seed + n_step)
    torch.set_num_threads(1)
    policy = make_policy()
    q, target = policy.q, copy.deepcopy(policy.q)
    optimizer = torch.optim.Adam(q.parameters(), lr=1e-3, fused=True)

    with hr.sync.connect(args.name) as pipe, gym.make("CartPole-v1") as env:
        batches = pipe.batches(BATCH_SIZE, n_step=n_step, gamma=GAMMA)
        for updates, batch in enumerate(itertools.islice(batches, args.updates), start=1):
            with torch.no_grad():
                following = batch["next", "observation"]
                future = target(following).gather(1, q(following).argmax(1, keepdim=True))
                goal = batch["next", "reward"] + batch["discount"] * future
            value = q(batch["observation"]).gather(1, batch["action"].unsqueeze(1))
            optimizer.zero_grad()
            nn.functional.mse_loss(value, goal).backward()
            optimizer.step()

            with torch.no_grad():
                for old, new in zip(target.parameters(), q.parameters(), strict=True):
                    old.lerp_(new, TAU)
            if publishes and updates % 16 == 0:
                policy.epsilon.fill_(max(1 - updates / 1_500, 0.05))
                pipe.update_policy(policy)
            if updates % 250 == 0 or updates == args.updates:
                mean = statistics.fmean(greedy_return(q, env) for _ in range(5))
                steps = pipe.stats().steps
                print(f"steps {steps}  return {mean:.1f}  n_step {n_step}", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--name", default="cartpole", help="the --name of `headrace serve`")
    parser.add_argument("--updates", type=int, default=5_000, help="of each learner")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        first = pool.submit(learn, args, n_step=8, publishes=True)
        second = pool.submit(learn, args, n_step=4, publishes=False)
        first.result()
        second.result()


if __name__ == "__main__":
    main()
