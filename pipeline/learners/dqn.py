"""Deep Q-learning (Mnih et al., 2015), with Adam in place of RMSProp."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space, spaces
from tensordict import TensorDictBase
from torch import Tensor, nn

from headrace import OptionError
from headrace.learners.distributions import MASK, BuiltInPolicy, check_mask, legal_flags
from headrace.learners.networks import NormalizedReLU, Observations, check_network, default_network
from headrace.learners.updates import (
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
class DQNSettings(OffPolicySettings):
    """DQN's settings. `n_step`, `tau`, `double` and `dueling` are later variations.

    Attributes:
        rollout_length: A collector keeps to nearly one policy for so many steps of each env. Where
            only a long push in one direction finds the goal, that is what explores.
        target_interval: Updates between copies of the network into the target network.
        tau: In place of those copies, move the target network by this share at each update.
        final_epsilon: Epsilon falls from 1 to this, over `exploration_updates` updates.
        layer_norm: The default network normalises its hidden layers. Without that, states beyond
            the visited ones look ever worse where each step costs, so the agent avoids them.
        huber: Use the Huber loss, and not the squared error.
        max_grad_norm: The gradient is scaled down to this norm. inf never does so.
        double: The trained network chooses the next action (van Hasselt et al., 2016).
        dueling: The network gives a value and advantages (Wang et al., 2016).
        info_mask: Obey `info["action_mask"]`. The run sets it for an env that gives one.
    """

    hidden_size: int = 64
    learning_rate: float = 2e-3
    batch_size: int = 128
    samples_per_insert: float = 32.0
    random_steps: int = 1_000
    envs_per_collector: int = 4
    rollout_length: int = 32
    target_interval: int = 64
    tau: float | None = None
    final_epsilon: float = 0.05
    exploration_updates: int = 1_000
    layer_norm: bool = True
    huber: bool = False
    max_grad_norm: float = math.inf
    double: bool = False
    dueling: bool = False
    info_mask: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole("target_interval", self.target_interval)
        checks.number("tau", self.tau or 0, maximum=1)
        checks.number("final_epsilon", self.final_epsilon, maximum=1)
        checks.whole("exploration_updates", self.exploration_updates)
        checks.number("max_grad_norm", min(self.max_grad_norm, 1), zero=False)


class Dueling(nn.Module):
    """Reads outputs as the state's value, and then each action's advantage."""

    mixture: Tensor

    def __init__(self, actions: int) -> None:
        super().__init__()
        # Values are much larger than the gaps between actions, so they get a coarser scale.
        value, centred = torch.full((1, actions), 10.0), torch.eye(actions) - 1 / actions
        self.register_buffer("mixture", torch.cat([value, centred]), persistent=False)

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs @ self.mixture


class EpsilonGreedy(BuiltInPolicy):
    """Epsilon is a buffer, so it is published with the weights."""

    epsilon: Tensor

    def __init__(self, network: nn.Module, first_action: int) -> None:
        super().__init__()
        self.network = network
        self.first_action = first_action
        self.register_buffer("epsilon", torch.tensor(1.0))

    def act(self, observations: Observations, mask: Any, greedy: bool) -> Tensor:
        values = _legal_values(self.network, observations, mask)
        if not greedy:
            explore = torch.rand_like(values[:, :1]) < self.epsilon
            values = torch.rand_like(values).where(explore & ~values.isneginf(), values)
        return self.first_action + values.argmax(dim=1)


def _legal_values(network: nn.Module, observations: Observations, mask: Any) -> Tensor:
    """An illegal action has the value -inf. The network itself may give it that."""
    values: Tensor = network(observations)
    legal = legal_flags(observations, mask)
    return values if legal is None else values.where(legal, -torch.inf)


class DQN(OffPolicyLearner):
    """Trains `network`, which gives each action's value: `[batch, actions]`."""

    Settings = DQNSettings
    settings: DQNSettings
    policy: EpsilonGreedy

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        settings: DQNSettings,
        network: nn.Module | None = None,
        device: str = "cpu",
    ) -> None:
        super().__init__(observation_space, settings)
        if not isinstance(action_space, spaces.Discrete):
            raise OptionError(f"DQN needs Discrete actions, not {action_space}.")
        actions, sizes = int(action_space.n), (settings.hidden_size, settings.hidden_layers)
        activation = NormalizedReLU if settings.layer_norm else nn.ReLU
        if network is None and settings.dueling:
            body = default_network(observation_space, *sizes, 1 + actions, activation)
            network = nn.Sequential(body, Dueling(actions))
        elif network is None:
            network = default_network(observation_space, *sizes, actions, activation)
        elif settings.dueling:
            raise OptionError("dueling shapes the default network, so it can't go with --policy.")
        check_network(network, observation_space, [actions], "each action's value", device)
        check_mask(observation_space, actions)

        self.policy = EpsilonGreedy(network, int(action_space.start)).to(device)
        if settings.info_mask:
            self.recording = self.policy.read_mask_from_info(observation_space, actions)
        self.target = self._target_of(network)
        self.optimizers.append(adam(network.parameters(), settings.learning_rate, settings))
        self._step = compiled(self._update, settings, device)

    def learn(self, batch: TensorDictBase) -> Figures:
        settings, figures = self.settings, self._step(batch)
        self._count_update()
        if settings.tau is not None:
            self._move_targets(settings.tau)
        elif self.count % settings.target_interval == 0:
            self._move_targets(1.0)
        left = max(1 - self.count / settings.exploration_updates, 0)
        self.policy.epsilon.fill_(left + (1 - left) * settings.final_epsilon)
        if "priority_weight" in batch:
            batch["td_error"] = figures["td_error"]
        return figures | {"epsilon": self.policy.epsilon}

    def _update(self, batch: TensorDictBase) -> Figures:
        settings, network = self.settings, self.policy.network
        observation, following = self._observations(batch)
        with torch.no_grad():
            mask = batch["next", "info", MASK] if settings.info_mask else None
            values = _legal_values(self.target, following, mask)
            judged = _legal_values(network, following, mask) if settings.double else values
            future = values.gather(1, judged.argmax(dim=1, keepdim=True)).squeeze(1)
            target = td_target(batch, future.masked_fill(future.isneginf(), 0))  # None is legal.

        action = batch["action"].long().unsqueeze(1) - self.policy.first_action
        value = network(observation).gather(1, action).squeeze(1)
        value = target.where(value.isneginf(), value)  # A random step may have been illegal.
        loss_of = nn.functional.smooth_l1_loss if settings.huber else nn.functional.mse_loss
        loss = weighted_mean(batch, loss_of(value, target, reduction="none"))
        descend(self.optimizers[0], loss, settings.max_grad_norm)
        return {"loss": loss.detach(), "value": target, "td_error": (value.detach() - target).abs()}
