"""Double DQN (van Hasselt et al., 2016) on n-step returns."""

from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space, spaces
from tensordict import TensorDictBase
from torch import Tensor, nn

from headrace.learners.networks import Observations, default_network
from headrace.learners.off_policy import OffPolicyLearner, Settings, descend, td_loss, td_target


@dataclass(frozen=True)
class DQNSettings(Settings):
    """Epsilon falls from 1 to `final_epsilon` over `exploration_updates` updates."""

    final_epsilon: float = 0.05
    exploration_updates: int = 2_000
    samples_per_insert: float = 8.0
    random_steps: int = 1_000
    envs_per_collector: int = 8
    rollout_length: int = 32


class Dueling(nn.Module):
    """Reads outputs as the state's value, then each action's advantage (Wang et al., 2016)."""

    def forward(self, outputs: Tensor) -> Tensor:
        value, advantage = outputs[:, :1], outputs[:, 1:]
        # Values are much larger than the gaps between actions, so they get a coarser scale.
        return 10 * value + advantage - advantage.mean(dim=1, keepdim=True)


class EpsilonGreedy(nn.Module):
    """What the collectors run. Epsilon is a buffer, so it is published with the weights."""

    epsilon: Tensor

    def __init__(self, network: nn.Module, first_action: int) -> None:
        super().__init__()
        self.network = network
        self.first_action = first_action
        self.register_buffer("epsilon", torch.tensor(1.0))

    def forward(self, observations: Observations) -> Tensor:
        values: Tensor = self.network(observations)
        best = values.argmax(dim=1)
        explore = torch.rand(len(best), device=best.device) < self.epsilon
        return self.first_action + torch.randint_like(best, values.shape[1]).where(explore, best)

    def greedy(self, observations: Observations) -> Tensor:
        """The actions of highest value."""
        values: Tensor = self.network(observations)
        return self.first_action + values.argmax(dim=1)


class DQN(OffPolicyLearner):
    """Trains `network`, which gives each action's value: `[batch, actions]`."""

    settings: DQNSettings

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: spaces.Discrete[Any],
        settings: DQNSettings,
        network: nn.Module | None = None,
        device: str = "cpu",
    ) -> None:
        super().__init__(observation_space, settings, device)
        actions = int(action_space.n)
        if network is None:
            body = default_network(observation_space, settings.hidden_size, 1 + actions)
            network = nn.Sequential(body, Dueling())
        self._adopt(network, [actions], "each action's value")

        self.policy = EpsilonGreedy(network, int(action_space.start)).to(device)
        self._add_target(network)
        self._optimizer = self._add_optimizer(network.parameters())

    def update(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Take one gradient step. Returns each row's absolute TD error, and metrics to log."""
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
        metrics = {"loss": loss.detach(), "value": target.mean(), "epsilon": self.policy.epsilon}
        return error.detach().abs(), metrics
