"""Double DQN (van Hasselt et al., 2016) on n-step returns."""

from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space, spaces
from tensordict import TensorDictBase
from torch import Tensor, nn

from headrace import OptionError
from headrace.learners.networks import Observations, check_network, default_network, is_greedy
from headrace.learners.off_policy import (
    OffPolicyLearner,
    OffPolicySettings,
    descend,
    td_loss,
    td_target,
)
from headrace.storage import checks


@dataclass(frozen=True)
class DQNSettings(OffPolicySettings):
    """Epsilon falls from 1 to `final_epsilon` over `exploration_updates` updates."""

    learning_rate: float = 2e-3
    tau: float = 0.03
    final_epsilon: float = 0.05
    exploration_updates: int = 2_000
    samples_per_insert: float = 8.0
    random_steps: int = 1_000
    envs_per_collector: int = 8
    rollout_length: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("final_epsilon", self.final_epsilon, maximum=1)
        checks.whole("exploration_updates", self.exploration_updates)


class Dueling(nn.Module):
    """Reads outputs as the state's value, then each action's advantage (Wang et al., 2016)."""

    mixture: Tensor

    def __init__(self, actions: int) -> None:
        super().__init__()
        # Values are much larger than the gaps between actions, so they get a coarser scale.
        value, centred = torch.full((1, actions), 10.0), torch.eye(actions) - 1 / actions
        self.register_buffer("mixture", torch.cat([value, centred]), persistent=False)

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs @ self.mixture


class EpsilonGreedy(nn.Module):
    """What the collectors run. Epsilon is a buffer, so it is published with the weights."""

    epsilon: Tensor

    def __init__(self, network: nn.Module, first_action: int) -> None:
        super().__init__()
        self.network = network
        self.first_action = first_action
        self.register_buffer("epsilon", torch.tensor(1.0))

    def forward(self, observations: Observations) -> Tensor:
        if is_greedy():
            return self.greedy(observations)
        values: Tensor = self.network(observations)
        best = values.argmax(dim=1)
        explore = torch.rand_like(values[:, 0]) < self.epsilon
        return self.first_action + torch.rand_like(values).argmax(dim=1).where(explore, best)

    def greedy(self, observations: Observations) -> Tensor:
        """The actions of highest value."""
        values: Tensor = self.network(observations)
        return self.first_action + values.argmax(dim=1)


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
        super().__init__(observation_space, settings, device)
        if not isinstance(action_space, spaces.Discrete):
            raise OptionError(f"DQN needs Discrete actions, not {action_space}.")
        actions = int(action_space.n)
        if network is None:
            body = default_network(observation_space, settings.hidden_size, 1 + actions)
            network = nn.Sequential(body, Dueling(actions))
        check_network(network, observation_space, [actions], "each action's value", device)

        self.policy = EpsilonGreedy(network, int(action_space.start)).to(device)
        self._add_target(network)
        self._optimizer = self._add_optimizer(network.parameters())

    def learn(self, batch: TensorDictBase) -> dict[str, Tensor]:
        network = self.policy.network
        observation, following = self._observations(batch)
        action = batch["action"].long().unsqueeze(1) - self.policy.first_action

        with torch.no_grad():
            best = network(following).argmax(dim=1, keepdim=True)
            target = td_target(batch, self.target(following).gather(1, best).squeeze(1))
        error = network(observation).gather(1, action).squeeze(1) - target
        loss = td_loss(batch, error)
        descend(self._optimizer, loss)

        self._end_update()
        decayed = 1 - int(self.updates) / self.settings.exploration_updates
        self.policy.epsilon.fill_(max(decayed, self.settings.final_epsilon))
        batch["td_error"] = error.detach().abs()
        return {"loss": loss.detach(), "value": target.mean(), "epsilon": self.policy.epsilon}
