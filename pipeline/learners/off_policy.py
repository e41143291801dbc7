"""What DQN and SAC share: their settings, a target network, and the steps of an update."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space
from tensordict import TensorDictBase
from torch import Tensor, nn

import headrace as hr
from headrace.learners.networks import Observations, from_batch
from headrace.storage import checks


@dataclass(frozen=True)
class OffPolicySettings:
    """An update's settings. Each learner adds its own, and defaults for the pipeline's options.

    Attributes:
        learning_rate: Adam's step size.
        gamma: The discount.
        n_step: Rewards summed before the target network takes over.
        batch_size: Rows in one update.
        hidden_size: Width of the two hidden layers in the networks that the learner builds.
        tau: How far the target network moves towards the trained one at each update.
    """

    learning_rate: float = 1e-3
    gamma: float = 0.99
    n_step: int = 3
    batch_size: int = 128
    hidden_size: int = 128
    tau: float = 0.01

    def __post_init__(self) -> None:
        checks.number("learning_rate", self.learning_rate, zero=False, maximum=1_000)
        checks.number("gamma", self.gamma, maximum=1)
        checks.whole("n_step", self.n_step, limit=100_000)
        checks.whole("hidden_size", self.hidden_size, limit=32_768)
        checks.number("tau", self.tau, maximum=1)


class OffPolicyLearner(hr.Learner):
    """A learner whose `target` network trails the one that estimates values."""

    updates: Tensor

    def __init__(
        self, observation_space: Space[Any], settings: OffPolicySettings, device: str
    ) -> None:
        super().__init__()
        self.observation_space = observation_space
        self.settings = settings
        self.device = torch.device(device)
        self.optimizers: list[torch.optim.Optimizer] = []
        self.register_buffer("updates", torch.tensor(0))

    def sample_options(self) -> dict[str, float]:
        return {"n_step": self.settings.n_step, "gamma": self.settings.gamma}

    def policy_to_save(self) -> nn.Module:
        return self.policy.get_submodule("network")

    def _add_target(self, trained: nn.Module) -> None:
        self.target = copy.deepcopy(trained).requires_grad_(False)
        self._trailing = list(zip(self.target.parameters(), trained.parameters(), strict=True))

    def _add_optimizer(self, weights: Iterable[Tensor]) -> torch.optim.Optimizer:
        self.optimizers.append(torch.optim.Adam(weights, self.settings.learning_rate, fused=True))
        return self.optimizers[-1]

    def _observations(self, batch: TensorDictBase) -> tuple[Observations, Observations]:
        """Each row's observation, and the one that follows it."""
        space = self.observation_space
        observation = from_batch(space, batch["observation"])
        return observation, from_batch(space, batch["next", "observation"])

    @torch.no_grad()
    def _end_update(self) -> None:
        for target, trained in self._trailing:
            target.lerp_(trained, self.settings.tau)
        self.updates += 1


def td_target(batch: TensorDictBase, future: Tensor) -> Tensor:
    """Each row's reward, plus the discounted value of what follows it. Both are `[batch]`."""
    target: Tensor = batch["next", "reward"].squeeze(1) + batch["discount"].squeeze(1) * future
    return target


def td_loss(batch: TensorDictBase, error: Tensor) -> Tensor:
    """The mean squared error, with each row's importance weight if it has one."""
    loss: Tensor = (batch.get("priority_weight", 1.0) * error.square()).mean()
    return loss


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """Take a gradient step. Only the optimizer's own weights get gradients."""
    weights = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    loss.backward(inputs=[weight for weight in weights if weight.requires_grad])
    optimizer.step()
