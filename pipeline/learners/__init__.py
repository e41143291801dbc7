"""The learners that come with `headrace run`. Each is an `hr.Learner`, as a user's own is."""

from typing import Any

from gymnasium import Space, spaces

from headrace.learner import Learner
from headrace.learners.dqn import DQN, DQNSettings
from headrace.learners.ppo import PPO, PPOSettings
from headrace.learners.sac import SAC, SACSettings, is_bounded_box

__all__ = ["DQN", "PPO", "SAC", "DQNSettings", "Learner", "PPOSettings", "SACSettings"]

BUILT_IN: dict[str, type[Learner]] = {"dqn": DQN, "sac": SAC, "ppo": PPO}


def default_for(action_space: Space[Any]) -> str:
    """The name of the learner that `headrace run` picks."""
    if isinstance(action_space, spaces.Discrete):
        return "dqn"
    return "sac" if is_bounded_box(action_space) else "ppo"
