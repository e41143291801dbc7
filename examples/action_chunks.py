"""Imitate a scripted expert from pixels, with a history of two frames and chunks of actions.

    python examples/action_chunks.py

A ball falls at a slant, and a slow paddle has to be where it lands. One frame doesn't show the
slant, so `--history 1` does worse. `offsets=` gives each sampled row the frame before it and the
actions after it, as Diffusion Policy and ACT need.
"""

import argparse

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn

import headrace as hr

SIZE, STEPS, PADDLE_SPEED = 16, 14, 1.0
CHUNK, EXECUTED, BATCH_SIZE = 8, 2, 128


class Catch:
    """Many games at once. An action moves the paddle by up to `PADDLE_SPEED` pixels."""

    def __init__(self, games, random):
        self.start, self.landing, self.paddle = random.uniform(1, SIZE - 2, (3, games))
        self.time = 0

    def frames(self):
        ball = self.start + (self.landing - self.start) * self.time / STEPS
        images = np.zeros((len(ball), SIZE, SIZE), np.uint8)
        for row, place in ((self.time, ball), (SIZE - 1, self.paddle)):
            images[:, row] = 255 * np.exp(-((np.arange(SIZE) - place[:, None]) ** 2) / 4)
        return torch.from_numpy(images)

    def step(self, actions):
        self.paddle = (self.paddle + PADDLE_SPEED * actions.clip(-1, 1)).clip(0, SIZE - 1)
        self.time += 1

    def expert(self):
        return ((self.landing - self.paddle) / PADDLE_SPEED).clip(-1, 1)


def demonstrations(games, random):
    """`[games, time]` rows. They need no rewards and no next observations."""
    env, frames, actions = Catch(games, random), [], []
    for _ in range(STEPS):
        frames.append(env.frames())
        actions.append(torch.from_numpy(env.expert()).float())
        # Noise shows how to recover, and keeps a policy from copying the paddle's last move.
        env.step(env.expert() + random.normal(0, 1.5, games))
    done = (torch.arange(STEPS) == STEPS - 1).expand(games, STEPS)[..., None]
    rows = {"observation": torch.stack(frames, 1), "action": torch.stack(actions, 1)}
    return TensorDict({**rows, "next": {"done": done}}, [games, STEPS])


def make_policy(history):
    layers = [nn.Flatten(), nn.Linear(history * SIZE * SIZE, 256), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, CHUNK))


@torch.no_grad()
def success(policy, history, games=500):
    env = Catch(games, np.random.default_rng(1_000))
    frames = [env.frames()] * history  # The first frame is repeated, as `offsets` repeats it.
    while env.time < STEPS:
        chunk = policy(torch.stack(frames[-history:], 1) / 255)
        for actions in chunk.T[:EXECUTED]:
            env.step(actions.numpy())
            frames.append(env.frames())
    return np.mean(abs(env.paddle - env.landing) < 1)


def train(args):
    policy = make_policy(args.history)
    optimizer = torch.optim.Adam(policy.parameters(), lr=2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.updates)
    offsets = {"observation": range(1 - args.history, 1), "action": range(CHUNK)}
    runtime = hr.Inline() if args.inline else hr.Ray()

    rows = demonstrations(args.demonstrations, np.random.default_rng(args.seed))
    with hr.sync.ReplayBuffer(rows.numel(), seed=args.seed, runtime=runtime) as demos:
        demos.extend(rows)
        for update in range(1, args.updates + 1):
            batch = demos.sample(BATCH_SIZE, offsets=offsets)
            errors = (policy(batch["observation"] / 255) - batch["action"]).abs()
            loss = errors[~batch["is_pad", "action"]].mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            if update % 500 == 0 or update == args.updates:
                caught = success(policy, args.history)
                print(f"updates {update}  loss {loss.item():.3f}  success {caught:.3f}", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--history", type=int, default=2, help="frames that the policy sees")
    parser.add_argument("--demonstrations", type=int, default=2_000)
    parser.add_argument("--updates", type=int, default=1_500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inline", action="store_true", help="run the actors in this process")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    train(args)


if __name__ == "__main__":
    main()
