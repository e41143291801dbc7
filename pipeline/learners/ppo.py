"""Proximal policy optimisation (Schulman et al., 2017), on normalised observations and rewards."""

from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space
from tensordict import TensorDict
from torch import Tensor, nn

import headrace as hr
from headrace.learners.distributions import distribution_for
from headrace.learners.networks import (
    Observations,
    check_network,
    from_batch,
    is_greedy,
    normalization,
    tanh_network,
)
from headrace.storage import checks


@dataclass(frozen=True)
class PPOSettings:
    """Each rollout of `num_collectors * envs_per_collector * rollout_length` steps is used once.

    Attributes:
        learning_rate: Adam's first step size. It falls to 0 over the run, unless `anneal` is off.
        gae_lambda: From 0, which trusts the critic, to 1, which trusts only the rewards.
        clip: How far an action's probability ratio may move before its gradient stops.
        epochs: Passes over each rollout, in batches of `batch_size`.
        initial_std: Of continuous actions, as a share of half their range.
    """

    learning_rate: float = 1e-3
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    entropy_weight: float = 0.0
    max_grad_norm: float = 0.5
    epochs: int = 10
    batch_size: int = 256
    hidden_size: int = 64
    initial_std: float = 0.6
    anneal: bool = True
    envs_per_collector: int = 8
    rollout_length: int = 128

    def __post_init__(self) -> None:
        for name in ("clip", "max_grad_norm", "epochs", "initial_std"):
            checks.number(name, getattr(self, name), zero=False)
        checks.number("learning_rate", self.learning_rate, zero=False, maximum=1_000)
        checks.number("gamma", self.gamma, maximum=1)
        checks.whole("hidden_size", self.hidden_size, limit=32_768)
        checks.number("gae_lambda", self.gae_lambda, maximum=1)
        checks.number("entropy_weight", self.entropy_weight)


class StochasticPolicy(nn.Module):
    """What the collectors run. The normaliser's statistics are published with the weights."""

    def __init__(self, norm: nn.Module, network: nn.Module, distribution: nn.Module) -> None:
        super().__init__()
        self.norm, self.network, self.distribution = norm, network, distribution

    def forward(self, observations: Observations) -> Tensor:
        outputs = self.network(self.norm(observations))
        action: Tensor = self.distribution(outputs, greedy=is_greedy())
        return action

    def greedy(self, observations: Observations) -> Tensor:
        """The likeliest actions."""
        action: Tensor = self.distribution(self.network(self.norm(observations)), greedy=True)
        return action


class PPO(hr.Learner):
    """Trains `network`, which gives the logits of discrete actions, or the means of others."""

    Settings = PPOSettings
    on_policy = True
    policy: StochasticPolicy

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        settings: PPOSettings,
        network: nn.Module | None = None,
        device: str = "cpu",
    ) -> None:
        super().__init__()
        self.settings = settings
        norm, self.space = normalization(observation_space)
        self.distribution = distribution_for(action_space, settings.initial_std)
        width, hidden_size = self.distribution.width, settings.hidden_size
        if network is None:
            network = tanh_network(self.space, hidden_size, width, gain=0.01)
        check_network(network, self.space, [width], self.distribution.meaning, device)

        self.policy = StochasticPolicy(norm, network, self.distribution)
        self.critic = tanh_network(self.space, hidden_size, 1, gain=1.0)
        self.return_scale = hr.ReturnScale(settings.gamma, clip=10)
        self.to(device)
        self._weights = [weight for weight in self.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.Adam(self._weights, eps=1e-5, fused=True)

    def learn(self, batch: TensorDict) -> dict[str, Tensor]:
        settings = self.settings
        remaining = 1 - self.progress if settings.anneal else 1
        self.optimizer.param_groups[0]["lr"] = settings.learning_rate * remaining
        rows = self._with_advantages(batch)
        for _ in range(settings.epochs):
            for some in rows[torch.randperm(len(rows))].split(settings.batch_size):
                metrics = self._descend(some)
        # Only now, because the rollout's actions were chosen with the old statistics.
        if isinstance(self.policy.norm, hr.RunningNorm):
            self.policy.norm.update(batch["observation"])
        return metrics

    @torch.no_grad()
    def _with_advantages(self, rollout: TensorDict) -> TensorDict:
        """Generalised advantage estimation. A time limit bootstraps from the last observation."""
        gamma, rows = self.settings.gamma, rollout.reshape(-1)
        self.return_scale.update(rollout)
        reward = self.return_scale(rollout["next", "reward"]).squeeze(2)
        observation = self.policy.norm(rows["observation"])
        value, following = (
            self.critic(from_batch(self.space, each)).view(rollout.shape)
            for each in (observation, self.policy.norm(rows["next", "observation"]))
        )
        advantage = reward + gamma * following * ~rollout["next", "terminated"].squeeze(2) - value
        carry = gamma * self.settings.gae_lambda * ~rollout["next", "done"].squeeze(2)
        for time in reversed(range(rollout.shape[1] - 1)):
            advantage[:, time] += carry[:, time] * advantage[:, time + 1]

        outputs = self.policy.network(from_batch(self.space, observation))
        centred = advantage - advantage.mean()
        fields = {
            "observation": observation,
            "action": rows["action"],
            "log_prob": self.distribution.log_prob(outputs, rows["action"]),
            "advantage": (centred / (centred.square().mean().sqrt() + 1e-8)).flatten(),
            "value_target": (advantage + value).flatten(),
        }
        return TensorDict(fields, rows.shape)

    def _descend(self, rows: TensorDict) -> dict[str, Tensor]:
        settings, advantage = self.settings, rows["advantage"]
        observation = from_batch(self.space, rows["observation"])
        outputs = self.policy.network(observation)
        ratio = (self.distribution.log_prob(outputs, rows["action"]) - rows["log_prob"]).exp()
        clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
        gain = torch.minimum(ratio * advantage, clipped * advantage).mean()
        entropy = self.distribution.entropy(outputs)
        loss = nn.functional.mse_loss(self.critic(observation).squeeze(1), rows["value_target"])

        self.optimizer.zero_grad()
        (loss / 2 - gain - settings.entropy_weight * entropy).backward()
        nn.utils.clip_grad_norm_(self._weights, settings.max_grad_norm, foreach=True)
        self.optimizer.step()
        return {"loss": loss.detach(), "gain": gain.detach(), "entropy": entropy.detach()}
