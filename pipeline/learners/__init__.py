"""The learners that come with `headrace run`. Each is an `hr.Learner`, as a user's own is."""

from typing import Any

from gymnasium import Space, spaces

from headrace.learner import Learner
from headrace.learners.distributions import is_bounded_box
from headrace.learners.dqn import DQN, DQNSettings
from headrace.learners.ppo import PPO, PPOSettings
from headrace.learners.sac import SAC, SACSettings
from headrace.learners.td3 import TD3, TD3Settings

__all__ = [
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "DQNSettings",
    "Learner",
    "PPOSettings",
    "SACSettings",
    "TD3Settings",
]

BUILT_IN: dict[str, type[Learner]] = {"dqn": DQN, "sac": SAC, "td3": TD3, "ppo": PPO}


def default_for(action_space: Space[Any]) -> str:
    """The name of the learner that `headrace run` picks."""
    if isinstance(action_space, spaces.Discrete):
        return "dqn"
    return "sac" if is_bounded_box(action_space) else "ppo"
