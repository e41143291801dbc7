"""The interface between `headrace run` and the algorithm that it trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, SupportsFloat

from tensordict import TensorDict
from torch import Tensor, nn

from headrace.actors.options import Acting, Recording


@dataclass(frozen=True)
class _NoSettings:
    pass


class Learner(nn.Module, ABC):
    """An algorithm for `headrace run --learner module:Class`. Set `policy`, and write `learn`.

    The run calls the constructor with those of `observation_space`, `action_space`, `settings`,
    `network` and `device` that it takes. It then calls `learn` with each batch, and publishes,
    evaluates and saves the policy. A checkpoint holds the state dict, and that of each optimizer
    and scheduler that is an attribute of it or of a submodule, or in a list or dict that is.

    Attributes:
        policy: What the collectors run: a module from observations to actions.
        Settings: A dataclass. Each field is a flag, and a key of the config.
        on_policy: Learn from the newest policy's `[envs, time]` rollouts, with no replay buffer.
        progress: The share of the run's steps that has been collected, for schedules.
        acting: How the collectors run the policy, as in `Pipeline`. So are `recording` and, if
            the learner has one, `postprocess`.
        buffer_options: Arguments for the `ReplayBuffer`, such as its `sampler`. Flags win.
        publish_interval: Batches between two versions of the policy.
    """

    policy: nn.Module
    Settings: ClassVar[type[Any]] = _NoSettings
    on_policy: ClassVar[bool] = False
    progress: float = 0.0
    acting: Acting = Acting()
    recording: Recording = Recording()
    postprocess: Callable[..., Any] | None  # A default here would hide one that is a module.
    buffer_options: Mapping[str, Any] = MappingProxyType({})
    publish_interval: int = 16

    @abstractmethod
    def learn(self, batch: TensorDict) -> Mapping[str, SupportsFloat] | None:
        """Learn from one batch or rollout, and return figures to log.

        With priorities, set `batch["td_error"]`. Its size becomes each row's priority. A
        sequence gets the largest of its steps'.
        """

    def sample_options(self) -> Mapping[str, Any]:
        """Options of `sample` for each batch, such as `n_step` or `beta`. They may change."""
        return {}

    def greedy_weights(self) -> Mapping[str, Tensor]:
        """Entries of the policy's state dict to replace in evaluations, such as an epsilon of 0."""
        return {}

    def policy_to_save(self) -> nn.Module:
        """The part of the policy whose state dict goes to `policy.pt` and `best.pt`."""
        return self.policy
