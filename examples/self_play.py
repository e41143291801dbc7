"""DQN that learns tic-tac-toe against a pool of its older versions.

    pip install 'pettingzoo[classic]'
    python examples/self_play.py

One module holds the learner and its opponents, and gives each turn to one of them by `player` and
`env_index`. A partial `update_policy` replaces an opponent. A row runs from a player's turn to its
next, so the opponent's move is part of the env, and plain Q-learning applies.
"""

import argparse
import copy
import random

import pettingzoo
import torch
from tensordict.nn import TensorDictModule
from torch import nn

import headrace as hr

POOL, GAMMA, BATCH_SIZE, TAU, EPSILON = 4, 0.95, 256, 0.02, 0.3


def make_env():
    return pettingzoo.make("aec", "classic/tictactoe-v3")


class Q(nn.Sequential):
    def __init__(self):
        layers = nn.Linear(18, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 9)
        super().__init__(*layers)

    def forward(self, board):
        return super().forward(board.flatten(-3).float())


def legal(values, mask):
    return values.masked_fill(mask == 0, -1e9)


class League(nn.Module):
    """The learner moves first in even envs and second in odd ones. Each pair has an opponent."""

    def __init__(self):
        super().__init__()
        self.learner, self.opponents = Q(), nn.ModuleList(Q() for _ in range(POOL))

    def forward(self, board, mask, player, env_index):
        mover = torch.where(player == env_index % 2, 0, 1 + env_index // 2 % POOL)
        everyone = torch.stack([q(board) for q in (self.learner, *self.opponents)])
        values = everyone[mover, torch.arange(len(board))]
        explore = torch.rand(len(board), 1) < EPSILON
        return legal(torch.where(explore, torch.rand_like(values), values), mask).argmax(-1)


@torch.no_grad()
def against_random(q, games):
    """The shares of games that the greedy learner wins and loses, moving first in every other."""
    env, chance, results = make_env(), random.Random(0), []
    for game in range(games):
        env.reset(seed=game)
        learner = env.possible_agents[game % 2]
        for agent in env.agent_iter():
            seen, reward, terminated, truncated, _ = env.last()
            board, mask = (torch.as_tensor(seen[key]) for key in ("observation", "action_mask"))
            if terminated or truncated:
                results += [reward] * (agent == learner)
                env.step(None)
            elif agent == learner:
                env.step(int(legal(q(board), mask).argmax()))
            else:
                env.step(chance.choice(mask.nonzero()[:, 0].tolist()))
    return results.count(1) / games, results.count(-1) / games


def train(args):
    league = League()
    q, target = league.learner, copy.deepcopy(league.learner)
    optimizer = torch.optim.Adam(q.parameters(), lr=1e-3, fused=True)
    board, mask = ("observation", "observation"), ("observation", "action_mask")

    with hr.sync.Pipeline(
        make_env,
        policy=TensorDictModule(league, [board, mask, "player", "env_index"], ["action"]),
        buffer=hr.ReplayBuffer(100_000, min_size=1_000, samples_per_insert=16, seed=args.seed),
        envs_per_collector=32,
        rollout_length=8,
        total_steps=args.total_steps,
        seed=args.seed,
        runtime=hr.Inline() if args.inline else hr.Ray(),
    ) as pipe:
        # Q-learning is off-policy, so the opponents' rows teach the learner too.
        for update, batch in enumerate(pipe.batches(BATCH_SIZE, gamma=GAMMA), 1):
            with torch.no_grad():
                following = batch["next"]
                best = legal(q(following[board]), following[mask]).argmax(1, keepdim=True)
                future = target(following[board]).gather(1, best)
                goal = following["reward"] + batch["discount"] * future
            value = q(batch[board]).gather(1, batch["action"].unsqueeze(1))
            optimizer.zero_grad()
            nn.functional.mse_loss(value, goal).backward()
            optimizer.step()
            with torch.no_grad():
                for old, new in zip(target.parameters(), q.parameters(), strict=True):
                    old.lerp_(new, TAU)
            if update % 16 == 0:
                pipe.update_policy(q.state_dict(prefix="module.learner."))
            if update % 500 == 0:  # The oldest opponent gives way to the learner as it is now.
                pipe.update_policy(q.state_dict(prefix=f"module.opponents.{update // 500 % POOL}."))
            if update % 2_000 == 0:
                report(pipe.stats(), q, games=200)
        report(pipe.stats(), q, args.games)


def report(stats, q, games):
    wins, losses = against_random(q, games)
    score = f"wins {wins:.1%}  losses {losses:.1%}"
    print(f"steps {stats.steps}  {score}  version {stats.policy_version}", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--total-steps", type=int, default=100_000)
    parser.add_argument("--games", type=int, default=2_000, help="against a random player, at last")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inline", action="store_true", help="run the actors in this process")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    train(args)


if __name__ == "__main__":
    main()
