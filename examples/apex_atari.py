"""Ape-X (Horgan et al., 2018) on Atari, with each frame stored once.

    pip install '.[atari]'
    python examples/apex_atari.py --num-collectors 16 --device cuda

Every env explores at a rate of its own, collectors give their rows a first priority, and one actor
runs the network for all of them. A row holds one 84 x 84 frame instead of eight, so a million rows
take about 7 GB instead of 56 GB. Learning a game needs a GPU and millions of steps.
"""

import argparse
import asyncio
import copy
import functools
import statistics

import gymnasium as gym
import torch
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from tensordict.nn import TensorDictModule
from torch import nn

import headrace as hr

GAMMA, N_STEP, FRAMES, TARGET_INTERVAL = 0.99, 3, 4, 2_500


def make_env(env_id):
    env = gym.make(f"ale_py:{env_id}", frameskip=1)
    return FrameStackObservation(AtariPreprocessing(env), FRAMES)


class DuelingQ(nn.Module):
    def __init__(self, actions):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(FRAMES, 32, 8, stride=4), nn.ReLU()),
            *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, 1 + actions)),
        )

    def forward(self, frames):
        outputs = self.layers(frames / 255)
        value, advantage = outputs[:, :1], outputs[:, 1:]
        return value + advantage - advantage.mean(1, keepdim=True)


class Explorer(nn.Module):
    """Epsilon falls from 0.4 for the first env to 0.4 ** 8 for the last."""

    def __init__(self, q, envs):
        super().__init__()
        self.q = q
        self.register_buffer("epsilons", 0.4 ** torch.linspace(1, 8, envs))

    def forward(self, frames, env_index):
        values = self.q(frames)
        best = values.argmax(1)
        explore = torch.rand(len(best), device=best.device) < self.epsilons[env_index.flatten()]
        return torch.where(explore, torch.randint_like(best, values.shape[1]), best), values


def prioritize(rollout):
    """Runs in the collector: clip rewards, and take priorities from the values that it acted on."""
    reward = rollout["next", "reward"].sign()
    rollout["next", "reward"] = reward
    values = rollout.pop("values")
    best = values.amax(2, keepdim=True)
    future = torch.cat([best[:, 1:], best[:, -1:]], dim=1)  # The last step stands in for its next.
    goal = reward + GAMMA * future * ~rollout["next", "done"]
    error = goal - values.gather(2, rollout["action"].unsqueeze(2))
    rollout["priority"] = error.squeeze(2).abs() + 1e-3
    return rollout


async def train(args):
    with make_env(args.env) as env:
        q = DuelingQ(env.action_space.n).to(args.device)
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), lr=1e-4, eps=1.5e-4)
    policy = TensorDictModule(
        Explorer(q, args.num_collectors * args.envs_per_collector),
        in_keys=["observation", "env_index"],
        out_keys=["action", "values"],
    )

    buffer = hr.ReplayBuffer(
        args.capacity,
        shards=2,
        sampler=hr.Prioritized(alpha=0.6, beta=0.4),
        min_size=args.min_size,
        samples_per_insert=4,
        compact=True,
        frame_stack=FRAMES,
        seed=args.seed,
    )
    pipe = hr.Pipeline(
        functools.partial(make_env, args.env),
        policy=policy,
        buffer=buffer,
        num_collectors=args.num_collectors,
        envs_per_collector=args.envs_per_collector,
        rollout_length=32,
        inference="central",
        acting=hr.Acting(device=args.device),
        postprocess=prioritize,
        total_steps=args.total_steps,
        seed=args.seed,
        runtime=hr.Inline() if args.inline else hr.Ray(),
    )
    async with pipe:
        updates = 0
        async for batch in pipe.batches(
            args.batch_size, n_step=N_STEP, gamma=GAMMA, device=args.device
        ):
            with torch.no_grad():
                following = batch["next", "observation"]
                future = target(following).gather(1, q(following).argmax(1, keepdim=True))
                goal = (batch["next", "reward"] + batch["discount"] * future).squeeze(1)
            value = q(batch["observation"]).gather(1, batch["action"].unsqueeze(1)).squeeze(1)
            losses = nn.functional.huber_loss(value, goal, reduction="none")
            optimizer.zero_grad()
            (batch["priority_weight"] * losses).mean().backward()
            nn.utils.clip_grad_norm_(q.parameters(), 40.0)
            optimizer.step()
            await pipe.update_priority(batch["index"], (value.detach() - goal).abs() + 1e-3)

            updates += 1
            if updates % TARGET_INTERVAL == 0:
                target.load_state_dict(q.state_dict())
            if updates % args.publish_interval == 0:
                await pipe.update_policy(policy)
                report(await pipe.stats())
        stats = await pipe.stats()
        report(stats)
        print(f"{stats.buffer.nbytes / stats.buffer.capacity:.0f} bytes a row")


def report(stats):
    mean = statistics.fmean(stats.recent_returns[-20:] or [float("nan")])
    print(f"steps {stats.steps}  return {mean:.1f}  version {stats.policy_version}", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="ALE/Pong-v5")
    parser.add_argument("--total-steps", type=int, default=10_000_000)
    parser.add_argument("--num-collectors", type=int, default=2)
    parser.add_argument("--envs-per-collector", type=int, default=8)
    parser.add_argument("--capacity", type=int, default=200_000)
    parser.add_argument("--min-size", type=int, default=20_000)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--publish-interval", type=int, default=50, help="in updates")
    parser.add_argument("--device", default="cpu", help="of the learner and the inference actor")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inline", action="store_true", help="run the actors in this process")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    asyncio.run(train(args))


if __name__ == "__main__":
    main()
