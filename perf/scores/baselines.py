"""Stable-Baselines3 with RL Zoo 2.9's settings: `python -m perf.scores.baselines TASK SEED`.

Its clock is the processor time of its one thread, less the evaluations, so it is never charged
for more than its own training.
"""

import copy
import dataclasses
import json
import statistics
import sys
import time
from typing import Any

import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from perf.scores.tasks import SCORING_EPISODES, TASKS, Outcome, Point, Task

_EVALUATIONS = 50
_WIDE = {"policy_kwargs": {"net_arch": [256, 256]}}

SETTINGS: dict[str, dict[str, Any]] = {
    "dqn_cartpole": dict(
        _WIDE,
        learning_rate=2.3e-3,
        batch_size=64,
        buffer_size=100_000,
        learning_starts=1_000,
        gamma=0.99,
        target_update_interval=10,
        train_freq=256,
        gradient_steps=128,
        exploration_fraction=0.16,
        exploration_final_eps=0.04,
    ),
    "dqn_acrobot": dict(
        _WIDE,
        learning_rate=6.3e-4,
        batch_size=128,
        buffer_size=50_000,
        learning_starts=0,
        gamma=0.99,
        target_update_interval=250,
        train_freq=4,
        gradient_steps=-1,
        exploration_fraction=0.12,
        exploration_final_eps=0.1,
    ),
    "dqn_mountaincar": dict(
        _WIDE,
        learning_rate=4e-3,
        batch_size=128,
        buffer_size=10_000,
        learning_starts=1_000,
        gamma=0.98,
        target_update_interval=600,
        train_freq=16,
        gradient_steps=8,
        exploration_fraction=0.2,
        exploration_final_eps=0.07,
    ),
    "sac_pendulum": {"learning_rate": 1e-3},
    "ppo_cartpole": {
        "n_envs": 8,
        "n_steps": 32,
        "batch_size": 256,
        "gae_lambda": 0.8,
        "gamma": 0.98,
        "n_epochs": 20,
        "ent_coef": 0.0,
        "learning_rate": lambda remaining: 1e-3 * remaining,
        "clip_range": lambda remaining: 0.2 * remaining,
    },
    "ppo_hopper": {
        "normalize": True,
        "batch_size": 32,
        "n_steps": 512,
        "gamma": 0.999,
        "learning_rate": 9.80828e-05,
        "ent_coef": 0.00229519,
        "clip_range": 0.2,
        "n_epochs": 5,
        "gae_lambda": 0.99,
        "max_grad_norm": 0.7,
        "vf_coef": 0.835671,
        "policy_kwargs": {
            "log_std_init": -2,
            "ortho_init": False,
            "activation_fn": torch.nn.ReLU,
            "net_arch": {"pi": [256, 256], "vf": [256, 256]},
        },
    },
}


class Evaluations(BaseCallback):
    """Evaluates as `headrace run` does: it keeps the best policy, and stops at the target."""

    def __init__(self, task: Task, seed: int) -> None:
        super().__init__()
        self.curve: list[Point] = []
        self._task = task
        self._envs = make_vec_env(task.env, task.eval_episodes, seed=1_000 * (1 + seed))
        self._best: tuple[float, Any, Any] | None = None
        self._due = self._spent = 0.0

    def score(self) -> float:
        assert self._best is not None
        _, weights, moments = self._best
        self.model.policy.load_state_dict(weights)
        return self._mean_return(SCORING_EPISODES, moments)

    def _on_step(self) -> bool:
        if self.num_timesteps < self._due:
            return True
        self._due += self._task.steps / _EVALUATIONS
        return not (self._reaches_target() and self._reaches_target())

    def _reaches_target(self) -> bool:
        began = time.process_time()
        moments = copy.deepcopy(getattr(self.training_env, "obs_rms", None))
        mean = self._mean_return(self._task.eval_episodes, moments)
        self.curve.append(Point(began - self._spent, self.num_timesteps, mean))
        if self._best is None or mean >= self._best[0]:
            self._best = mean, copy.deepcopy(self.model.policy.state_dict()), moments
        self._spent += time.process_time() - began
        return mean >= self._task.target

    def _mean_return(self, episodes: int, moments: Any) -> float:
        envs = self._envs
        if moments is not None:
            envs = VecNormalize(envs, training=False, norm_reward=False)
            envs.obs_rms = moments
        returns, _ = evaluate_policy(self.model, envs, episodes, return_episode_rewards=True)
        return statistics.fmean(returns)


def train(task: Task, seed: int) -> Outcome:
    torch.set_num_threads(1)
    settings = dict(SETTINGS[task.name])
    envs = make_vec_env(task.env, settings.pop("n_envs", 1), seed=seed)
    if settings.pop("normalize", False):
        envs = VecNormalize(envs, gamma=settings["gamma"])
    algorithm = {"dqn": DQN, "sac": SAC, "ppo": PPO}[task.learner]
    evaluations = Evaluations(task, seed)
    algorithm("MlpPolicy", envs, seed=seed, device="cpu", **settings).learn(task.steps, evaluations)
    return Outcome(evaluations.curve, evaluations.score())


if __name__ == "__main__":
    print(json.dumps(dataclasses.asdict(train(TASKS[sys.argv[1]], int(sys.argv[2])))))
