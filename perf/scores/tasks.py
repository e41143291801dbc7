"""The published scores, each side's settings for them, and what a training run reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SCORING_EPISODES = 100
EVALUATIONS = 50

_EXAMPLES = Path(__file__).parents[2] / "examples"


@dataclass(frozen=True)
class Task:
    """A learner on an env.

    Attributes:
        score: The published one. With None, Stable-Baselines3's score is the one to match.
        options: Headrace's. They add to the config of this name in `examples/`, if there is one.
        tuned: Further options that make Headrace sooner, for the comparison of tuned settings.
        compared: Whether Stable-Baselines3 trains it too.
    """

    name: str
    learner: str
    env: str
    score: float | None
    steps: int
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)
    tuned: Mapping[str, Any] | None = field(default=None, compare=False)
    seeds: int = 3
    compared: bool = True

    @property
    def by_default(self) -> bool:
        """The long ones have one seed, and run only when they are named."""
        return self.seeds > 1

    def flags(self, tuned: bool = False) -> list[str]:
        """The flags of `headrace run`."""
        options: dict[str, Any] = {"learner": self.learner, "env": self.env}
        if (config := _EXAMPLES / f"{self.name}.toml").exists():
            options["config"] = config
        else:
            options |= {"total_steps": self.steps, "target_return": self.score or "inf"}
        options |= {"eval_interval": max(self.steps // EVALUATIONS, 1), **self.options}
        options |= self.tuned if tuned and self.tuned else {}
        return [
            f"--{'' if value else 'no-'}{name}" if isinstance(value, bool) else f"--{name}={value}"
            for name, value in options.items()
        ]


def within(score: float, share: float) -> float:
    """The return that falls short of the score by this share."""
    return score - share * abs(score)


_TUNED_DQN = {
    "double": True,
    "dueling": True,
    "layer_norm": False,
    "batch_size": 256,
    "samples_per_insert": 16,
    "exploration_updates": 2_000,
    "max_grad_norm": 10,
    "envs_per_collector": 20,
    "rollout_length": 16,
}
_CARTPOLE = {"n_step": 8, "tau": 0.3, "learning_rate": 1e-3, "batch_size": 128}
_NOVELTY = {"learner": "examples.novelty_dqn:NoveltyDQN", "n_step": 3, "tau": 0.03}
_TUNED_SAC = {
    "hidden_size": 64,
    "learning_rate": 3e-3,
    "n_step": 3,
    "tau": 0.01,
    "initial_alpha": 0.2,
    "batch_size": 128,
    "samples_per_insert": 32,
    "random_steps": 1_000,
    "envs_per_collector": 20,
    "rollout_length": 8,
}
_MINATAR = {
    "env": "perf.scores.minatar:make_env",
    "policy": "perf.scores.minatar:make_network",
    "hidden_size": 128,
    "hidden_layers": 1,
    "layer_norm": False,
    "huber": True,
    "learning_rate": 2.5e-4,
    "batch_size": 32,
    "samples_per_insert": 32,
    "random_steps": 5_000,
    "target_interval": 1_000,
    "final_epsilon": 0.1,
    "exploration_updates": 100_000,
    "eval_episodes": 100,  # Returns vary so much that with fewer, luck ends the run.
    "eval_max_steps": 10_000,  # A good policy can keep the ball in play for ever.
}

TASKS = {
    task.name: task
    for task in (
        Task(
            "dqn_cartpole",
            *("dqn", "CartPole-v1", 500, 50_000),
            tuned=_TUNED_DQN | _CARTPOLE | {"samples_per_insert": 8},
        ),
        Task(
            "dqn_acrobot",
            *("dqn", "Acrobot-v1", -76.6, 100_000),
            tuned=_TUNED_DQN | {"n_step": 2, "tau": 0.1, "layer_norm": True},
        ),
        Task(
            "dqn_mountaincar", "dqn", "MountainCar-v0", -100.8, 120_000, tuned=_TUNED_DQN | _NOVELTY
        ),
        Task("sac_pendulum", "sac", "Pendulum-v1", -157, 20_000, tuned=_TUNED_SAC),
        Task("ppo_cartpole", "ppo", "CartPole-v1", 500, 100_000, tuned={}),
        Task("ppo_halfcheetah", "ppo", "HalfCheetah-v5", 1_443, 1_000_000, seeds=1),
        Task("ppo_hopper", "ppo", "Hopper-v5", 2_383, 1_000_000, seeds=1),
        Task("ppo_walker2d", "ppo", "Walker2d-v5", 2_288, 1_000_000, seeds=1),
        Task("dqn_minatar", "dqn", "MinAtar/Breakout-v0", 9, 1_000_000, _MINATAR, seeds=1),
        # Stable-Baselines3's SAC has one learning rate for all its networks.
        Task(
            "sac_halfcheetah",
            *("sac", "HalfCheetah-v5", None, 100_000, {"critic_learning_rate": 3e-4}),
            seeds=1,
        ),
        Task("td3_halfcheetah", "td3", "HalfCheetah-v5", None, 100_000, seeds=1),
        Task("ppo_pong", "ppo", "PongNoFrameskip-v4", 20.4, 10_000_000, seeds=1, compared=False),
    )
}


@dataclass(frozen=True)
class Point:
    """One evaluation, with the wall's seconds since the launch."""

    seconds: float
    steps: int
    mean_return: float


@dataclass(frozen=True)
class Outcome:
    """A run's evaluations, and its best policy's mean return over new episodes."""

    curve: list[Point]
    score: float

    def first_within(self, score: float) -> Point | None:
        """The first evaluation within 10% of that score."""
        return next((p for p in self.curve if p.mean_return >= within(score, 0.1)), None)
