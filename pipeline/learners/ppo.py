"""Proximal policy optimisation (Schulman et al., 2017), with the details of its authors' code."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space, spaces
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

import headrace as hr
from headrace.learners.distributions import (
    MASK,
    BuiltInPolicy,
    Categoricals,
    ClippedGaussian,
    check_mask,
    distribution_for,
    legal_flags,
)
from headrace.learners.networks import Observations, check_network, default_network, from_batch
from headrace.learners.updates import Figures, UpdateSettings, adam, compiled, descend
from headrace.storage import checks

_CLIP = 10.0  # Of normalised observations and scaled rewards.


@dataclass(frozen=True, kw_only=True)
class PPOSettings(UpdateSettings):
    """Each rollout of `num_collectors * envs_per_collector * rollout_length` steps is used once.

    Attributes:
        anneal: The learning rate falls to 0 over the run.
        epochs: Passes over each rollout, in minibatches of `batch_size`.
        gae_lambda: From 0, which trusts the critic, to 1, which trusts only the rewards.
        clip: How far an action's probability ratio may move before its gradient stops.
        clip_value: The same limit holds for how far a value moves.
        value_weight: The weight of the critic's mean squared error in the loss.
        normalize_advantages: Over which rows they get a mean of 0 and a deviation of 1.
        normalize_observations: By their running mean and deviation, if they are a Box of floats.
        scale_rewards: Divide them by the running deviation of the discounted return.
        shared_layers: The critic is a linear layer on the default network's last hidden one.
        initial_std: Of continuous actions, as a share of half their range.
        tail_probability: An action on a bound counts with its whole tail, which is a variation.
        info_mask: Obey `info["action_mask"]`. The run sets it for an env that gives one.
    """

    hidden_size: int = 64
    batch_size: int = 256
    envs_per_collector: int = 8
    rollout_length: int = 64
    anneal: bool = True
    epochs: int = 10
    gae_lambda: float = 0.95
    clip: float = 0.2
    clip_value: bool = False
    value_weight: float = 0.5
    entropy_weight: float = 0.0
    max_grad_norm: float = 0.5
    normalize_advantages: Literal["minibatch", "rollout"] = "minibatch"
    normalize_observations: bool = True
    scale_rewards: bool = True
    activation: Literal["tanh", "relu"] = "tanh"
    shared_layers: bool = False
    initial_std: float = 1.0
    tail_probability: bool = False
    info_mask: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("clip", "max_grad_norm", "epochs", "initial_std", "value_weight"):
            checks.number(name, getattr(self, name), zero=False)
        checks.number("gae_lambda", self.gae_lambda, maximum=1)
        checks.number("entropy_weight", self.entropy_weight)


class StochasticActor(BuiltInPolicy):
    """The normaliser's statistics are published with the weights."""

    def __init__(
        self, norm: nn.Module, network: nn.Module, distribution: Categoricals | ClippedGaussian
    ) -> None:
        super().__init__()
        self.norm, self.network, self.distribution = norm, network, distribution

    def act(self, observations: Observations, mask: Any, greedy: bool) -> Tensor:
        outputs = self.network(self.norm(observations))
        outputs = self.distribution.masked(outputs, legal_flags(observations, mask))
        action: Tensor = self.distribution(outputs, greedy)
        return action


def _network(space: Space[Any], settings: PPOSettings, outputs: int, gain: float) -> nn.Sequential:
    """One with orthogonal weights. `gain` scales those of the last layer."""
    activation = nn.Tanh if settings.activation == "tanh" else nn.ReLU
    sizes = settings.hidden_size, settings.hidden_layers
    network = default_network(space, *sizes, outputs, activation)
    *hidden, last = (each for each in network.modules() if isinstance(each, nn.Linear | nn.Conv2d))
    for layer in hidden:
        _orthogonal(layer, math.sqrt(2))
    _orthogonal(last, gain)
    return network


def _orthogonal(layer: Any, gain: float) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def _normalized(advantage: Tensor) -> Tensor:
    return (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)


