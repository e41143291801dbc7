"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

import math
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from gymnasium import Space, spaces
from tensordict import TensorDictBase
from torch import Tensor, nn

from headrace import OptionError
from headrace.learners.networks import (
    Observations,
    check_network,
    default_network,
    encoder,
    is_greedy,
    mlp,
)
from headrace.learners.off_policy import (
    OffPolicyLearner,
    OffPolicySettings,
    descend,
    td_loss,
    td_target,
)
from headrace.storage import checks


@dataclass(frozen=True)
class SACSettings(OffPolicySettings):
    """`initial_alpha` is the entropy's weight at the start."""

    initial_alpha: float = 0.2
    samples_per_insert: float = 32.0
    random_steps: int = 1_000
    envs_per_collector: int = 4
    rollout_length: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("initial_alpha", self.initial_alpha, zero=False)


def is_bounded_box(space: Space[Any]) -> TypeGuard[spaces.Box]:
    return isinstance(space, spaces.Box) and space.dtype.kind == "f" and space.is_bounded()


class SquashedGaussian(nn.Module):
    """What the collectors run: a Gaussian, squashed by tanh and stretched to the action space."""

    low: Tensor
    high: Tensor

    def __init__(self, network: nn.Module, space: spaces.Box) -> None:
        super().__init__()
        self.network = network
        self.shape = space.shape
        self.size = math.prod(space.shape)
        self.log_std = nn.Parameter(torch.zeros(self.size))  # For a network that gives only means.
        self.register_buffer("low", torch.tensor(space.low, dtype=torch.float32).flatten())
        self.register_buffer("high", torch.tensor(space.high, dtype=torch.float32).flatten())

    def forward(self, observations: Observations) -> Tensor:
        if is_greedy():
            return self.greedy(observations)
        return self.stretch(self.draw(observations)[0])

    def greedy(self, observations: Observations) -> Tensor:
        """The actions at the Gaussian's mean."""
        return self.stretch(self.network(observations)[:, : self.size].tanh())

    def draw(self, observations: Observations) -> tuple[Tensor, Tensor]:
        """Actions in [-1, 1], `[batch, size]`, and their log densities, `[batch]`."""
        outputs: Tensor = self.network(observations)
        mean = outputs[:, : self.size]
        log_std = outputs[:, self.size :] if outputs.shape[1] > self.size else self.log_std
        log_std = log_std.clamp(-5, 2)
        noise = torch.randn_like(mean)
        action = (mean + log_std.exp() * noise).tanh()
        gaussian = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        return action, (gaussian - (1 + 1e-6 - action.square()).log()).sum(dim=1)

    def stretch(self, action: Tensor) -> Tensor:
        """From [-1, 1] to the action space."""
        return self.low.lerp(self.high, (action + 1) / 2).reshape(-1, *self.shape)

    def shrink(self, action: Tensor) -> Tensor:
        """From the action space to [-1, 1]."""
        span = (self.high - self.low).clamp(min=1e-8)
        return 2 * (action.reshape(-1, self.size).float() - self.low) / span - 1


class Critics(nn.Module):
    """Two estimates of an action's value, `[2, batch]`."""

    def __init__(self, space: Space[Any], action_size: int, hidden_size: int) -> None:
        super().__init__()
        self.encoder = encoder(space)
        inputs = self.encoder.width + action_size
        self.heads = nn.ModuleList(mlp(inputs, hidden_size, 1) for _ in range(2))

    def forward(self, observations: Observations, action: Tensor) -> Tensor:
        inputs = torch.cat([self.encoder(observations), action], dim=1)
        return torch.stack([head(inputs) for head in self.heads]).squeeze(2)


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
        super().__init__(observation_space, settings, device)
        if not is_bounded_box(action_space):
            raise OptionError(f"SAC needs a Box of floats with finite bounds, not {action_space}.")
        size = math.prod(action_space.shape)
        if network is None:
            network = default_network(observation_space, settings.hidden_size, 2 * size)
        meaning = "the action's means, or its means and then log standard deviations"
        check_network(network, observation_space, [size, 2 * size], meaning, device)

        self.policy = SquashedGaussian(network, action_space).to(device)
        self.critics = Critics(observation_space, size, settings.hidden_size).to(device)
        self.log_alpha = nn.Parameter(torch.tensor(settings.initial_alpha, device=device).log())
        self._add_target(self.critics)
        trainable = [weight for weight in self.policy.parameters() if weight.requires_grad]
        self._critic_optimizer = self._add_optimizer(self.critics.parameters())
        self._actor_optimizer = self._add_optimizer([*trainable, self.log_alpha])

    def learn(self, batch: TensorDictBase) -> dict[str, Tensor]:
        observation, following = self._observations(batch)
        alpha = self.log_alpha.detach().exp()

        with torch.no_grad():
            action, log_density = self.policy.draw(following)
            future = self.target(following, action).amin(dim=0) - alpha * log_density
            target = td_target(batch, future)
        error = self.critics(observation, self.policy.shrink(batch["action"])) - target
        critic_loss = td_loss(batch, error)
        descend(self._critic_optimizer, critic_loss)

        action, log_density = self.policy.draw(observation)
        actor_loss = (alpha * log_density - self.critics(observation, action).amin(dim=0)).mean()
        entropy = -log_density.detach().mean()
        alpha_loss = self.log_alpha * (entropy + self.policy.size)  # Aims at an entropy of -size.
        descend(self._actor_optimizer, actor_loss + alpha_loss)

        self._end_update()
        batch["td_error"] = error.detach().abs().mean(dim=0)
        return {"loss": critic_loss.detach(), "value": target.mean(), "entropy": entropy}
