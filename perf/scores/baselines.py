"""One run of Stable-Baselines3: `python -m perf.scores.baselines JOB`, where JOB is JSON."""

import copy
import dataclasses
import json
import statistics
import sys
import time
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn import dqn

from perf.scores import minatar
from perf.scores.tasks import SCORING_EPISODES, TASKS, Outcome, Point, Task
from perf.scores.zoo import ZOO


class SameInputs(BaseFeaturesExtractor):
    """What Headrace's networks begin with: bounded inputs in [-1, 1], or MinAtar's filters."""

    def __init__(self, space: Any) -> None:
        grid = len(space.shape) == 3
        super().__init__(space, minatar.GridFeatures.width if grid else space.shape[0])
        self.filters = minatar.GridFeatures(space) if grid else None
        bounded = (space.low > -1e4) & (space.high < 1e4)
        low, high = np.where(bounded, space.low, -1.0), np.where(bounded, space.high, 1.0)
        self.register_buffer("centre", torch.tensor((high + low) / 2).float())
        self.register_buffer("radius", torch.tensor((high - low) / 2).float())

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return self.filters(values) if self.filters else (values - self.centre) / self.radius


class _NormalizedReLU(torch.nn.Module):
    """That of Headrace's DQN. Importing it would add Headrace's imports to this side's time."""

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.layer_norm(features, features.shape[1:]).relu()


def same_settings(learner: str, ours: dict[str, Any]) -> dict[str, Any]:
    """Headrace's settings under Stable-Baselines3's names."""
    envs = ours["num_collectors"] * ours["envs_per_collector"]
    policy: dict[str, Any] = {"net_arch": [ours["hidden_size"]] * ours["hidden_layers"]}
    same = {name: ours[name] for name in ("learning_rate", "gamma", "batch_size")}
    same |= {"n_envs": envs, "policy_kwargs": policy}
    if learner == "ppo":
        return same | {
            "normalize": True,
            "learning_rate": f"{ours['learning_rate']}, annealed",
            "n_steps": ours["rollout_length"],
            "n_epochs": ours["epochs"],
            "gae_lambda": ours["gae_lambda"],
            "clip_range": ours["clip"],
            "clip_range_vf": ours["clip"] if ours["clip_value"] else None,
            "ent_coef": ours["entropy_weight"],
            "vf_coef": ours["value_weight"],
            "max_grad_norm": ours["max_grad_norm"],
        }
    policy["features_extractor_class"] = SameInputs
    steps_per_update = ours["batch_size"] / ours["samples_per_insert"]
    same |= {"buffer_size": ours["capacity"], "learning_starts": ours["random_steps"]}
    # DQN explores by keeping to one policy for a rollout, so it gets that too.
    every = ours["rollout_length"] if learner == "dqn" else 1
    same |= {"train_freq": every, "gradient_steps": round(every * envs / steps_per_update)}
    if learner == "dqn":
        policy["activation_fn"] = _NormalizedReLU if ours["layer_norm"] else torch.nn.ReLU
        exploring = ours["random_steps"] + ours["exploration_updates"] * steps_per_update
        return same | {
            "target_update_interval": round(ours["target_interval"] * steps_per_update),
            "exploration_fraction": exploring / ours["total_steps"],
            "exploration_final_eps": ours["final_epsilon"],
            "max_grad_norm": ours["max_grad_norm"],
        }
    if learner == "sac":
        return same | {"tau": ours["tau"], "ent_coef": f"auto_{ours['initial_alpha']}"}
    return same | {
        "tau": ours["tau"],
        "noise": ours["exploration_noise"],
        "policy_delay": ours["policy_delay"],
        "target_policy_noise": ours["target_noise"],
        "target_noise_clip": ours["target_noise_clip"],
    }


def _envs(task: Task, count: int, seed: int, limit: int | None = None) -> Any:
    if task.env.startswith("MinAtar/"):
        minatar.make_env()  # It registers the id.
    arguments = {"max_episode_steps": limit} if limit else {}
    return make_vec_env(task.env, count, seed=seed, env_kwargs=arguments)


class Evaluations(BaseCallback):
    """Evaluates as `headrace run` does: it keeps the best policy, and stops at the target."""

    def __init__(self, task: Task, ours: dict[str, Any], seed: int, launched: float) -> None:
        super().__init__()
        self.curve: list[Point] = []
        self._ours, self._launched, self._due = ours, launched, 0
        self._envs = _envs(task, ours["eval_episodes"], 1_000 * (1 + seed), ours["eval_max_steps"])
        self._best: tuple[float, Any, Any] | None = None

    def score(self) -> float:
        assert self._best is not None
        _, weights, moments = self._best
        self.model.policy.load_state_dict(weights)
        return self._mean_return(SCORING_EPISODES, moments)

    def _on_step(self) -> bool:
        if self.num_timesteps < self._due:
            return True
        self._due += self._ours["eval_interval"]
        return not (self._reaches_target() and self._reaches_target())

    def _on_training_end(self) -> None:
        if self.num_timesteps >= self._ours["total_steps"]:
            self._reaches_target()

    def _reaches_target(self) -> bool:
        moments = copy.deepcopy(getattr(self.training_env, "obs_rms", None))
        mean = self._mean_return(self._ours["eval_episodes"], moments)
        self.curve.append(Point(time.time() - self._launched, self.num_timesteps, mean))
        if self._best is None or mean >= self._best[0]:
            self._best = mean, copy.deepcopy(self.model.policy.state_dict()), moments
        return bool(mean >= self._ours["target_return"])

    def _mean_return(self, episodes: int, moments: Any) -> float:
        envs = self._envs
        if moments is not None:
            envs = VecNormalize(envs, training=False, norm_reward=False)
            envs.obs_rms = moments
        returns, _ = evaluate_policy(self.model, envs, episodes, return_episode_rewards=True)
        return statistics.fmean(returns)


def train(task: Task, seed: int, tuned: bool, ours: dict[str, Any], launched: float) -> Outcome:
    torch.set_num_threads(1)
    settings = dict(ZOO[task.name]) if tuned else same_settings(task.learner, ours)
    for name, value in settings.items():
        if isinstance(value, str) and value.endswith(", annealed"):
            settings[name] = LinearSchedule(float(value.partition(",")[0]), 0.0, 1.0)
    if task.learner == "dqn" and not (tuned or ours["huber"]):
        # Its DQN has no setting for the squared error.
        dqn.F = SimpleNamespace(smooth_l1_loss=torch.nn.functional.mse_loss)
    envs = _envs(task, settings.pop("n_envs", 1), seed)
    if settings.pop("normalize", False):
        envs = VecNormalize(envs, gamma=settings["gamma"])
    if noise := settings.pop("noise", None):
        zeros = np.zeros(envs.action_space.shape)
        settings["action_noise"] = NormalActionNoise(zeros, zeros + noise)
    algorithm = {"dqn": DQN, "sac": SAC, "td3": TD3, "ppo": PPO}[task.learner]
    evaluations = Evaluations(task, ours, seed, launched)
    model = algorithm("MlpPolicy", envs, seed=seed, device="cpu", **settings)
    model.learn(ours["total_steps"], evaluations)
    return Outcome(evaluations.curve, evaluations.score())


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    outcome = train(TASKS[job["task"]], job["seed"], job["tuned"], job["settings"], job["at"])
    print(json.dumps(dataclasses.asdict(outcome)))
