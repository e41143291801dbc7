"""The published scores, and what a training run reports."""

from dataclasses import dataclass
from pathlib import Path

SCORING_EPISODES = 100


@dataclass(frozen=True)
class Task:
    """A row of RL Baselines3 Zoo's benchmark table. Its Hopper is v3, which no longer runs."""

    name: str
    learner: str
    env: str
    score: float
    steps: int
    eval_episodes: int = 20
    seeds: int = 3
    by_default: bool = True

    def within(self, share: float) -> float:
        """The return that falls short of the published score by this share."""
        return self.score - share * abs(self.score)

    @property
    def target(self) -> float:
        """Training stops when two evaluations of one policy reach this."""
        return self.within(0.05)

    @property
    def config(self) -> Path:
        return Path(__file__).parents[2] / "examples" / f"{self.name}.toml"


TASKS = {
    task.name: task
    for task in (
        Task("dqn_cartpole", "dqn", "CartPole-v1", 500, 50_000),
        Task("dqn_acrobot", "dqn", "Acrobot-v1", -76.6, 100_000, eval_episodes=40),
        Task("dqn_mountaincar", "dqn", "MountainCar-v0", -100.8, 120_000, eval_episodes=40),
        Task("sac_pendulum", "sac", "Pendulum-v1", -157, 20_000, eval_episodes=100),
        Task("ppo_cartpole", "ppo", "CartPole-v1", 500, 100_000),
        Task("ppo_hopper", "ppo", "Hopper-v5", 2_410, 1_000_000, seeds=1, by_default=False),
    )
}


@dataclass(frozen=True)
class Point:
    """One evaluation, with the seconds since the launch."""

    seconds: float
    steps: int
    mean_return: float


@dataclass(frozen=True)
class Outcome:
    """A run's evaluations, and its best policy's mean return over new episodes."""

    curve: list[Point]
    score: float

    def first_within(self, task: Task) -> Point | None:
        """The first evaluation within 10% of the published score."""
        return next((point for point in self.curve if point.mean_return >= task.within(0.1)), None)
