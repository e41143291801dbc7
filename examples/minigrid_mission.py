"""DQN on a MiniGrid task that can't be solved without reading its mission.

    pip install minigrid
    python examples/minigrid_mission.py

The room has two objects, and the mission, such as "go get a red key", says which to pick up. It is
stored as text, and the network reads it as text. `--blind` hides it, which leaves a coin toss.
"""

import argparse
import copy
import statistics

import torch
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX
from tensordict.nn import TensorDictModule
from torch import nn

import headrace as hr

ENV, VIEW = "minigrid:MiniGrid-Fetch-5x5-N2-v0", 5
ACTIONS = 4  # Left, right, forward and pick up. The env's others are of no use here.
WORDS = [*OBJECT_TO_IDX, *COLOR_TO_IDX]
GAMMA, BATCH_SIZE, TAU, EPSILON = 0.8, 128, 0.03, 0.3


class QNetwork(nn.Module):
    """Sees each cell's kind, and whether the mission names its kind and its colour."""

    def __init__(self, blind):
        super().__init__()
        self.blind = blind
        self.cell = nn.Sequential(nn.Linear(len(OBJECT_TO_IDX) + 2, 8), nn.ReLU(), nn.Flatten(1))
        self.head = nn.Sequential(nn.Linear(8 * VIEW**2, 128), nn.ReLU(), nn.Linear(128, ACTIONS))

    def forward(self, image, missions):
        missions = ["" if self.blind else mission for mission in missions]
        bags = {text: [word in text.split() for word in WORDS] for text in set(missions)}
        named = torch.tensor([bags[text] for text in missions]).float()
        kinds, colours = image.flatten(1, 2).long().unbind(-1)[:2]
        matches = [named.gather(1, kinds), named.gather(1, len(OBJECT_TO_IDX) + colours)]
        one_hot = nn.functional.one_hot(kinds, len(OBJECT_TO_IDX))
        return self.head(self.cell(torch.cat([one_hot, torch.stack(matches, -1)], -1)))


class EpsilonGreedy(nn.Module):
    def __init__(self, q):
        super().__init__()
        self.q = q
        self.register_buffer("epsilon", torch.tensor(EPSILON))

    def forward(self, image, missions):
        best = self.q(image, missions).argmax(-1)
        return torch.where(
            torch.rand(len(best)) < self.epsilon, torch.randint_like(best, ACTIONS), best
        )


def values(q, observation):
    return q(observation["image"], observation["mission"])


def train(args):
    q = QNetwork(args.blind)
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), lr=2e-3, fused=True)
    reads = [("observation", "image"), ("observation", "mission")]
    policy = TensorDictModule(EpsilonGreedy(q), reads, ["action"])

    with hr.sync.Pipeline(
        ENV,
        env_kwargs={"agent_view_size": VIEW, "max_steps": 30},
        policy=policy,
        buffer=hr.ReplayBuffer(100_000, min_size=1_000, samples_per_insert=16, seed=args.seed),
        rollout_length=16,
        total_steps=args.total_steps,
        seed=args.seed,
        runtime=hr.Inline() if args.inline else hr.Ray(),
    ) as pipe:
        for update, batch in enumerate(pipe.batches(BATCH_SIZE, gamma=GAMMA), 1):
            with torch.no_grad():
                following = values(target, batch["next", "observation"]).amax(1, keepdim=True)
                goal = (batch["next", "reward"] > 0) + batch["discount"] * following
            value = values(q, batch["observation"]).gather(1, batch["action"].unsqueeze(1))
            optimizer.zero_grad()
            nn.functional.mse_loss(value, goal).backward()
            optimizer.step()
            with torch.no_grad():
                for old, new in zip(target.parameters(), q.parameters(), strict=True):
                    old.lerp_(new, TAU)
            if update % 16 == 0:
                pipe.update_policy(policy)
            if update % 500 == 0:
                report(pipe.stats(), pipe.stats().recent_returns)
        greedy = {"module.epsilon": torch.tensor(0.0)}
        print("greedy: ", end="")
        report(pipe.stats(), pipe.evaluate(args.eval_episodes, weights=greedy).returns)


def report(stats, returns):
    solved = statistics.fmean([each > 0 for each in returns] or [0])
    print(f"steps {stats.steps}  success {solved:.2f}  version {stats.policy_version}", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--total-steps", type=int, default=24_000)
    parser.add_argument("--eval-episodes", type=int, default=200)
    parser.add_argument("--blind", action="store_true", help="hide the mission from the network")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inline", action="store_true", help="run the actors in this process")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    train(args)


if __name__ == "__main__":
    main()