class PPO(hr.Learner):
    """Trains `network`, which gives the logits of discrete actions, or the means of others."""

    Settings = PPOSettings
    on_policy = True
    policy: StochasticActor

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        settings: PPOSettings,
        network: nn.Module | None = None,
        device: str = "cpu",
    ) -> None:
        super().__init__()
        self.settings, self.space = settings, observation_space
        norm: nn.Module = nn.Identity()
        floats = isinstance(self.space, spaces.Box) and self.space.dtype.kind == "f"
        if floats and settings.normalize_observations:
            shape = self.space.shape or ()
            # Collectors have checked the values, and a second check would wait for the device.
            norm = hr.RunningNorm(shape, clip=_CLIP, allow_nan=True)
            self.space = spaces.Box(-np.inf, np.inf, shape)
        distribution = distribution_for(
            action_space, settings.initial_std, settings.tail_probability
        )
        if network is None:
            network = _network(self.space, settings, distribution.width, gain=0.01)
        elif settings.shared_layers:
            raise hr.OptionError("With --policy, the critic can't share: pass --no-shared-layers.")
        check_network(network, self.space, [distribution.width], distribution.meaning, device)
        if distribution.flags:
            check_mask(observation_space, distribution.flags)

        self.distribution, self.policy = distribution, StochasticActor(norm, network, distribution)
        if settings.info_mask:
            self.recording = self.policy.read_mask_from_info(self.space, distribution.flags)
        if settings.shared_layers:
            self.critic = _orthogonal(nn.Linear(settings.hidden_size, 1), gain=1.0)
        else:
            self.critic = _network(self.space, settings, 1, gain=1.0)
        self.return_scale = hr.RunningNorm((), allow_nan=True)
        self._returns = torch.zeros(0)  # Each env's discounted return so far.
        self.to(device)
        self.optimizer = adam(self.parameters(), settings.learning_rate, settings, eps=1e-5)
        if settings.compile_update != "none":  # It follows a changing rate only in a tensor.
            rate = torch.tensor(settings.learning_rate, device=device)
            self.optimizer.param_groups[0]["lr"] = rate
        self._step = compiled(self._update, settings, device)

    def get_extra_state(self) -> Tensor:
        return self._returns

    def set_extra_state(self, state: Tensor) -> None:
        self._returns = state

    def learn(self, batch: TensorDict) -> Figures:
        settings = self.settings
        remaining = 1 - self.progress if settings.anneal else 1
        group, rate = self.optimizer.param_groups[0], settings.learning_rate * remaining
        group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        rows = self._with_advantages(batch)
        if settings.compile_update == "cudagraph" and len(rows) % settings.batch_size:
            raise hr.OptionError(f"For 'cudagraph', batch_size must divide {len(rows)} steps.")
        for _ in range(settings.epochs):
            order = torch.randperm(len(rows), device=rows["value"].device)
            for minibatch in rows[order].split(settings.batch_size):
                figures = self._step(minibatch)
        # Only now, because the rollout's actions were chosen with the old statistics.
        if isinstance(self.policy.norm, hr.RunningNorm):
            self.policy.norm.update(batch["observation"])
        return figures

    def _outputs(self, observation: Any, mask: Any) -> tuple[Tensor, Tensor]:
        """The distribution's inputs, and the values, for stored and normalised observations."""
        observation, network = from_batch(self.space, observation), self.policy.network
        if self.settings.shared_layers:
            assert isinstance(network, nn.Sequential)
            features, (*layers, head) = network[0](observation), network[1].children()
            for layer in layers:
                features = layer(features)
            outputs, value = head(features), self.critic(features)
        else:
            outputs, value = network(observation), self.critic(observation)
        return self.distribution.masked(outputs, legal_flags(observation, mask)), value.squeeze(1)

    def _scaled_rewards(self, rollout: TensorDict) -> Tensor:
        reward: Tensor = rollout["next", "reward"].squeeze(2)
        if not self.settings.scale_rewards:
            return reward
        if len(self._returns) != len(reward):  # It is the first rollout, or the run was scaled.
            self._returns = torch.zeros_like(reward[:, 0])
        kept = self.settings.gamma * ~rollout["is_init"].squeeze(2)
        returns = [self._returns.to(reward.device)]
        for step_reward, step_kept in zip(reward.unbind(1), kept.unbind(1), strict=True):
            returns.append(torch.addcmul(step_reward, step_kept, returns[-1]))
        self._returns = returns[-1]
        self.return_scale.update(torch.stack(returns[1:]))
        return (reward / (self.return_scale.var + 1e-8).sqrt()).clamp(-_CLIP, _CLIP)

    @torch.no_grad()
    def _with_advantages(self, rollout: TensorDict) -> TensorDict:
        """Generalised advantage estimation. A time limit bootstraps from the last observation."""
        settings, rows, norm = self.settings, rollout.reshape(-1), self.policy.norm
        fields = {"observation": norm(rows["observation"])}
        if settings.info_mask:
            fields[MASK] = rows["info", MASK]
        outputs, value = self._outputs(fields["observation"], fields.get(MASK))
        _, following = self._outputs(norm(rows["next", "observation"]), None)

        future = following.view(rollout.shape) * ~rollout["next", "terminated"].squeeze(2)
        target = self._scaled_rewards(rollout) + settings.gamma * future
        advantages = list((target - value.view(rollout.shape)).unbind(1))
        goes_on = ~rollout["next", "done"].squeeze(2)[:, :-1] & ~rollout["is_init"][:, 1:, 0]
        for time, carry in reversed(list(enumerate((settings.gamma * goes_on).unbind(1)))):
            advantages[time].addcmul_(carry, advantages[time + 1], value=settings.gae_lambda)
        advantage = torch.stack(advantages, dim=1).flatten()

        draws = self.distribution.draws(outputs, rows["action"])
        whole = settings.normalize_advantages == "rollout"
        fields |= {
            "draws": draws,
            "log_prob": self.distribution.log_prob(outputs, draws),
            "advantage": _normalized(advantage) if whole else advantage,
            "value": value,
            "value_target": advantage + value,
        }
        return TensorDict(fields, rows.shape)

    def _update(self, rows: TensorDictBase) -> Figures:
        settings, advantage, clip = self.settings, rows["advantage"], self.settings.clip
        if settings.normalize_advantages == "minibatch":
            advantage = _normalized(advantage)
        outputs, value = self._outputs(rows["observation"], rows.get(MASK, None))
        ratio = (self.distribution.log_prob(outputs, rows["draws"]) - rows["log_prob"]).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()

        errors = (value - rows["value_target"]).square()
        if settings.clip_value:
            clipped = value.clamp(rows["value"] - clip, rows["value"] + clip)
            errors = errors.maximum((clipped - rows["value_target"]).square())
        value_loss, entropy = errors.mean(), self.distribution.entropy(outputs)

        loss = settings.value_weight * value_loss - gain
        if settings.entropy_weight:
            loss = loss - settings.entropy_weight * entropy
        descend(self.optimizer, loss, settings.max_grad_norm)
        return {"loss": value_loss.detach(), "gain": gain.detach(), "entropy": entropy.detach()}
