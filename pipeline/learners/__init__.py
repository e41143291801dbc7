"""The small learners behind `headrace run`: DQN for discrete actions, SAC for continuous ones."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces
from torch import nn

from headrace import OptionError
from headrace.learners.dqn import DQN, DQNSettings
from headrace.learners.sac import SAC, SACSettings

__all__ = ["DQN", "SAC", "DQNSettings", "Learner", "SACSettings", "make_learner"]

Learner = DQN | SAC


def make_learner(
    observation_space: Space[Any],
    action_space: Space[Any],
    network: nn.Module | None = None,
    device: str = "cpu",
    **settings: Any,
) -> Learner:
    """Build the learner that suits the action space.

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
    if (
        isinstance(action_space, spaces.Box)
        and action_space.is_bounded()
        and np.issubdtype(action_space.dtype, np.floating)
    ):
        return SAC(observation_space, action_space, SACSettings(**settings), network, device)
    raise OptionError(
        f"No built-in learner acts in {action_space}: DQN needs a Discrete space, and SAC a Box of "
        "floats with finite bounds. Wrap the env, or collect with `headrace serve` and attach a "
        "learner of your own."
    )
