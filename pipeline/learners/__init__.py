"""The learners that come with `headrace run`. Each is an `hr.Learner`, as a user's own is."""

from typing import Any

from gymnasium import Space, spaces
from torch import nn

from headrace import OptionError
from headrace.learner import Learner
from headrace.learners.dqn import DQN, DQNSettings
from headrace.learners.ppo import PPO, PPOSettings
from headrace.learners.sac import SAC, SACSettings, is_bounded_box

__all__ = [
    "DQN",
    "PPO",
    "SAC",
    "DQNSettings",
    "Learner",
    "PPOSettings",
    "SACSettings",
    "make_learner",
]

BUILT_IN: dict[str, type[Learner]] = {"dqn": DQN, "sac": SAC, "ppo": PPO}


def default_for(action_space: Space[Any]) -> str:
    """The name of the learner that `headrace run` picks."""
    if isinstance(action_space, spaces.Discrete):
        return "dqn"
    return "sac" if is_bounded_box(action_space) else "ppo"


def make_learner(
    observation_space: Space[Any],
    action_space: Space[Any],
    network: nn.Module | None = None,
    device: str = "cpu",
    **settings: Any,
) -> DQN | SAC:
    """Build the off-policy learner that suits the action space.

    Args:
        observation_space: One env's observations.
        action_space: One env's actions.
        network: The network to train, in place of the learner's own.
        device: Where the learner computes.
        settings: Fields of `DQNSettings` or `SACSettings`.

    Raises:
        OptionError: Neither learner can act in this space, or `network` doesn't fit it.
    """
    if isinstance(action_space, spaces.Discrete):
        return DQN(observation_space, action_space, DQNSettings(**settings), network, device)
    if is_bounded_box(action_space):
        return SAC(observation_space, action_space, SACSettings(**settings), network, device)
    raise OptionError(
        f"Neither DQN nor SAC acts in {action_space}: DQN needs a Discrete space, and SAC a Box of "
        "floats with finite bounds. Use PPO, wrap the env, or collect with `headrace serve` and "
        "attach a learner of your own."
    )
