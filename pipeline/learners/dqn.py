"""Double DQN (van Hasselt et al., 2016) on n-step returns."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space, spaces
from tensordict import TensorDictBase
from torch import Tensor, nn

from headrace.learners.networks import Observations, default_network
from headrace.learners.observations import check_outputs, from_batch


@dataclass(frozen=True)
class DQNSettings:
    """DQN's settings, and those of the pipeline that feeds it.

    Attributes:
        learning_rate: Adam's step size.
        gamma: The discount.
        n_step: Rewards summed before the target network takes over.
        batch_size: Rows in one update.
        hidden_size: Width of the default network's two hidden layers.
        tau: How far the target network moves towards the trained one at each update.
        final_epsilon: The chance of a random action once exploration has decayed.
        exploration_updates: Updates over which that chance falls from 1.
        samples_per_insert: Rows learned from for each step collected.
        random_steps: Steps of random actions before learning starts.
        envs_per_collector: Envs that each collector steps.
        rollout_length: Steps of each env in one rollout.
    """

    learning_rate: float = 1e-3
    gamma: float = 0.99
    n_step: int = 8
    batch_size: int = 128
    hidden_size: int = 128
    tau: float = 0.1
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


class DQN(nn.Module):
    """Trains `network`, which gives each action's value: `[batch, actions]`."""

    updates: Tensor

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: spaces.Discrete[Any],
        settings: DQNSettings,
        network: nn.Module | None = None,
        device: str = "cpu",
    ) -> None:
        super().__init__()
        self.observation_space = observation_space
        self.settings = settings
        self.device = torch.device(device)
        actions = int(action_space.n)
        if network is None:
            body = default_network(observation_space, settings.hidden_size, 1 + actions)
            network = nn.Sequential(body, Dueling())
        network = network.to(device).eval()
        check_outputs(network, observation_space, [actions], "each action's value", self.device)

        self.policy = EpsilonGreedy(network, int(action_space.start)).to(device)
        self.target = copy.deepcopy(network).requires_grad_(False)
        self.register_buffer("updates", torch.tensor(0))
        self._weights = list(network.parameters())
        self._target_weights = list(self.target.parameters())
        self.optimizers = [torch.optim.Adam(self._weights, settings.learning_rate, fused=True)]

    def update(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Take one gradient step. Returns each row's absolute TD error, and metrics to log."""
        settings, network = self.settings, self.policy.network
        observation = from_batch(self.observation_space, batch["observation"])
        following = from_batch(self.observation_space, batch["next", "observation"])
        action = batch["action"].long().unsqueeze(1) - self.policy.first_action

        with torch.no_grad():
            best = network(following).argmax(dim=1, keepdim=True)
            future = self.target(following).gather(1, best)
            target = (batch["next", "reward"] + batch["discount"] * future).squeeze(1)
        value = network(observation).gather(1, action).squeeze(1)
        error = value - target
        loss = (batch.get("priority_weight", 1.0) * error.square()).mean()

        (optimizer,) = self.optimizers
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        with torch.no_grad():
            for old, new in zip(self._target_weights, self._weights, strict=True):
                old.lerp_(new, settings.tau)
        self.updates += 1
        decayed = 1 - int(self.updates) / settings.exploration_updates
        self.policy.epsilon.fill_(max(decayed, settings.final_epsilon))
        metrics = {"loss": loss.detach(), "value": target.mean(), "epsilon": self.policy.epsilon}
        return error.detach().abs(), metrics
