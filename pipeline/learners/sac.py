"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space, spaces
from tensordict import TensorDictBase
from torch import Tensor, nn

from headrace import OptionError
from headrace.learners.distributions import (
    Bounds,
    BuiltInPolicy,
    ignore_saved_bounds,
    is_bounded_box,
)
from headrace.learners.networks import Observations, check_network, default_network
from headrace.learners.updates import (
    Critics,
    Figures,
    OffPolicyLearner,
    OffPolicySettings,
    adam,
    compiled,
    descend,
    td_target,
    weighted_mean,
)
from headrace.storage import checks


@dataclass(frozen=True, kw_only=True)
class SACSettings(OffPolicySettings):
    """SAC's settings.

    Attributes:
        critic_learning_rate: The critics' step size, if it isn't `learning_rate`.
        tau: How far the target critics move towards the trained ones at each update.
        initial_alpha: The entropy's weight at the start.
    """

    batch_size: int = 256
    samples_per_insert: float = 256.0
    random_steps: int = 1_000
    envs_per_collector: int = 4
    rollout_length: int = 8
    critic_learning_rate: float | None = None
    tau: float = 0.005
    initial_alpha: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.critic_learning_rate is not None:
            checks.number("critic_learning_rate", self.critic_learning_rate, zero=False)
        checks.number("tau", self.tau, maximum=1)
        checks.number("initial_alpha", self.initial_alpha, zero=False)


class SquashedGaussian(BuiltInPolicy):
    """A Gaussian, squashed by tanh and stretched to the action space."""

    def __init__(self, network: nn.Module, space: spaces.Box) -> None:
        super().__init__()
        self.network, self.bounds = network, Bounds(space)
        self.size = self.bounds.size
        self.log_std = nn.Parameter(torch.zeros(self.size))  # For a network that gives only means.
        ignore_saved_bounds(self)

    def act(self, observations: Observations, mask: Any, greedy: bool) -> Tensor:
        mean, log_std = self._gaussian(observations)
        drawn = mean if greedy else mean + log_std.exp() * torch.randn_like(mean)
        return self.bounds.stretch(drawn.tanh())

    def draw(self, observations: Observations) -> tuple[Tensor, Tensor]:
        """Actions in [-1, 1], `[batch, size]`, and their log densities, `[batch]`."""
        mean, log_std = self._gaussian(observations)
        noise = torch.randn_like(mean)
        action = (mean + log_std.exp() * noise).tanh()
        gaussian = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        return action, (gaussian - (1 + 1e-6 - action.square()).log()).sum(dim=1)

    def _gaussian(self, observations: Observations) -> tuple[Tensor, Tensor]:
        outputs: Tensor = self.network(observations)
        log_std = outputs[:, self.size :] if outputs.shape[1] > self.size else self.log_std
        return outputs[:, : self.size], log_std.clamp(-20, 2)


class SAC(OffPolicyLearner):
    """Trains `network`, which gives the means, then optionally the log standard deviations."""

    Settings = SACSettings
    settings: SACSettings
    policy: SquashedGaussian

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        settings: SACSettings,
        network: nn.Module | None = None,
        device: str = "cpu",
    ) -> None:
        super().__init__(observation_space, settings)
        if not is_bounded_box(action_space):
            raise OptionError(f"SAC needs a Box of floats with finite bounds, not {action_space}.")
        size = math.prod(action_space.shape)
        if network is None:
            sizes = settings.hidden_size, settings.hidden_layers
            network = default_network(observation_space, *sizes, 2 * size)
        meaning = "the action's means, or its means and then log standard deviations"
        check_network(network, observation_space, [size, 2 * size], meaning, device)

        self.policy = SquashedGaussian(network, action_space).to(device)
        self.critics = Critics(observation_space, size, settings).to(device)
        self.log_alpha = nn.Parameter(torch.tensor(settings.initial_alpha, device=device).log())
        self.target = self._target_of(self.critics)
        critic_rate = settings.critic_learning_rate or settings.learning_rate
        self.optimizers += [
            adam(self.critics.parameters(), critic_rate, settings),
            adam([*self.policy.parameters(), self.log_alpha], settings.learning_rate, settings),
        ]
        self._step = compiled(self._update, settings, device)

    def learn(self, batch: TensorDictBase) -> Figures:
        figures = self._step(batch)
        self._count_update()
        if "priority_weight" in batch:
            batch["td_error"] = figures["td_error"]
        return figures

    def _update(self, batch: TensorDictBase) -> Figures:
        observation, following = self._observations(batch)
        critic_optimizer, actor_optimizer = self.optimizers
        alpha = self.log_alpha.detach().exp()

        with torch.no_grad():
            action, log_density = self.policy.draw(following)
            future = self.target(following, action).amin(dim=0) - alpha * log_density
            target = td_target(batch, future)
        error = self.critics(observation, self.policy.bounds.shrink(batch["action"])) - target
        critic_loss = weighted_mean(batch, error.square())
        descend(critic_optimizer, critic_loss)

        action, log_density = self.policy.draw(observation)
        actor_loss = (alpha * log_density - self.critics(observation, action).amin(dim=0)).mean()
        entropy = -log_density.detach().mean()
        alpha_loss = self.log_alpha * (entropy + self.policy.size)  # Aims at an entropy of -size.
        descend(actor_optimizer, actor_loss + alpha_loss)

        self._move_targets(self.settings.tau)
        figures = {"loss": critic_loss.detach(), "value": target, "entropy": entropy}
        return figures | {"alpha": alpha, "td_error": error.detach().abs().mean(dim=0)}
