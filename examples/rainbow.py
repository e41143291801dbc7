"""Rainbow (Hessel et al., 2018), as a learner of one's own. From the repository's root:

    headrace run --learner examples.rainbow:Rainbow --env CartPole-v1 --v-min 0 --v-max 100

The defaults suit small tasks. For Atari, the paper's are:

    --learning-rate 6.25e-5 --batch-size 32 --random-steps 20000 --target-interval 2000
    --hidden-size 512
"""

import copy
from dataclasses import dataclass

import torch
from torch import nn

import headrace as hr


class NoisyLinear(nn.Linear):
    """In train mode, each call draws new factorised noise on the weights."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.weight_std = nn.Parameter(torch.full((outputs, inputs), 0.5 / inputs**0.5))
        self.bias_std = nn.Parameter(torch.full((outputs,), 0.5 / inputs**0.5))

    def forward(self, inputs):
        if not self.training:
            return super().forward(inputs)
        noise = torch.randn(self.in_features + self.out_features, device=inputs.device)
        before, after = (noise.sign() * noise.abs().sqrt()).split(self.weight.shape[::-1])
        weight = self.weight + self.weight_std * after.outer(before)
        return nn.functional.linear(inputs, weight, self.bias + self.bias_std * after)


class Network(nn.Module):
    """A dueling network of each action's distribution of returns. It acts on their means."""

    def __init__(self, shape, actions, settings):
        super().__init__()
        size, atoms = settings.hidden_size, settings.atoms
        self.pixels = len(shape) == 3
        if self.pixels:
            self.body = nn.Sequential(
                *(nn.Conv2d(shape[0], 32, 8, stride=4), nn.ReLU()),
                *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
                *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
            )
        else:
            self.body = nn.Sequential(nn.Linear(shape[0], size), nn.ReLU())
        width = self.body(torch.zeros(1, *shape)).shape[1]
        self.value, self.advantage = (
            nn.Sequential(NoisyLinear(width, size), nn.ReLU(), NoisyLinear(size, count * atoms))
            for count in (1, actions)
        )
        self.register_buffer("support", torch.linspace(settings.v_min, settings.v_max, atoms))

    def log_probabilities(self, observation):
        """`[batch, actions, atoms]`."""
        features = self.body(observation / 255 if self.pixels else observation)
        advantage = self.advantage(features).unflatten(1, (-1, len(self.support)))
        logits = self.value(features)[:, None] + advantage - advantage.mean(1, keepdim=True)
        return logits.log_softmax(2)

    def forward(self, observation):
        return (self.log_probabilities(observation).exp() @ self.support).argmax(1)


class Rainbow(hr.Learner):
    acting = hr.Acting(training=True)  # The collectors explore through the layers' noise.

    @dataclass
    class Settings:
        learning_rate: float = 1e-3
        gamma: float = 0.99
        n_step: int = 3
        hidden_size: int = 128
        target_interval: int = 100
        atoms: int = 51
        v_min: float = -10.0
        v_max: float = 10.0
        first_beta: float = 0.4

    def __init__(self, observation_space, action_space, settings):
        super().__init__()
        self.settings = settings
        self.buffer_options = {"sampler": hr.Prioritized(alpha=0.5)}
        self.policy = Network(observation_space.shape, action_space.n, settings)
        self.target = copy.deepcopy(self.policy).requires_grad_(False)
        weights = self.policy.parameters()
        self.optimizer = torch.optim.Adam(weights, settings.learning_rate, eps=1.5e-4)
        self.register_buffer("updates", torch.tensor(0))

    def sample_options(self):
        """Beta rises to 1 over the run."""
        settings = self.settings
        beta = settings.first_beta + (1 - settings.first_beta) * self.progress
        return {"n_step": settings.n_step, "gamma": settings.gamma, "beta": beta}

    def learn(self, batch):
        rows, support = torch.arange(len(batch)), self.policy.support
        with torch.no_grad():
            following = batch["next", "observation"]
            future = self.target.log_probabilities(following)[rows, self.policy(following)].exp()
            returns = batch["next", "reward"] + batch["discount"] * support
            # Each return's probability is shared between the two atoms around it.
            distance = returns.clamp(support[0], support[-1])[:, None] - support[:, None]
            shares = (1 - distance.abs() / (support[1] - support[0])).clamp(min=0)
            target = (shares * future[:, None]).sum(2)

        chosen = self.policy.log_probabilities(batch["observation"])[rows, batch["action"]]
        losses = -(target * chosen).sum(1)
        self.optimizer.zero_grad()
        (batch["priority_weight"] * losses).mean().backward()
        self.optimizer.step()

        self.updates += 1
        if self.updates % self.settings.target_interval == 0:
            self.target.load_state_dict(self.policy.state_dict())
        batch["td_error"] = losses.detach()
        return {"loss": losses.detach(), "beta": self.sample_options()["beta"]}
