"""A recurrent DQN that learns from sequences, after R2D2 (Kapturowski et al., 2019).

    python examples/recurrent_dqn.py
    python examples/recurrent_dqn.py --refresh

The env is CartPole with both velocities hidden, so the agent has to remember. The pipeline carries
the GRU's state from step to step, zeroes it on reset, and stores it with each step. The learner
starts each sequence from that stored state. Older weights made it, so with `--refresh` the learner
writes back the states that it has just computed.
"""

import argparse
import asyncio
import copy
import statistics

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torch import nn

import headrace as hr

GAMMA, LAMBDA, TAU = 0.99, 0.9, 0.05
BATCH_SIZE, LENGTH, STATE_SIZE = 32, 16, 64


def make_env():
    """CartPole that shows the cart's position and the pole's angle, each scaled to about ±1."""
    scale = np.array([2.4, 0.2], dtype=np.float32)
    space = gym.spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"), lambda seen: seen[::2] / scale, space
    )


class RecurrentQ(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(4, STATE_SIZE), nn.ReLU())
        self.gru = nn.GRU(STATE_SIZE, STATE_SIZE, batch_first=True)
        self.head = nn.Sequential(nn.Linear(STATE_SIZE, 64), nn.ReLU(), nn.Linear(64, 2))
        self.register_buffer("epsilon", torch.tensor(1.0))

    def values(self, observations, previous_actions, state):
        """Action values `[batch, time, 2]`, and the state after each step."""
        inputs = torch.cat([observations, nn.functional.one_hot(previous_actions, 2)], dim=-1)
        states, _ = self.gru(self.encode(inputs), state.unsqueeze(0))
        return self.head(states), states

    def forward(self, observation, previous_action, state):
        """One epsilon-greedy step, as the collectors take it."""
        values, states = self.values(observation[:, None], previous_action[:, None], state)
        best = values[:, 0].argmax(-1)
        explore = torch.rand(len(best)) < self.epsilon
        return torch.where(explore, torch.randint_like(best, 2), best), states[:, 0]


def td_error(batch, q, target):
    """Errors against Peng's Q(lambda) returns, `[batch, time]`, and zero in the padding.

    Also the state before each step, as today's weights have it.
    """
    # One step more than the sequence, for the value of its last next observation.
    observations = torch.cat([batch["observation"][:, :1], batch["next", "observation"]], dim=1)
    previous = torch.cat([batch["previous_action"][:, :1], batch["action"]], dim=1)
    state, real = batch["state"][:, 0], batch["collector", "mask"].reshape(batch.shape)
    values, states = q.values(observations, previous, state)
    with torch.no_grad():
        target_values, _ = target.values(observations, previous, state)
        future = target_values.gather(2, values.argmax(2, keepdim=True))[:, 1:, 0]
        reward = batch["next", "reward"].squeeze(2)
        discount = GAMMA * ~batch["next", "terminated"].squeeze(2)
        goal = reward + discount * future
        for time in reversed(range(LENGTH - 1)):
            trace = LAMBDA * discount[:, time] * real[:, time + 1]
            goal[:, time] += trace * (goal[:, time + 1] - future[:, time])
    value = values[:, :-1].gather(2, batch["action"].unsqueeze(2)).squeeze(2)
    return (value - goal) * real, torch.cat([state[:, None], states[:, :-2].detach()], dim=1)


async def train(args):
    q = RecurrentQ()
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), lr=2e-3, fused=True)
    # What the policy writes under ("next", "state") comes back as "state" at the next step.
    policy = TensorDictModule(
        q,
        in_keys=["observation", "previous_action", "state"],
        out_keys=["action", ("next", "state")],
    )

    pipe = hr.Pipeline(
        make_env,
        policy=policy,
        acting=hr.Acting(initial_state={"state": torch.zeros(STATE_SIZE)}),
        buffer=hr.ReplayBuffer(30_000, min_size=1_000, samples_per_insert=16, seed=args.seed),
        envs_per_collector=8,
        rollout_length=32,
        total_steps=args.total_steps,
        seed=args.seed,
        runtime=hr.Inline() if args.inline else hr.Ray(),
    )
    async with pipe:
        updates = 0
        # "pad" lets a sequence end with its episode, so short episodes are learned from too.
        async for batch in pipe.batches(BATCH_SIZE, sequence_length=LENGTH, boundary="pad"):
            error, states = td_error(batch, q, target)
            optimizer.zero_grad()
            error.square().mean().backward()
            nn.utils.clip_grad_norm_(q.parameters(), 10.0)
            optimizer.step()
            if args.refresh:
                await pipe.update(batch["index"], {"state": states})

            with torch.no_grad():
                for old, new in zip(target.parameters(), q.parameters(), strict=True):
                    old.lerp_(new, TAU)
            updates += 1
            if updates % 8 == 0:
                q.epsilon.fill_(max(1 - updates / 1_000, 0.02))
                await pipe.update_policy(policy)
            if updates % 100 == 0:
                report(await pipe.stats())
        report(await pipe.stats())


def report(stats):
    mean = statistics.fmean(stats.recent_returns[-20:] or [float("nan")])
    print(f"steps {stats.steps}  return {mean:.1f}  version {stats.policy_version}", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--refresh", action="store_true", help="keep the stored states up to date")
    parser.add_argument("--total-steps", type=int, default=110_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inline", action="store_true", help="run the actors in this process")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    asyncio.run(train(args))


if __name__ == "__main__":
    main()
