"""A robot's loop at a fixed rate, with an operator who steps in, after HIL-SERL (Luo et al., 2024).

    python examples/robot.py

The robot is a process of its own, with a simulated arm that gets a reward only at its target. Its
control step never waits for the learner: another thread writes its rows, and fetches new weights.
The learner is soft actor-critic, and takes half of each batch from the operator's interventions.
"""

import argparse
import copy
import multiprocessing
import os
import queue
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn

import headrace as hr

GAMMA, ALPHA, TAU, BATCH_SIZE = 0.9, 0.005, 0.05, 128


class Arm:
    """Two links in a plane. An action is the speed of each joint, from -1 to 1."""

    LOW, HIGH = np.array([-1.0, 0.5]), np.array([1.0, 2.5])

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def reset(self):
        self.joints, self.target_joints = self.random.uniform(self.LOW, self.HIGH, (2, 2))
        self.steps = 0
        return self.observe()

    def step(self, action):
        self.joints = np.clip(self.joints + 0.15 * action, self.LOW, self.HIGH)
        self.steps += 1
        return self.observe(), self.distance < 0.1, self.steps == 40

    def observe(self):
        angles = np.cumsum([self.joints, self.target_joints], 1)
        hand, target = np.stack([np.cos(angles), np.sin(angles)], -1).sum(1) / 2
        self.distance = np.linalg.norm(target - hand)
        return np.float32([*(self.joints - [0, 1.5]), *3 * (target - hand)])


class Operator:
    """Stands in for a person, who takes over for 4 steps when the arm has got no closer for 4."""

    def __init__(self, arm):
        self.arm, self.best, self.patience, self.holding = arm, np.inf, 4, 0

    def action(self):
        """None while the operator only watches."""
        self.patience = 4 if self.arm.distance < self.best - 0.01 else self.patience - 1
        self.best = min(self.best, self.arm.distance)
        if not self.patience:
            self.best, self.holding = np.inf, 4
        if not self.holding:
            return None
        self.holding -= 1
        return np.float32((self.arm.target_joints - self.arm.joints) / 0.15).clip(-1, 1)


def network(inputs, outputs):
    hidden = [nn.Linear(inputs, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


def act(actor, observation):
    """An action from the squashed Gaussian, and its log-probability up to a constant."""
    mean, log_std = actor(observation).chunk(2, -1)
    noise, log_std = torch.randn_like(mean), log_std.clamp(-3, 1)
    action = torch.tanh(mean + noise * log_std.exp())
    log_prob = -noise.square() / 2 - log_std - (1 - action.square() + 1e-6).log()
    return action, log_prob.sum(-1, keepdim=True)


class Link:
    """All of the robot's calls to Headrace. The control loop uses only `policy` and `outbox`."""

    def __init__(self, online, interventions):
        self.online, self.interventions, self.outbox = online, interventions, queue.SimpleQueue()
        self.pull()

    def pull(self):
        actor = network(4, 4)  # A new module, as the control loop may be running the old one.
        self.policy = actor, self.online.pull_policy(actor)

    def serve(self):
        """Write each episode from the outbox and look for new weights, until it gives None."""
        while episode := self.outbox.get():
            rows = torch.stack([TensorDict(row) for row in episode])
            self.online.extend(rows)
            self.interventions.extend(rows[rows["policy_version"] < 0])
            self.pull()


@torch.no_grad()
def control(link, args):
    arm, episode, helped, late = Arm(args.seed), [], [], 0
    seen, operator, due = arm.reset(), Operator(arm), time.monotonic()
    for step in range(1, args.steps + 1):
        actor, version = link.policy
        if (action := operator.action()) is None:
            action = act(actor, torch.from_numpy(seen))[0].numpy()
        else:
            version = -1  # No weights chose this action.
        following, reached, timed_out = arm.step(action)
        outcome = {"observation": following, "reward": np.float32([reached])}
        outcome |= {"terminated": np.array([reached]), "truncated": np.array([timed_out])}
        episode.append(
            {"observation": seen, "action": action, "next": outcome, "policy_version": version}
        )
        seen = following
        if reached or timed_out:
            link.outbox.put(episode)
            helped.append(timed_out or any(row["policy_version"] < 0 for row in episode))
            seen, operator, episode = arm.reset(), Operator(arm), []
        if step % 500 == 0:
            unaided = 1 - np.mean(helped)
            print(f"steps {step}  unaided {unaided:.2f}  version {link.policy[1]}  late {late}")
            helped = []
        due, now = due + 1 / args.hertz, time.monotonic()
        late, due = late + (now > due), max(due, now)
        time.sleep(due - now)


def robot(args):
    torch.set_num_threads(1)
    with (
        hr.sync.connect(f"{args.name}-online") as online,
        hr.sync.connect(f"{args.name}-interventions") as interventions,
        ThreadPoolExecutor(1) as thread,
    ):
        link = Link(online, interventions)
        serving = thread.submit(link.serve)
        try:
            control(link, args)
        finally:
            link.outbox.put(None)
        serving.result()


def learn(online, interventions, robot_is_done):
    actor, critics = network(4, 4), nn.ModuleList([network(6, 1), network(6, 1)])
    targets = copy.deepcopy(critics).requires_grad_(False)
    actor_optimizer = torch.optim.Adam(actor.parameters(), 1e-3, fused=True)
    critic_optimizer = torch.optim.Adam(critics.parameters(), 1e-3, fused=True)

    def values(networks, observation, action):
        return torch.stack([q(torch.cat([observation, action], -1)) for q in networks])

    online.update_policy(actor)
    mixed = hr.sync.mix({online: 0.5, interventions: 0.5})
    for updates, batch in enumerate(mixed.batches(BATCH_SIZE, timeout=300), start=1):
        seen, outcome = batch["observation"], batch["next"]
        with torch.no_grad():
            action, log_prob = act(actor, outcome["observation"])
            future = values(targets, outcome["observation"], action).amin(0) - ALPHA * log_prob
            goal = outcome["reward"] + GAMMA * ~outcome["terminated"] * future
        critic_optimizer.zero_grad()
        (values(critics, seen, batch["action"]) - goal).square().mean().backward()
        critic_optimizer.step()

        action, log_prob = act(actor, seen)
        actor_optimizer.zero_grad()
        (ALPHA * log_prob - values(critics, seen, action).mean(0)).mean().backward()
        actor_optimizer.step()
        with torch.no_grad():
            for old, new in zip(targets.parameters(), critics.parameters(), strict=True):
                old.lerp_(new, TAU)
        if updates % 10 == 0:
            online.update_policy(actor)
        if robot_is_done():
            return


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3_000, help="of the robot")
    parser.add_argument("--hertz", type=float, default=50, help="its steps a second")
    parser.add_argument("--name", default=f"robot-{os.getpid()}", help="begins the buffers' names")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inline", action="store_true", help="use threads of this process")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    def buffer(name):
        runtime = hr.Inline() if args.inline else hr.Ray()
        return hr.sync.ReplayBuffer(100_000, name=f"{args.name}-{name}", runtime=runtime)

    spawn = multiprocessing.get_context("spawn")
    with (
        ThreadPoolExecutor(1) if args.inline else ProcessPoolExecutor(1, spawn) as pool,
        buffer("online") as online,
        buffer("interventions") as interventions,
    ):
        running = pool.submit(robot, args)
        learn(online, interventions, running.done)
        running.result()


if __name__ == "__main__":
    main()
