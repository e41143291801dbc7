"""Twin delayed deep deterministic policy gradients (Fujimoto et al., 2018)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space, spaces
from tensordict import TensorDictBase
from torch import Tensor, nn

from headrace import OptionError
from headrace.learners.distributions import Bounds, BuiltInPolicy, is_bounded_box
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
class TD3Settings(OffPolicySettings):
    """TD3's settings. Each noise is a deviation, as a share of half the actions' range.

    Attributes:
        tau: How far the target networks move at each update of the actor.
        exploration_noise: Added to the actions that the collectors take.
        target_noise: Added to the target's action, and clipped at `target_noise_clip`.
        policy_delay: Updates of the critics for each one of the actor.
    """

    batch_size: int = 256
    samples_per_insert: float = 256.0
    random_steps: int = 1_000
    envs_per_collector: int = 4
    rollout_length: int = 8
    tau: float = 0.005
    exploration_noise: float = 0.1
    target_noise: float = 0.2
    target_noise_clip: float = 0.5
    policy_delay: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("tau", self.tau, maximum=1)
        for name in ("exploration_noise", "target_noise", "target_noise_clip"):
            checks.number(name, getattr(self, name))
        checks.whole("policy_delay", self.policy_delay)


class NoisyActor(BuiltInPolicy):
    """The network's action, squashed by tanh, with Gaussian noise."""

    def __init__(self, network: nn.Module, space: spaces.Box, noise: float) -> None:
        super().__init__()
        self.network, self.bounds, self.noise = network, Bounds(space), noise

    def act(self, observations: Observations, mask: Any, greedy: bool) -> Tensor:
        action = self.network(observations).tanh()
        if not greedy:
            action = action + self.noise * torch.randn_like(action)
        return self.bounds.stretch(action)


class TD3(OffPolicyLearner):
    """Trains `network`, which gives the action before tanh."""

    Settings = TD3Settings
    settings: TD3Settings
    policy: NoisyActor

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        settings: TD3Settings,
        network: nn.Module | None = None,
        device: str = "cpu",
    ) -> None:
        super().__init__(observation_space, settings)
        if not is_bounded_box(action_space):
            raise OptionError(f"TD3 needs a Box of floats with finite bounds, not {action_space}.")
        size = math.prod(action_space.shape)
        if network is None:
            sizes = settings.hidden_size, settings.hidden_layers
            network = default_network(observation_space, *sizes, size)
        check_network(network, observation_space, [size], "the action before tanh", device)

        self.policy = NoisyActor(network, action_space, settings.exploration_noise).to(device)
        self.critics = Critics(observation_space, size, settings).to(device)
        self.target_network = self._target_of(network)
        self.target_critics = self._target_of(self.critics)
        for module in (self.critics, network):
            self.optimizers.append(adam(module.parameters(), settings.learning_rate, settings))
        self._critic_step = compiled(self._update_critics, settings, device)
        self._actor_step = compiled(self._update_actor, settings, device)

    def learn(self, batch: TensorDictBase) -> Figures:
        figures = self._critic_step(batch)
        self._count_update()
        if self.count % self.settings.policy_delay == 0:
            figures = figures | self._actor_step(batch)
        if "priority_weight" in batch:
            batch["td_error"] = figures["td_error"]
        return figures

    def _update_critics(self, batch: TensorDictBase) -> Figures:
        settings, limit = self.settings, self.settings.target_noise_clip
        observation, following = self._observations(batch)
        with torch.no_grad():
            action = self.target_network(following).tanh()
            noise = (settings.target_noise * torch.randn_like(action)).clamp(-limit, limit)
            future = self.target_critics(following, (action + noise).clamp(-1, 1)).amin(dim=0)
            target = td_target(batch, future)
        error = self.critics(observation, self.policy.bounds.shrink(batch["action"])) - target
        loss = weighted_mean(batch, error.square().sum(dim=0))
        descend(self.optimizers[0], loss)
        return {
            "loss": loss.detach(),
            "value": target,
            "td_error": error.detach().abs().mean(dim=0),
        }

    def _update_actor(self, batch: TensorDictBase) -> Figures:
        observation, _ = self._observations(batch)
        loss = -self.critics(observation, self.policy.network(observation).tanh(), count=1).mean()
        descend(self.optimizers[1], loss)
        self._move_targets(self.settings.tau)
        return {"actor_loss": loss.detach()}
